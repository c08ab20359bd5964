"""Operators that mix a few neighbours along each dimension in turn: interpolation, padding by reflection or
replication, and adaptive averages. Each is given by its taps, and its gradient spreads along the same taps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.arithmetic import clamp
from pycompile.prims.decompositions.helpers import aten, filled, is_float, per_dimension, wrap_dim
from pycompile.prims.decompositions.indexing import put_along, take_along
from pycompile.prims.registry import decomposes, decomposes_static, format_of
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import at_most, equal, less

CUBIC_SHARPNESS = -0.75
MAX_FOLDED = 1 << 16  # elements, past which ATen folds patches faster


class Taps(NamedTuple):
    """Matrices with a row for each position of the result: where it reads, and how much each place counts."""

    places: Value
    weights: Value | None = None


def _weighted(x: Value, dim: int, weights: Value | None) -> Value:
    """A tap without weight is not there, even if it reads an infinity."""
    if weights is None:
        return x
    weights = ops.reshape(weights.to(x.dtype), (*weights.shape, *[1] * (x.ndim - dim - 2)))
    return ops.where(ops.eq(weights, 0), 0, x * weights)


def mix(x: Value, dim: int, taps: Taps) -> Value:
    read = _weighted(take_along(x, {dim: taps.places}, dim), dim, taps.weights)
    return ops.select(read, dim + 1, 0) if taps.places.shape[1] == 1 else ops.sum(read, (dim + 1,))


def spread(grad: Value, dim: int, taps: Taps, size: Size) -> Value:
    """The transpose of `mix`."""
    shares = _weighted(ops.unsqueeze(grad, dim + 1), dim, taps.weights)
    return put_along(filled(grad, 0, ops.replaced(grad.shape, dim, size)), {dim: taps.places}, dim, shares, True)


def _column(like: Value, length: Size) -> Value:
    return ops.unsqueeze(ops.iota(length, torch.int64, like.device), 1)


def sliding(like: Value, count: Size, size: Size, step: Size, dilation: Size = 1) -> Taps:
    return Taps(_column(like, count) * step + ops.iota(size, torch.int64, like.device) * dilation)


# A function that makes taps takes a tensor that gives their device and dtype, and the sizes before and after.
MakeTaps = Callable[[Value, Size, Size], Taps]


def _forward(x: Value, sizes: Sequence[Size], makers: Sequence[MakeTaps]) -> Value:
    require(is_float(x) and x.ndim > len(sizes) and all(less(0, size) for size in (*x.shape, *sizes)))
    result = x.widened()
    for dim, size, make in reversed([*zip(range(x.ndim - len(sizes), x.ndim), sizes, makers, strict=True)]):
        result = mix(result, dim, make(result, x.shape[dim], size))
    return result.to(x.dtype)


def _backward(grad: Value, shape: Sequence[Size], makers: Sequence[MakeTaps]) -> Value:
    require(is_float(grad) and all(less(0, size) for size in shape))
    result = grad.widened()
    for dim, make in enumerate(makers, grad.ndim - len(makers)):
        result = spread(result, dim, make(result, shape[dim], grad.shape[dim]), shape[dim])
    return result.to(grad.dtype)


# Interpolation.


def _step(like: Value, before: Size, after: Size, scale: float | None) -> Value:
    return filled(like, 1 / scale, ()) if scale else filled(like, before, ()) / after


def _nearest(offset: float, scale: float | None, like: Value, before: Size, after: Size) -> Taps:
    # Where eager takes short cuts, they hold for some layouts only. In float64 it rounds twice.
    require(like.dtype == torch.float32 and not (scale and (equal(after, before) or equal(after, 2 * before))))
    source = (_column(like, after).to(like.dtype) + offset) * _step(like, before, after, scale)
    return Taps(ops.minimum(ops.floor(source).to(torch.int64), before - 1))


def _sources(corners: bool, scale: float | None, like: Value, before: Size, after: Size) -> Value:
    places = _column(like, after).to(like.dtype)
    if corners:
        return places if equal(after, 1) else places * (filled(like, before - 1, ()) / (after - 1))
    return (places + 0.5) * _step(like, before, after, scale) - 0.5


def _linear(corners: bool, scale: float | None, like: Value, before: Size, after: Size) -> Taps:
    source = ops.maximum(_sources(corners, None if scale and equal(before, after) else scale, like, before, after), 0)
    first, tap = ops.minimum(ops.floor(source), before - 1), ops.iota(2, torch.int64, like.device)
    beyond = ops.minimum(source - first, 1)
    return Taps(ops.minimum(first.to(torch.int64) + tap, before - 1), ops.where(tap < 1, 1 - beyond, beyond))


def _cubic(corners: bool, scale: float | None, like: Value, before: Size, after: Size) -> Taps:
    require(not (scale and equal(before, after)))
    source, a = _sources(corners, scale, like, before, after), CUBIC_SHARPNESS
    places = ops.floor(source).to(torch.int64) + (ops.iota(4, torch.int64, like.device) - 1)
    gap = ops.abs(places.to(like.dtype) - source)
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, (((gap - 5) * gap + 8) * gap - 4) * a
    return Taps(clamp(places, 0, before - 1), ops.where(gap <= 1, near, far))


def _makers(make: Callable[..., Taps], rank: int, scales: Sequence[float | None]) -> list[MakeTaps]:
    return [functools.partial(make, scale) for scale in (*scales, None, None, None)[:rank]]


def _whole_ratios(before: Sequence[Size], after: Sequence[Size], scales: Sequence[float | None]) -> list[Size] | None:
    ratios = [new // old for old, new in zip(before, after, strict=True)]
    is_whole = all(n in range(1, 17) and n * old == new for n, old, new in zip(ratios, before, after, strict=True))
    return ratios if is_whole and all(scale in (None, n) for scale, n in zip(scales, ratios, strict=False)) else None


def _interleaved(shape: Sequence[Size], ratios: Sequence[Size]) -> tuple[Size, ...]:
    return (*shape[:2], *[size for pair in zip(shape[2:], ratios, strict=True) for size in pair])


def _repeat_nearest(offset: float, x: Value, sizes: Sequence[Size], *scales: float | None) -> Value:
    require(x.ndim == len(sizes) + 2 and is_float(x) and all(less(0, size) for size in x.shape))
    if not (ratios := _whole_ratios(x.shape[2:], sizes, scales)):
        return _forward(x, sizes, _makers(functools.partial(_nearest, offset), len(sizes), scales))
    spaced = ops.reshape(x, _interleaved(x.shape, [1] * len(sizes)))
    return ops.reshape(ops.expand(spaced, _interleaved(x.shape, ratios)), (*x.shape[:2], *sizes))


def _sum_nearest(offset: float, grad: Value, sizes: Sequence[Size], shape: Sequence[Size], *scales: Any) -> Value:
    if not (ratios := _whole_ratios(shape[2:], sizes, scales)):
        return _backward(grad, shape, _makers(functools.partial(_nearest, offset), len(sizes), scales))
    blocks = ops.reshape(grad.widened(), _interleaved(shape, ratios))
    return ops.sum(blocks, tuple(range(3, blocks.ndim, 2))).to(grad.dtype)


def _interpolate(make: Any, x: Value, sizes: Sequence[Size], corners: bool, *scales: float | None) -> Value:
    require(x.ndim == len(sizes) + 2)
    return _forward(x, sizes, _makers(functools.partial(make, corners), len(sizes), scales))


def _interpolate_backward(
    make: Any, grad: Value, sizes: Any, shape: Sequence[Size], corners: bool, *scales: Any
) -> Value:
    return _backward(grad, shape, _makers(functools.partial(make, corners), len(sizes), scales))


def _register(name: str, forward: Any, backward: Any, setting: Any) -> None:
    decomposes(getattr(aten, name).default, layout=format_of("self"))(functools.partial(forward, setting))
    gradient = getattr(aten, f"{name}_backward").default
    decomposes(gradient, layout=format_of("grad_output"))(functools.partial(backward, setting))


for _rank in (1, 2, 3):
    _register(f"upsample_nearest{_rank}d", _repeat_nearest, _sum_nearest, 0.0)
    _register(f"_upsample_nearest_exact{_rank}d", _repeat_nearest, _sum_nearest, 0.5)
for _name, _make in {"linear1": _linear, "bilinear2": _linear, "trilinear3": _linear, "bicubic2": _cubic}.items():
    _register(f"upsample_{_name}d", _interpolate, _interpolate_backward, _make)


# Padding.


def _reflected(first: Size, like: Value, before: Size, after: Size) -> Taps:
    require(less(first, before) and less(after - before - first, before))
    from_last = ops.abs(ops.abs(_column(like, after) - first) - (before - 1))
    return Taps(clamp(ops.sub(before - 1, from_last), 0, before - 1))


def _replicated(first: Size, like: Value, before: Size, after: Size) -> Taps:
    return Taps(clamp(_column(like, after) - first, 0, before - 1))


def _pad(make: Any, x: Value, amounts: Sequence[Size]) -> Value:
    firsts, lasts = amounts[-2::-2], amounts[::-2]
    sizes = [size + first + last for size, first, last in zip(x.shape[-len(firsts) :], firsts, lasts, strict=True)]
    return _forward(x, sizes, [functools.partial(make, first) for first in firsts])


def _pad_backward(make: Any, grad: Value, x: Value, amounts: Sequence[Size]) -> Value:
    return _backward(grad, x.shape, [functools.partial(make, first) for first in amounts[-2::-2]])


for _name, _edges in {"reflection": _reflected, "replication": _replicated}.items():
    for _rank in (1, 2, 3):
        decomposes_static(getattr(aten, f"{_name}_pad{_rank}d"))(functools.partial(_pad, _edges))
        decomposes_static(getattr(aten, f"{_name}_pad{_rank}d_backward"))(functools.partial(_pad_backward, _edges))


# Windows.


def adaptive(like: Value, before: Size, after: Size) -> Taps:
    """A window that is shorter than the longest repeats its last place, without weight."""
    longest = (before + after - 1) // after + 1  # or one less
    if isinstance(before, int) and isinstance(after, int):
        longest = max(-(-(at + 1) * before // after) - at * before // after for at in range(after))
    rows = _column(like, after)
    start, stop = ops.quotient(rows * before, after), ops.quotient((rows + 1) * before + after - 1, after)
    places = start + ops.iota(longest, torch.int64, like.device)
    return Taps(ops.minimum(places, stop - 1), (places < stop).to(like.dtype) / (stop - start).to(like.dtype))


def adaptive_average(x: Value, sizes: Sequence[Size]) -> Value:
    return _forward(x, sizes, [adaptive] * len(sizes))


def adaptive_average_backward(rank: int, grad: Value, x: Value) -> Value:
    return _backward(grad, x.shape, [adaptive] * rank)


decomposes_static(aten._adaptive_avg_pool3d)(adaptive_average)
decomposes_static(aten._adaptive_avg_pool3d_backward)(functools.partial(adaptive_average_backward, 3))


def sum_windows(x: Value, dim: int, length: Size, step: Size, dilation: Size = 1) -> Value:
    """The transpose of `ops.windows`."""
    within = ops.permute(x, (*range(dim + 1), x.ndim - 1, *range(dim + 1, x.ndim - 1)))
    places = sliding(x, x.shape[dim], x.shape[-1], step, dilation).places
    return put_along(filled(x, 0, ops.replaced(x.shape[:-1], dim, length)), {dim: places}, dim, within, True)


@decomposes_static(aten.unfold_backward)
def unfold_backward(grad: Value, shape: Sequence[Size], dim: int, size: Size, step: Size) -> Value:
    require(shape)
    return sum_windows(grad, wrap_dim(dim, len(shape)), shape[dim], step)


def _patch_plan(sizes: Sequence[Size], *options: Sequence[Size]) -> Sequence[tuple[Size, ...]]:
    """For each dimension: the number of windows, their size, step and dilation, and the padding."""
    columns = zip(sizes, *[per_dimension(option, 2) for option in options], strict=True)
    plan = [((n + 2 * p - d * (k - 1) - 1) // s + 1, k, s, d, p) for n, k, d, p, s in columns]
    require(all(less(0, count) for count, *_ in plan))
    return plan


@decomposes_static(aten.im2col)
def patches_to_columns(x: Value, *options: Sequence[Size]) -> Value:
    plan, first = _patch_plan(x.shape[-2:], *options), x.ndim - 2
    x = ops.pad(x, [*[(0, 0)] * first, *[(sweep[4], sweep[4]) for sweep in plan]], 0)
    for dim, sweep in enumerate(plan, first):
        x = ops.windows(x, dim, *sweep[:4])
    *batch, channels, rows, columns, height, width = x.shape
    x = ops.permute(x, (*range(first), first + 2, first + 3, first, first + 1))
    return ops.reshape(x, (*batch, channels * height * width, rows * columns))


@decomposes_static(aten.col2im)
def columns_to_patches(x: Value, sizes: Sequence[Size], *options: Sequence[Size]) -> Value:
    require(at_most(x.meta.numel, MAX_FOLDED))
    return fold(x, sizes, *options)


def fold(x: Value, sizes: Sequence[Size], *options: Sequence[Size]) -> Value:
    plan, first = _patch_plan(sizes, *options), x.ndim - 1
    (rows, height, *_), (columns, width, *_) = plan
    require(equal(x.shape[-1], rows * columns))
    result = ops.reshape(x.widened(), (*x.shape[:-2], x.shape[-2] // (height * width), height, width, rows, columns))
    result = ops.permute(result, (*range(first), first + 2, first + 3, first, first + 1))
    for dim, size, (_, _, step, dilation, padding) in reversed([*zip((first, first + 1), sizes, plan, strict=True)]):
        result = ops.narrow(sum_windows(result, dim, size + 2 * padding, step, dilation), dim, padding, size, 1)
    return result.to(x.dtype)
