"""Joining, padding, repeating and flipping."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.helpers import aten, positions, with_zeros_around, wrap_dim, wrap_dims
from pycompile.prims.decompositions.views import transpose, unsqueeze
from pycompile.prims.numbers import fits
from pycompile.prims.registry import (
    common_dtype,
    decomposes,
    decomposes_static,
    format_of,
    in_format,
    is_channels_last,
    preserving,
)
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, total
from pycompile.symbolic.scope import at_most, equal, less, same_shape


def _format_of_all(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    return in_format(result, all(map(is_channels_last, arguments["tensors"])))


@decomposes(aten.cat.default, layout=_format_of_all)
def cat(pieces: Sequence[Value], dim: int = 0) -> Value:
    shaped = [piece for piece in pieces if piece.shape != (0,)]  # eager lets such a piece stand among any others
    require(shaped and shaped[0].ndim and len({piece.device for piece in pieces}) == 1)
    dtype = common_dtype(*pieces)
    return ops.cat([piece.to(dtype) for piece in shaped], wrap_dim(dim, shaped[0].ndim))


def _stacked(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """Eager joins the pieces along a dimension that they have and views the result, unless the new one is the last."""
    pieces, dim = arguments["tensors"], wrap_dim(arguments["dim"], result.ndim)
    if dim == result.ndim - 1:
        widened = [x._replace(shape=(*x.shape, 1), strides=(*x.strides, 1)) for x in pieces]
        return _format_of_all(result, {"tensors": widened})
    joined = result.like(ops.replaced(pieces[0].shape, dim, len(pieces) * pieces[0].shape[dim]))
    joined = _format_of_all(joined, arguments)
    return result._replace(strides=layouts.viewed(joined.shape, joined.strides, result.shape) or result.strides)


@decomposes(aten.stack, layout=_stacked)
def stack(pieces: Sequence[Value], dim: int = 0) -> Value:
    require(all(same_shape(piece.shape, pieces[0].shape) for piece in pieces))
    return cat([unsqueeze(piece, dim) for piece in pieces], dim)


def _padded(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """If nothing is added, eager copies what is left."""
    source, amounts = arguments["self"], arguments["pad"]
    is_contiguous = source.strides == layouts.dense(source.shape)  # so is the result, with no guard on the amounts
    if (is_contiguous and not all(isinstance(n, int) for n in amounts)) or any(less(0, n) for n in amounts):
        return format_of("self")(result, arguments)
    return preserving(result, {"self": result._replace(strides=source.strides)})


@decomposes(aten.constant_pad_nd, layout=_padded)
def constant_pad(x: Value, amounts: Sequence[Size], value: Any = 0) -> Value:
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim and fits(value, x.dtype))
    margins: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for dim, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        cut_before, cut_after = (-amount if less(amount, 0) else 0 for amount in (before, after))
        require(less(cut_before + cut_after, x.shape[dim]))
        if cut_before != 0 or cut_after != 0:
            x = ops.narrow(x, dim, cut_before, x.shape[dim] - cut_before - cut_after, 1)
        margins[dim] = (before + cut_before, after + cut_after)
    require(0 not in x.shape)
    return ops.pad(x, margins, value)


@decomposes(aten.repeat)
def repeat(x: Value, times: Sequence[Size]) -> Value:
    require(len(times) >= x.ndim and all(at_most(0, n) for n in times))
    shape = (1,) * (len(times) - x.ndim) + x.shape
    spaced = ops.reshape(x, tuple(size for n in shape for size in (1, n)))
    tiled = ops.expand(spaced, tuple(size for pair in zip(times, shape, strict=True) for size in pair))
    return ops.reshape(tiled, tuple(n * size for n, size in zip(times, shape, strict=True)))


@decomposes(aten.flip, layout=preserving)
def flip(x: Value, dims: Sequence[int]) -> Value:
    return ops.flip(x, wrap_dims(dims, x.ndim)) if dims else x


def _rolled(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """Eager joins two parts along each dimension, and the result is contiguous if one of them is empty."""
    x, dims = arguments["self"], arguments["dims"]
    moves = dims and not any(
        equal(shift % x.shape[dim], 0) for shift, dim in zip(arguments["shifts"], dims, strict=True)
    )
    return format_of("self")(result, arguments) if moves else result.like(result.shape)


@decomposes(aten.roll, layout=_rolled)
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    require(less(0, x.meta.numel) and (x.ndim or not dims) and shifts and len(shifts) == max(len(dims), 1))
    if not dims:
        return ops.reshape(roll(ops.reshape(x, (x.meta.numel,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim(dim, x.ndim)
        size = x.shape[dim]
        if not equal(tail := shift % size, 0):
            x = ops.cat([ops.narrow(x, dim, size - tail, tail, 1), ops.narrow(x, dim, 0, size - tail, 1)], dim)
    return x


def _above_diagonal(x: Value) -> Value:
    require(x.ndim >= 2)
    return positions(x, x.ndim - 1) - positions(x, x.ndim - 2)


decomposes(aten.tril)(lambda x, offset=0: ops.where(_above_diagonal(x) <= offset, x, 0))
decomposes(aten.triu)(lambda x, offset=0: ops.where(_above_diagonal(x) >= offset, x, 0))


@decomposes_static(aten.rot90)
def rotate(x: Value, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    x = flip(x, [[], dims[1:], dims, dims[:1]][turns % 4])
    return transpose(x, *dims) if turns % 2 else x


def _regrouped(x: Value, kept: int, parts: Sequence[Size], order: Sequence[int], shape: Sequence[Size]) -> Value:
    """Splits what follows the first `kept` dimensions into parts, reorders those, and joins them to a new shape."""
    apart = ops.reshape(x, (*x.shape[:kept], *parts))
    return ops.reshape(ops.permute(apart, (*range(kept), *[kept + dim for dim in order])), (*x.shape[:kept], *shape))


@decomposes_static(aten.pixel_shuffle)
def pixel_shuffle(x: Value, n: int) -> Value:
    require(equal(x.shape[-3] % (n * n), 0))
    channels, height, width = x.shape[-3] // (n * n), *x.shape[-2:]
    return _regrouped(
        x, x.ndim - 3, (channels, n, n, height, width), (0, 3, 1, 4, 2), (channels, height * n, width * n)
    )


@decomposes_static(aten.pixel_unshuffle)
def pixel_unshuffle(x: Value, n: int) -> Value:
    require(all(equal(size % n, 0) for size in x.shape[-2:]))
    channels, height, width = x.shape[-3], x.shape[-2] // n, x.shape[-1] // n
    return _regrouped(
        x, x.ndim - 3, (channels, height, n, width, n), (0, 2, 4, 1, 3), (channels * n * n, height, width)
    )


@decomposes_static(aten.channel_shuffle)
def channel_shuffle(x: Value, groups: int) -> Value:
    require(equal(x.shape[1] % groups, 0))
    return _regrouped(x, 1, (groups, x.shape[1] // groups, *x.shape[2:]), (1, 0, *range(2, x.ndim)), x.shape[1:])


@decomposes_static(aten.block_diag)
def block_diag(blocks: Sequence[Value]) -> Value:
    require(blocks and all(0 not in block.shape for block in blocks))
    dtype, rows = functools.reduce(torch.promote_types, [block.dtype for block in blocks]), []
    blocks = [ops.reshape(block.to(dtype), (1, 1, *block.shape)[-2:]) for block in blocks]
    widths = [block.shape[1] for block in blocks]
    for at, block in enumerate(blocks):
        rows.append(with_zeros_around(block, 1, total(widths[:at]), total(widths[at + 1 :])))
    return ops.cat(rows, 0)
