"""Builds scalar expressions. Arithmetic on loop indices stays symbolic, so that ranges can decide comparisons."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

import torch

from pycompile.graph import Node, nodes_in
from pycompile.inductor.ir.expressions import Constant, Elementwise, FromBits, IndexValue, Lookup, Op, inputs_of
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.prims.complex_parts import FORMULAS, expansion
from pycompile.prims.core import Prim
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import Condition

Scalar = complex | Size | SymbolicFloat

INDEX_ARITHMETIC: dict[Prim, Callable[[Size, Size], Size]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.minimum: expr.minimum,
    ops.maximum: expr.maximum,
}
INDEX_DIVISIONS = {ops.quotient: expr.floordiv, ops.fmod: expr.mod}  # for operands that are not negative
# For a comparison of `a` with `b`, the condition on `b - a`.
INDEX_COMPARISONS = {ops.lt: (1, ">="), ops.le: (0, ">="), ops.eq: (0, "=="), ops.ne: (0, "!=")}
INDEX_BITS = {torch.int32: 31, torch.int64: 63}
MAX_INDEX_WEIGHT = 40  # divisions, bounds and lookups in one index expression

LOSSLESS = {(torch.int32, torch.int64), (torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


def constant(value: Scalar, dtype: torch.dtype) -> Op:
    if isinstance(value, SymbolicFloat):
        return apply(ops.convert, dtype, FromBits(torch.float64, index(value.bits)))
    if isinstance(value, Expr):
        return apply(ops.convert, dtype, index(value))
    if dtype.is_complex:
        return apply(ops.complex, dtype, *[constant(part, dtype.to_real()) for part in (value.real, value.imag)])
    assert not isinstance(value, complex)
    if dtype.is_floating_point:
        return Constant(dtype, torch.tensor(float(value), dtype=torch.float64).to(dtype).item())
    if dtype == torch.bool:
        return Constant(dtype, bool(value))
    lowest, span = torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
    return Constant(dtype, (int(value) - lowest) % span + lowest)


def index(size: Size, dtype: torch.dtype = torch.int64) -> Op:
    return IndexValue(dtype, size) if isinstance(size, Expr) else constant(size, dtype)


def as_size(op: Op) -> Size | None:
    """The index expression that an integer is, if it is one."""
    if op.dtype not in INDEX_BITS:
        return None
    if isinstance(op, Constant):
        return int(op.value)
    return op.size if isinstance(op, IndexValue) else None


def as_position(op: Op, limit: Size) -> Size:
    """An index expression for a value that is known to be in range."""
    size = as_size(op)
    return Lookup(op, limit).expr if size is None else size


def _fits(size: Size, dtype: torch.dtype) -> bool:
    """Whether the dtype holds every value of the size, and a kernel can compute it without wrapping."""
    return all(abs(bound) < 2 ** INDEX_BITS[dtype] for bound in expr.bounds(size)) and expr.fits(size)


def _is_light(size: Size) -> bool:
    """Whether the size is simple enough to build on. Unlike an `Op`, it is computed again for each use."""
    return expr.weight(size, True) + expr.weight(size, False) <= MAX_INDEX_WEIGHT


def _on_indices(prim: Prim, dtype: torch.dtype, sizes: Sequence[Size], limits: Sequence[Size]) -> Op | None:
    """The operation on exact integers, where that is what the dtype's wrapping arithmetic gives."""
    if prim in INDEX_ARITHMETIC and _fits(result := INDEX_ARITHMETIC[prim](*sizes), dtype):
        return index(result, dtype)
    is_natural_division = prim in INDEX_DIVISIONS and expr.known_le(0, sizes[0]) and expr.known_le(1, sizes[1])
    if is_natural_division and expr.fits(result := INDEX_DIVISIONS[prim](*sizes)):
        return index(result, dtype)
    if prim is ops.convert and dtype in INDEX_BITS and (dtype == torch.int64 or _fits(sizes[0], dtype)):
        return index(sizes[0], dtype)
    if prim is ops.convert and dtype.is_floating_point and _fits(sizes[0], torch.int32):
        return Elementwise(dtype, prim, (index(sizes[0], torch.int32),))
    if prim is ops.bounds_check and expr.known_le(0, sizes[0]) and expr.known_le(sizes[0] + 1, limits[0]):
        return index(sizes[0])
    if prim in INDEX_COMPARISONS:
        margin, relation = INDEX_COMPARISONS[prim]
        condition = Condition(sizes[1] - sizes[0] - margin, relation)
        if condition.is_known() or condition.negated().is_known():
            return constant(condition.is_known(), dtype)
        if all(_fits(size, torch.int32) for size in sizes):  # twice the lanes
            return Elementwise(dtype, prim, tuple(index(size, torch.int32) for size in sizes))
    return None


def _fold_convert(dtype: torch.dtype, x: Op) -> Op | None:
    if x.dtype == dtype:
        return x
    sources = inputs_of(x, ops.convert)
    if sources and sources[0].dtype == dtype and (dtype, x.dtype) in LOSSLESS:
        return sources[0]
    if isinstance(x, Constant) and (dtype.is_floating_point or not x.dtype.is_floating_point):
        return constant(x.value, dtype)
    return None


def _fold_where(dtype: torch.dtype, condition: Op, if_true: Op, if_false: Op) -> Op | None:
    if isinstance(condition, Constant):
        return if_true if condition.value else if_false
    return None


def _fold_and(dtype: torch.dtype, a: Op, b: Op) -> Op | None:
    for known, other in ((a, b), (b, a)):
        if dtype == torch.bool and isinstance(known, Constant):
            return other if known.value else known
    return None


def _fold_part(position: int, dtype: torch.dtype, z: Op) -> Op | None:
    parts = inputs_of(z, ops.complex)
    return parts[position] if parts else None


def _fold_complex(dtype: torch.dtype, real: Op, imag: Op) -> Op | None:
    whole = inputs_of(real, ops.real)
    return whole[0] if whole and whole == inputs_of(imag, ops.imag) else None


def _by_parts(prim: Prim, dtype: torch.dtype, operands: Sequence[Op]) -> Op:
    """A primitive on complex numbers, written out in real arithmetic."""
    graph = expansion(prim, dtype, tuple(operand.dtype for operand in operands))
    values = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        if node.target is ops.full:
            values[node] = constant(cast(Scalar, node.args[1]), node.tensor.dtype)
        else:
            inputs = [values[x] for x in node.args if isinstance(x, Node)]
            values[node] = apply(prim_of(node), node.tensor.dtype, *inputs)
    return values[nodes_in(graph.outputs)[0]]


# Peepholes on scalars. Each takes the result's dtype and the operands, and gives a simpler expression or None.
FOLDS: dict[Prim, Callable[..., Op | None]] = {
    ops.convert: _fold_convert,
    ops.where: _fold_where,
    ops.bitwise_and: _fold_and,
    ops.real: functools.partial(_fold_part, 0),
    ops.imag: functools.partial(_fold_part, 1),
    ops.complex: _fold_complex,
}


def apply(prim: Prim, dtype: torch.dtype, *args: Op | Size | torch.dtype) -> Op:
    """An elementwise primitive of these arguments, folded where possible. `dtype` is that of the result."""
    operands = [arg for arg in args if isinstance(arg, Op)]
    if prim in FOLDS and (folded := FOLDS[prim](dtype, *operands)):
        return folded
    if (dtype.is_complex or operands[-1].dtype.is_complex) and (prim in FORMULAS or prim is ops.convert):
        return _by_parts(prim, dtype, operands)
    sizes = [size for operand in operands if (size := as_size(operand)) is not None and _is_light(size)]
    limits = [arg for arg in args if isinstance(arg, (int, Expr))]  # those of a `bounds_check`
    if len(sizes) == len(operands) and (folded := _on_indices(prim, dtype, sizes, limits)):
        return folded
    return Elementwise(dtype, prim, (*operands, *map(index, limits)))
