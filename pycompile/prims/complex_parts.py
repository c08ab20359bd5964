"""The elementwise primitives on complex numbers, as formulas in their real and imaginary parts.

Each gives the infinities, NaNs and signed zeros that eager's kernel does on the CPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from pycompile.graph import Graph, TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Prim, Value, building

RESCALING = 2.0**30  # its square brings a subnormal number into the normal range


def _parts(z: Value) -> tuple[Value, Value]:
    return ops.real(z), ops.imag(z)


def _separately(prim: Prim, *operands: Value) -> Value:
    return ops.complex(prim(*map(ops.real, operands)), prim(*map(ops.imag, operands)))


def _where(condition: Value, z: Value, w: Value) -> Value:
    return ops.complex(*[ops.where(condition, part(z), part(w)) for part in (ops.real, ops.imag)])


def _product(z: Value, w: Value) -> Value:
    (a, b), (c, d) = _parts(z), _parts(w)
    return ops.complex(a * c - b * d, a * d + b * c)


def _quotient(z: Value, w: Value) -> Value:
    """Smith's method, which divides by the larger part of `w` and so squares nothing."""
    (a, b), (c, d) = _parts(z), _parts(w)
    is_flat = ops.abs(c) >= ops.abs(d)
    larger, smaller = ops.where(is_flat, c, d), ops.where(is_flat, d, c)
    ratio = smaller / larger
    is_zero = ops.eq(c, 0) & ops.eq(d, 0)
    scale = ops.where(is_zero, math.inf, 1 / (larger + smaller * ratio))
    real = ops.where(is_flat, a + b * ratio, a * ratio + b)
    imag = ops.where(is_flat, b - a * ratio, b * ratio - a)
    return ops.complex(ops.where(is_zero, a, real) * scale, ops.where(is_zero, b, imag) * scale)


def _exp(z: Value) -> Value:
    x, y = _parts(z)
    root = ops.exp(x * 0.5)  # exp(x) itself overflows where its product with a cosine need not
    real, imag = ops.cos(y) * root * root, ops.sin(y) * root * root
    has_no_angle = ops.eq(ops.abs(x), math.inf) & ~(ops.abs(y) < math.inf)
    imag = ops.where(has_no_angle & (x < 0), ops.copysign(0, y), imag)
    return ops.complex(ops.where(has_no_angle, root, real), ops.where(ops.eq(y, 0), y, imag))


def _root_of_scale(x: Value, y: Value) -> Value:
    """A power of two whose square takes both parts to where their hypotenuse is a normal number."""
    limits, larger = torch.finfo(x.dtype), ops.maximum(ops.abs(x), ops.abs(y))
    one = ops.full((), 1, x.dtype, x.device)
    return ops.where(larger > limits.max / 4, 0.5, ops.where(larger < 4 * limits.tiny, RESCALING, one))


def _log(z: Value) -> Value:
    x, y = _parts(z)
    root = _root_of_scale(x, y)
    size = ops.hypot(x * root * root, y * root * root)
    larger, smaller = ops.maximum(ops.abs(x), ops.abs(y)), ops.minimum(ops.abs(x), ops.abs(y))
    near_one = ops.log1p((larger - 1) * (larger + 1) + smaller * smaller) * 0.5  # where rounding `size` loses most
    shift = ops.where(root > 1, -2 * math.log(RESCALING), (root < 1).to(x.dtype) * math.log(4))
    return ops.complex(ops.where((size > 0.5) & (size < 2), near_one, ops.log(size) + shift), ops.atan2(y, x))


def _sqrt(z: Value) -> Value:
    x, y = _parts(z)
    root = _root_of_scale(x, y)
    scale = root * root
    larger = ops.sqrt((ops.abs(x) * scale + ops.hypot(x * scale, y * scale)) * 0.5) / root
    smaller = ops.where(ops.eq(larger, 0), 0, ops.abs(y) / (larger * 2))
    real, imag = ops.where(x < 0, smaller, larger), ops.where(x < 0, larger, smaller)
    is_infinite = ops.eq(ops.abs(y), math.inf)
    return ops.complex(ops.where(is_infinite, math.inf, real), ops.where(is_infinite, y, ops.copysign(imag, y)))


def _converted(dtype: torch.dtype, x: Value) -> Value:
    if dtype == torch.bool:
        return ops.real(x).to(dtype) | ops.imag(x).to(dtype)
    parts = _parts(x) if x.dtype.is_complex else (x, ops.full((), 0, x.dtype, x.device))
    return ops.complex(*[part.to(dtype.to_real()) for part in parts])


FORMULAS: dict[Prim, Callable[..., Value]] = {
    **{prim: functools.partial(_separately, prim) for prim in (ops.add, ops.sub, ops.neg)},
    ops.mul: _product,
    ops.div: _quotient,
    ops.where: _where,
    ops.eq: lambda z, w: ops.eq(ops.real(z), ops.real(w)) & ops.eq(ops.imag(z), ops.imag(w)),
    ops.ne: lambda z, w: ops.ne(ops.real(z), ops.real(w)) | ops.ne(ops.imag(z), ops.imag(w)),
    ops.exp: _exp,
    ops.log: _log,
    ops.sqrt: _sqrt,
}


@functools.cache
def expansion(prim: Prim, dtype: torch.dtype, operands: tuple[torch.dtype, ...]) -> Graph:
    """The primitive for operands and a result of these dtypes, as a graph of scalars with only real arithmetic."""
    formula = functools.partial(_converted, dtype) if prim is ops.convert else FORMULAS[prim]
    with building(Graph()) as graph:
        inputs = [Value(graph.add_input(TensorMeta((), each, torch.device("cpu"), ()))) for each in operands]
        graph.outputs = [formula(*inputs).node]
    return graph
