"""Joining, padding, repeating and flipping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.helpers import aten, positions, wrap_dim, wrap_dims
from pycompile.prims.decompositions.views import unsqueeze
from pycompile.prims.registry import common_dtype, decomposes, format_of, in_format, is_channels_last, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size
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
    if any(less(0, amount) for amount in arguments["pad"]):
        return format_of("self")(result, arguments)
    return preserving(result, {"self": result._replace(strides=arguments["self"].strides)})


@decomposes(aten.constant_pad_nd, layout=_padded)
def constant_pad(x: Value, amounts: Sequence[Size], value: Any = 0) -> Value:
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim)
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


@decomposes(aten.roll, layout=format_of("self"))
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    require(x.ndim and less(0, x.meta.numel) and shifts and len(shifts) == max(len(dims), 1))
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
