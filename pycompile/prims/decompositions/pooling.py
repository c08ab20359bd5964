"""Pooling, as a reduction over sliding windows."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions import resampling
from pycompile.prims.decompositions.helpers import (
    along,
    aten,
    filled,
    is_float,
    isnan,
    keep_dims,
    lowest,
    per_dimension,
)
from pycompile.prims.decompositions.indexing import bounds_checked, take_along
from pycompile.prims.registry import decomposes, decomposes_static, format_of, tensors_in
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, ceildiv, maximum, product
from pycompile.symbolic.scope import at_most, current_scope, less, same_shape, specialize

Sizes = Sequence[Size]
NOWHERE = 2**31 - 1
MAX_OVERLAPS = 9  # windows that share an element; beyond this, a gradient is better left to ATen


class Sweep(NamedTuple):
    """How the windows move along one dimension."""

    windows: Size
    size: Size
    step: Size
    dilation: Size
    before: Size  # padding

    def overhang(self, length: Size) -> Size:
        return maximum((self.windows - 1) * self.step + (self.size - 1) * self.dilation + 1 - self.before - length, 0)


def sweeps(x: Value, rank: int, size: Sizes, step: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> list[Sweep]:
    require(is_float(x) and x.ndim - rank in (1, 2) and less(0, x.meta.numel))
    result = []
    columns = [per_dimension(values, rank) for values in (size, step or size, padding, dilation)]
    for length, k, s, p, d in zip(x.shape[-rank:], *columns, strict=True):
        require(less(0, k) and less(0, s) and less(0, d) and at_most(0, p) and at_most(2 * p, k))
        room = length + 2 * p - d * (k - 1) - 1
        count = (ceildiv(room, s) if ceil else room // s) + 1
        if ceil and at_most(length + p, (count - 1) * s):
            count = count - 1
        require(less(0, count))
        result.append(Sweep(count, k, s, d, p))
    return result


def _padded(x: Value, margins: Sequence[tuple[Size, Size]], fill: Any) -> Value:
    if all(margin == (0, 0) for margin in margins):
        return x
    return ops.pad(x, [*[(0, 0)] * (x.ndim - len(margins)), *margins], fill)


def _windows(x: Value, plan: Sequence[Sweep], fill: Any) -> tuple[Value, tuple[int, ...]]:
    """The windows, and the new dimensions that run through each."""
    rank, first = x.ndim, x.ndim - len(plan)
    x = _padded(x, [(s.before, s.overhang(length)) for s, length in zip(plan, x.shape[first:], strict=True)], fill)
    for dim, sweep in enumerate(plan, first):
        x = ops.windows(x, dim, *sweep[:4])
    return x, tuple(range(rank, x.ndim))


def _flat_positions(x: Value, rank: int) -> Value:
    area = product(x.shape[-rank:])
    require(less(area, NOWHERE))
    return ops.reshape(ops.iota(area, torch.int32, x.device), x.shape[-rank:])


def _peaks(windows: Value, places: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """Eager picks the last NaN if there is one, and otherwise the first maximum. NaNs rank as negative numbers."""
    peak = ops.amax(windows, dims)
    ranks = ops.where(isnan(windows), ~places, ops.where(ops.eq(windows, keep_dims(peak, dims)), places, NOWHERE))
    best = ops.amin(ranks, dims)
    return peak, ops.where(best < 0, ~best, best)


def _max_pool(rank: int) -> Any:
    def pool(
        x: Value, size: Sizes, step: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil: bool = False
    ) -> tuple[Value, Value]:
        plan = sweeps(x, rank, size, step, padding, dilation, ceil)
        windows, dims = _windows(x, plan, lowest(x.dtype))
        peak, places = _peaks(windows, _windows(_flat_positions(x, rank), plan, NOWHERE)[0], dims)
        return peak, places.to(torch.int64)

    return pool


def _divisors(x: Value, plan: Sequence[Sweep], include_padding: bool, ceil: bool) -> Any:
    if not ceil and (include_padding or all(sweep.before == 0 for sweep in plan)):
        return product(sweep.size for sweep in plan)
    lengths = x.shape[-len(plan) :]
    if include_padding:
        lengths = tuple(length + 2 * sweep.before for length, sweep in zip(lengths, plan, strict=True))
        plan = [sweep._replace(before=0) for sweep in plan]
    return ops.sum(*_windows(filled(x, 1, lengths), plan, 0))


def _average_pool(rank: int) -> Any:
    def pool(
        x: Value,
        size: Sizes,
        step: Sizes = (),
        padding: Sizes = (0,),
        ceil: bool = False,
        include_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        require(divisor != 0 and (rank == 2 or x.dtype == x.widened().dtype))
        plan = sweeps(x, rank, size, step, padding, (1,), ceil)
        require(rank == 2 or all(at_most(sweep.size, n) for sweep, n in zip(plan, x.shape[-rank:], strict=True)))
        sums = ops.sum(*_windows(x.widened(), plan, 0))
        return (sums / (divisor or _divisors(x.widened(), plan, include_padding, ceil))).to(x.dtype)

    return pool


def _volume_layout(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    """Without a batch, the result has its channels last only if the input is exactly so, and not also contiguous."""
    [x] = tensors_in(arguments)
    if x.ndim == 5:
        return format_of("self")(result, arguments)
    is_last = layouts.is_channels_last((1, *x.shape), (0, *x.strides)) and not layouts.is_contiguous(x.shape, x.strides)
    return result.like(result.shape, order=(1, 2, 3, 0) if is_last else None)


decomposes(aten.max_pool2d_with_indices, layout=format_of("self"))(_max_pool(2))
decomposes(aten.max_pool3d_with_indices, layout=_volume_layout)(_max_pool(3))
decomposes(aten.avg_pool2d, layout=format_of("self"))(_average_pool(2))
decomposes(aten.avg_pool3d)(_average_pool(3))


def _covering(x: Value, plan: Sequence[Sweep]) -> Iterator[tuple[Callable[[Value], Value], Value]]:
    """For each window that can hold an element of `x`: how to fetch that window's result, and whether it does."""
    choices = []
    for dim, (count, size, step, dilation, before) in enumerate(plan, x.ndim - len(plan)):
        reach, here = (size - 1) * dilation + 1, ops.iota(x.shape[dim], torch.int64, x.device) + before
        last = ops.quotient(here, step)
        windows = [last - back for back in range(specialize(ceildiv(reach, step)))]
        inside = [(window >= 0) & (window < count) & (here - window * step < reach) for window in windows]
        nearest = [ops.minimum(ops.maximum(window, 0), count - 1) for window in windows]
        choices.append([(dim, index, along(holds, dim, x.ndim)) for index, holds in zip(nearest, inside, strict=True)])
    require(math.prod(map(len, choices)) <= MAX_OVERLAPS)

    def fetch(choice: Sequence[tuple[int, Value, Value]], results: Value) -> Value:
        for dim, index, _ in choice:
            results = take_along(results, {dim: index}, dim)
        return results

    for choice in itertools.product(*choices):
        yield functools.partial(fetch, choice), functools.reduce(operator.and_, [holds for _, _, holds in choice])


@decomposes(aten.max_pool2d_with_indices_backward, layout=format_of("self"))
def max_pool_backward(
    grad: Value, x: Value, size: Sizes, step: Sizes, padding: Sizes, dilation: Sizes, ceil: bool, indices: Value
) -> Value:
    here, plan = _flat_positions(x, 2), sweeps(x, 2, size, step, padding, dilation, ceil)
    shares = [
        ops.where(holds & ops.eq(fetch(indices.to(torch.int32)), here), fetch(grad).widened(), 0)
        for fetch, holds in _covering(x, plan)
    ]
    return functools.reduce(ops.add, shares).to(x.dtype)


@decomposes(aten.avg_pool2d_backward, layout=format_of("self"))
def average_pool_backward(
    grad: Value,
    x: Value,
    size: Sizes,
    step: Sizes,
    padding: Sizes,
    ceil: bool,
    include_padding: bool,
    divisor: int | None,
) -> Value:
    plan = sweeps(x, 2, size, step, padding, (1,), ceil)
    share = grad.widened() / (divisor or _divisors(x.widened(), plan, include_padding, ceil))
    return functools.reduce(ops.add, [ops.where(holds, fetch(share), 0) for fetch, holds in _covering(x, plan)]).to(
        x.dtype
    )


@decomposes_static(aten.avg_pool3d_backward)
def volume_average_backward(
    grad: Value, x: Value, size: Sizes, step: Sizes, padding: Sizes, ceil: bool, include_padding: bool, divisor: Any
) -> Value:
    plan = sweeps(x, 3, size, step, padding, (1,), ceil)
    share = grad.widened() / (divisor or _divisors(x.widened(), plan, include_padding, ceil))
    for dim, sweep in enumerate(plan, x.ndim - 3):
        padded = sweep.before + x.shape[dim] + sweep.overhang(x.shape[dim])
        share = resampling.spread(share, dim, resampling.sliding(x, *sweep[:3]), padded)
        share = ops.narrow(share, dim, sweep.before, x.shape[dim], 1)
    return share.to(x.dtype)


def _even_windows(x: Value, sizes: Sizes) -> list[Size] | None:
    """Their sizes, if they are known to tile the image. A guard on that would hold for few other images."""
    require(x.ndim >= 3 and len(sizes) == 2 and all(less(0, size) for size in sizes))
    is_even = all(
        current_scope().simplify(length % size) == 0 for length, size in zip(x.shape[-2:], sizes, strict=True)
    )
    return [length // size for length, size in zip(x.shape[-2:], sizes, strict=True)] if is_even else None


@decomposes(aten._adaptive_avg_pool2d, layout=format_of("self"))
def adaptive_average(x: Value, sizes: Sizes) -> Value:
    even = _even_windows(x, sizes)
    return _average_pool(2)(x, even) if even else resampling.adaptive_average(x, sizes)


@decomposes(aten._adaptive_avg_pool2d_backward, layout=format_of("self"))
def adaptive_average_backward(grad: Value, x: Value) -> Value:
    if even := _even_windows(x, grad.shape[-2:]):
        return average_pool_backward(grad, x, even, (), (0,), False, True, None)
    return resampling.adaptive_average_backward(2, grad, x)


@decomposes_static(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Value, sizes: Sizes) -> tuple[Value, Value]:
    """One dimension at a time. All but the last then read whole rows."""
    require(is_float(x) and 0 not in (*x.shape, *sizes))
    places = ops.broadcast_to(_flat_positions(x, len(sizes)), x.shape)
    for dim, size in enumerate(sizes, x.ndim - len(sizes)):
        if size != x.shape[dim]:
            taps = {dim: resampling.adaptive(x.widened(), x.shape[dim], size).places}
            x, places = _peaks(take_along(x, taps, dim), take_along(places, taps, dim), (dim + 1,))
    return x, places.to(torch.int64)


def _unpooled(values: Value, indices: Value, sizes: Sizes, accumulate: bool = False) -> Value:
    require(same_shape(values.shape, indices.shape))
    planes = values.shape[: -len(sizes)]
    values, indices = (ops.reshape(x, (*planes, product(x.shape[len(planes) :]))) for x in (values, indices))
    picks = [*range(len(planes)), bounds_checked(indices, product(sizes))]
    return ops.reshape(
        ops.put(filled(values, 0, (*planes, product(sizes))), picks, values, accumulate), (*planes, *sizes)
    )


decomposes_static(aten.max_unpool2d, aten.max_unpool3d)(
    lambda x, indices, sizes, *options: _unpooled(x, indices, sizes)
)
decomposes_static(aten.adaptive_max_pool2d_backward)(
    lambda grad, x, indices: _unpooled(grad, indices, x.shape[-2:], True)
)
decomposes_static(aten.adaptive_max_pool3d_backward, aten.max_pool3d_with_indices_backward)(
    lambda grad, x, *rest: _unpooled(grad, rest[-1], x.shape[-3:], True)
)
