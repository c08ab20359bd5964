"""The operators that are decomposed on complex numbers. Any other stays a call of ATen there."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions import activations, indexing, movement, products  # noqa: F401  (see `AS_FOR_REALS`)
from pycompile.prims.decompositions.arithmetic import power
from pycompile.prims.decompositions.helpers import as_tensor, aten
from pycompile.prims.decompositions.reductions import vector_norm
from pycompile.prims.numbers import Number
from pycompile.prims.registry import (
    COMPLEX_DECOMPOSITIONS,
    DECOMPOSITIONS,
    common_dtype,
    contiguous,
    decomposes,
    overloads,
    pointwise,
    preserving,
    tensors_in,
)
from pycompile.symbolic.scope import equal

# Their decompositions hold as they are: they take no conjugate and need no order among numbers.
AS_FOR_REALS = """
    alias detach lift_fresh lift_fresh_copy view _unsafe_view _reshape_alias permute transpose t expand unsqueeze
    squeeze select slice split split_with_sizes unsafe_split unsafe_split_with_sizes unbind unfold diagonal as_strided
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward diag_embed
    copy clone _to_copy cat stack constant_pad_nd repeat flip roll tril triu
    full new_full full_like fill zero zeros new_zeros zeros_like ones new_ones ones_like empty new_empty empty_like
    empty_strided new_empty_strided scalar_tensor eye
    index _unsafe_index index_select gather index_put _index_put_impl index_copy index_add scatter scatter_add
    where masked_fill eq ne isnan mul div neg reciprocal exp log sqrt sum mean cumsum trace mm bmm mv dot
""".split()
for _operator in overloads([getattr(aten, name) for name in AS_FOR_REALS]):
    if _operator in DECOMPOSITIONS and _operator not in (aten.div.Tensor_mode, aten.div.Scalar_mode):
        COMPLEX_DECOMPOSITIONS[_operator] = DECOMPOSITIONS[_operator]

complex_pointwise = functools.partial(pointwise, table=COMPLEX_DECOMPOSITIONS)
complex_decomposes = functools.partial(decomposes, table=COMPLEX_DECOMPOSITIONS)


def _as_given(dtype: torch.dtype, args: Sequence[Value | Number]) -> Sequence[Value | Number]:
    return args


def _magnitude(z: Value) -> Value:
    return ops.hypot(ops.real(z), ops.imag(z))


def _conjugate(z: Value) -> Value:
    return ops.complex(ops.real(z), -ops.imag(z))


complex_pointwise(aten.abs, convert=_as_given, layout=preserving)(_magnitude)
complex_pointwise(aten.angle, convert=_as_given, layout=contiguous)(lambda z: ops.atan2(ops.imag(z), ops.real(z)))
complex_pointwise(aten._conj_physical, layout=preserving)(_conjugate)
complex_decomposes(aten.vdot)(lambda z, w: products.dot(_conjugate(z), w))


@complex_pointwise(aten.add)
def add(z: Value, w: Value | Number, alpha: Number = 1) -> Value:
    """Eager multiplies even by an `alpha` of 1, so an infinite part of `w` makes the other part NaN."""
    return z + as_tensor(w, z) * alpha


@complex_pointwise(aten.sub)
def sub(z: Value, w: Value | Number, alpha: Number = 1) -> Value:
    return add(z, w, -alpha)


@complex_pointwise(aten.rsub)
def rsub(z: Value, w: Value | Number, alpha: Number = 1) -> Value:
    return sub(as_tensor(w, z), z, alpha)


@complex_pointwise(aten.sgn)
def direction(z: Value) -> Value:
    size = _magnitude(z)
    return ops.where(ops.eq(size, 0), 0, ops.complex(ops.real(z) / size, ops.imag(z) / size))


@complex_pointwise(aten.pow.Tensor_Scalar)
def small_power(z: Value, exponent: Number) -> Value:
    require(isinstance(exponent, (int, float)) and exponent in (0, 1, 2, 3, -1, -2, 0.5))  # others go by a logarithm
    return power(z, exponent)


@complex_decomposes(aten.linalg_vector_norm)
def norm(
    z: Value,
    order: Number = 2,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    """The gradient of an infinity norm looks for the magnitude that equals it, so ATen must not round one of them."""
    require(dtype in (None, z.dtype, torch.complex128))
    return vector_norm(_magnitude(z.to(dtype or z.dtype)), order, dims, keepdim)


@complex_decomposes(aten.dist, layout=None)
def distance(z: Value, w: Value, order: Number = 2) -> Value:
    dtype = common_dtype(z, w)
    return norm(z.to(dtype) - w.to(dtype), order)


@pointwise(aten.complex, convert=_as_given)
@complex_pointwise(aten.complex, convert=_as_given)
def from_parts(real: Value, imag: Value) -> Value:
    return ops.complex(real, imag)


@pointwise(aten.polar, convert=_as_given)
@complex_pointwise(aten.polar, convert=_as_given)
def from_polar(size: Value, angle: Value) -> Value:
    return ops.complex(size * ops.cos(angle), size * ops.sin(angle))


def _in_parts(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    [z] = tensors_in(arguments)
    return result._replace(strides=(*[2 * step for step in z.strides], 1), offset=2 * z.offset)


@complex_decomposes(aten.view_as_real, layout=_in_parts)
def view_as_real(z: Value) -> Value:
    return ops.cat([ops.unsqueeze(part(z), z.ndim) for part in (ops.real, ops.imag)], z.ndim)


def _in_pairs(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    [x] = tensors_in(arguments)
    *steps, last = x.strides
    require(equal(last, 1) and all(equal(step % 2, 0) for step in (*steps, x.offset)))
    return result._replace(strides=tuple(step // 2 for step in steps), offset=x.offset // 2)


@decomposes(aten.view_as_complex, layout=_in_pairs)
@complex_decomposes(aten.view_as_complex, layout=_in_pairs)
def view_as_complex(x: Value) -> Value:
    require(x.ndim and equal(x.shape[-1], 2))
    return ops.complex(ops.select(x, x.ndim - 1, 0), ops.select(x, x.ndim - 1, 1))
