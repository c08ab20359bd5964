"""Reductions, and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.prims import ops
from pycompile.prims.core import ELEMENTS, INEXACT, Prim, Value, require
from pycompile.prims.decompositions.arithmetic import power
from pycompile.prims.decompositions.helpers import (
    along,
    aten,
    average,
    count,
    is_float,
    isnan,
    keep_dims,
    reduce,
    wrap_dim,
    wrap_dims,
)
from pycompile.prims.decompositions.views import diagonal
from pycompile.prims.numbers import as_float
from pycompile.prims.registry import decomposes, decomposes_static
from pycompile.symbolic.expr import bounds
from pycompile.symbolic.scope import less


def _accumulating(prim: Prim) -> Any:
    def accumulate(x: Value, dims: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
        dtype = dtype or (x.dtype if x.dtype in INEXACT else torch.int64)
        require(dtype in ELEMENTS)
        return reduce(prim, x.to(dtype).widened(), wrap_dims(dims, x.ndim), keepdim).to(dtype)

    return accumulate


decomposes(aten.sum.default, aten.sum.dim_IntList)(_accumulating(ops.sum))
decomposes(aten.prod.default, aten.prod.dim_int)(_accumulating(ops.prod))


@decomposes(aten.mean.default, aten.mean.dim)
def mean(x: Value, dims: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or x.dtype
    require(dtype in INEXACT)
    return average(x.to(dtype).widened(), wrap_dims(dims, x.ndim), keepdim).to(dtype)


def _non_empty(x: Value, dims: Any) -> tuple[int, ...]:
    wrapped = wrap_dims(dims, x.ndim)
    require(less(0, count(x, wrapped)))
    return wrapped


def _first_position(x: Value, extreme: Value, dims: Sequence[int], keepdim: bool) -> Value:
    """Where `extreme` first stands among the reduced elements. A NaN is the extreme wherever there is one."""
    length = count(x, dims)
    flat = ops.iota(length, torch.int32 if bounds(length)[1] < 2**31 else torch.int64, x.device)
    places = along(flat, dims[0], x.ndim) if len(dims) == 1 else ops.reshape(flat, x.shape)
    return reduce(ops.amin, ops.where(ops.eq(x, extreme) | isnan(x), places, length), dims, keepdim).to(torch.int64)


def _extremes(prim: Prim, plain: Any, with_indices: Any, indices_only: Any) -> None:
    @decomposes(plain, with_indices.default)
    def values(x: Value, dims: Any = None, keepdim: bool = False) -> Value:
        return reduce(prim, x, _non_empty(x, dims), keepdim)

    @decomposes(with_indices.dim)
    def both(x: Value, dim: int | None, keepdim: bool = False) -> tuple[Value, Value]:
        dims = _non_empty(x, dim)
        extreme = reduce(prim, x, dims, False)
        kept = keep_dims(extreme, dims)
        return kept if keepdim else extreme, _first_position(x, kept, dims, keepdim)

    @decomposes(indices_only)
    def indices(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        require(x.dtype != torch.bool)
        return both(x, dim, keepdim)[1]


_extremes(ops.amax, aten.amax, aten.max, aten.argmax)
_extremes(ops.amin, aten.amin, aten.min, aten.argmin)


def _logical(prim: Prim) -> Any:
    def test(x: Value, dims: Any = None, keepdim: bool = False) -> Value:
        result = reduce(prim, x.to(torch.bool), _non_empty(x, dims) if dims != [] else (), keepdim)
        return result.to(torch.uint8) if x.dtype == torch.uint8 else result

    return test


decomposes(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true.default)(_logical(ops.amax))
decomposes(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true.default)(_logical(ops.amin))


def _spread(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The sum of squared deviations and the mean, in two passes."""
    centre = average(x, dims, False)
    deviation = x - keep_dims(centre, dims)
    return reduce(ops.sum, deviation * deviation, dims, False), centre


def _spread_in_float64(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The same in one pass. With deviations from the first element, cancellation loses at most log2(count) bits."""
    first = functools.reduce(lambda y, dim: ops.select(y, dim, 0), reversed(dims), x).to(torch.float64)
    deviation = x.to(torch.float64) - keep_dims(first, dims)
    total, squares = (reduce(ops.sum, terms, dims, False) for terms in (deviation, deviation * deviation))
    offset = total / count(x, dims)
    return ops.maximum(squares - total * offset, 0), first + offset


def _moments(x: Value, dims: Any, correction: Any, keepdim: bool) -> tuple[Value, Value]:
    """Variance and mean. On the CPU eager accumulates in float64, which holds the square of any narrower float."""
    dims, correction = wrap_dims(dims, x.ndim), 1 if correction is None else as_float(correction)
    require(is_float(x) and correction % 1 == 0 and less(max(int(correction), 0), count(x, dims)))
    is_wide = x.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16)
    squares, centre = _spread_in_float64(x, dims) if is_wide else _spread(x.widened(), dims)
    variance = squares / (count(x, dims) - int(correction))
    return (keep_dims(variance, dims), keep_dims(centre, dims)) if keepdim else (variance, centre)


@decomposes(aten.var_mean.correction)
def var_mean(x: Value, dims: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Value, ...]:
    return tuple(moment.to(x.dtype) for moment in _moments(x, dims, correction, keepdim))


@decomposes(aten.std_mean.correction)
def std_mean(x: Value, dims: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Value, ...]:
    variance, centre = _moments(x, dims, correction, keepdim)
    return ops.sqrt(variance).to(x.dtype), centre.to(x.dtype)


decomposes(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
decomposes(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@decomposes(aten.linalg_vector_norm)
def vector_norm(x: Value, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    require(is_float(x) and dtype in (None, x.dtype, torch.float64) and isinstance(order, (int, float)))
    x = x.to(dtype or x.dtype)
    dims, size = _non_empty(x, dims), ops.abs(x.widened())
    if order == 0:
        return reduce(ops.sum, ops.ne(size, 0).to(size.dtype), dims, keepdim).to(x.dtype)
    if abs(order) == math.inf or count(x, dims) == 1:
        return reduce(ops.amax if order > 0 else ops.amin, size, dims, keepdim).to(x.dtype)
    return power(reduce(ops.sum, power(size, order), dims, keepdim), 1 / order).to(x.dtype)


decomposes_static(aten.norm.Scalar, aten.norm.ScalarOpt_dim)(
    lambda x, order=2, *rest: vector_norm(x, 2 if order is None else order, *rest)
)


@decomposes_static(aten.dist)
def distance(a: Value, b: Value, order: Any = 2) -> Value:
    return vector_norm(a - b, order)


@decomposes_static(aten.renorm)
def renorm(x: Value, order: Any, dim: int, largest: Any) -> Value:
    norms = vector_norm(x.widened(), order, [other for other in range(x.ndim) if other != dim % x.ndim], True)
    return (x.widened() * ops.where(norms > largest, largest / (norms + 1e-7), 1)).to(x.dtype)


@decomposes_static(aten.nansum)
def nansum(x: Value, *args: Any, **kwargs: Any) -> Value:
    return _accumulating(ops.sum)(ops.where(isnan(x), 0, x), *args, **kwargs)


decomposes_static(aten.count_nonzero)(lambda x, dims=None: _accumulating(ops.sum)(ops.ne(x, 0), dims))
decomposes_static(aten.trace)(lambda x: _accumulating(ops.sum)(diagonal(x)))


@decomposes_static(aten.aminmax)
def both_extremes(x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, ...]:
    return tuple(reduce(prim, x, _non_empty(x, dim), keepdim) for prim in (ops.amin, ops.amax))


def _running(prim: Prim, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or (x.dtype if x.dtype in INEXACT else torch.int64)
    require(dtype in ELEMENTS and 0 not in x.shape)
    return prim(x.to(dtype), wrap_dim(dim, x.ndim)) if x.ndim else x.to(dtype)


decomposes_static(aten.cumsum.default)(functools.partial(_running, ops.cumsum))
decomposes_static(aten.cumprod.default)(functools.partial(_running, ops.cumprod))


@decomposes(aten.logsumexp.default)
def logsumexp(x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    require(is_float(x) and dims)
    dims = _non_empty(x, dims)
    peak = reduce(ops.amax, x.widened(), dims, False)
    peak = ops.where(ops.eq(ops.abs(peak), math.inf), 0, peak)
    result = ops.log(reduce(ops.sum, ops.exp(x.widened() - keep_dims(peak, dims)), dims, False)) + peak
    return (keep_dims(result, dims) if keepdim else result).to(x.dtype)


def _below_peak(x: Value, dim: int, half_to_float: bool) -> tuple[Value, Value, tuple[int, ...]]:
    require(is_float(x) and (not half_to_float or (x.dtype == torch.float16 and x.device.type == "cuda")))
    dims = _non_empty(x, dim)
    peak = reduce(ops.amax, x.widened(), dims)
    return x.widened() - peak, peak, dims


@decomposes(aten._softmax)
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted, _, dims = _below_peak(x, dim, half_to_float)
    weights = ops.exp(shifted)
    return (weights * (1 / reduce(ops.sum, weights, dims))).to(weights.dtype if half_to_float else x.dtype)


@decomposes(aten._safe_softmax)
def safe_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """Rows that are masked out whole give zeros."""
    x = x.to(dtype or x.dtype)
    return ops.where(ops.eq(_below_peak(x, dim, False)[1], -math.inf), 0, softmax(x, dim, False))


@decomposes(aten._log_softmax)
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted, _, dims = _below_peak(x, dim, half_to_float)
    return (shifted - ops.log(reduce(ops.sum, ops.exp(shifted), dims))).to(shifted.dtype if half_to_float else x.dtype)


@decomposes(aten._softmax_backward_data)
def softmax_backward(grad: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    grad, y = grad.widened(), y.widened()
    return (y * (grad - reduce(ops.sum, grad * y, wrap_dims(dim, y.ndim)))).to(dtype)


@decomposes(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
    grad, y = grad.widened(), y.widened()
    return (grad - ops.exp(y) * reduce(ops.sum, grad, wrap_dims(dim, y.ndim))).to(dtype)
