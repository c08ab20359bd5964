"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.creation import new_full
from pycompile.prims.decompositions.helpers import aten, filled, wrap_dim
from pycompile.prims.registry import decomposes, format_of, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import at_most, equal, less, same_shape, specialize

INDEX_DTYPES = (torch.int64, torch.int32)


def checked(index: Value, size: Size, wrap: bool = False) -> Value:
    require(index.dtype in INDEX_DTYPES and less(0, size))
    index = index.to(torch.int64)
    return ops.checked(ops.where(index < 0, index + size, index) if wrap else index, size)


def _picks(x: Value, indices: dict[int, Value], place: int) -> tuple[tuple[Size, ...], list[Any]]:
    """The indexed dimensions give way to the indices' common shape, which stands at `place` among the others."""
    common = ops.broadcast_shapes(*[index.shape for index in indices.values()])
    others = [dim for dim in range(x.ndim) if dim not in indices]
    shape = (*[x.shape[dim] for dim in others[:place]], *common, *[x.shape[dim] for dim in others[place:]])
    require(0 not in shape)
    picks: dict[int, Any] = {dim: axis + len(common) * (axis >= place) for axis, dim in enumerate(others)}
    for dim, index in indices.items():
        picks[dim] = ops.broadcast_to(ops.reshape(index, (*index.shape, *[1] * (len(others) - place))), shape)
    return shape, [picks[dim] for dim in range(x.ndim)]


def take_along(x: Value, indices: dict[int, Value], place: int) -> Value:
    return ops.take(x, *_picks(x, indices, place))


def _put(x: Value, indices: dict[int, Value], place: int, values: Value, accumulate: bool) -> Value:
    shape, picks = _picks(x, indices, place)
    require(values.dtype == x.dtype and values.device == x.device)
    return ops.put(x, picks, ops.broadcast_to(values, shape), accumulate)


@decomposes(aten.embedding)
def embedding(table: Value, indices: Value, *options: Any) -> Value:
    require(table.ndim == 2)
    return take_along(table, {0: checked(indices, table.shape[0])}, 0)


@decomposes(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value) -> Value:
    require(x.ndim and index.ndim <= 1)
    dim = wrap_dim(dim, x.ndim)
    return take_along(x, {dim: checked(ops.reshape(index, (index.meta.numel,)), x.shape[dim])}, dim)


def _place_of(dims: Sequence[int]) -> int:
    """Adjacent indexed dimensions stay where they are; others move to the front."""
    return dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


def _indexed(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """Eager treats indexing as an elementwise operator over the source and the indices."""
    x, indices = arguments["self"], {d: index for d, index in enumerate(arguments["indices"]) if index is not None}
    others = [step for dim, step in enumerate(x.strides) if dim not in indices]
    place, rank = _place_of(list(indices)), result.ndim - len(others)
    after = len(others) - place
    operands = [(result.shape, (*others[:place], *[0] * rank, *others[place:]))]
    for index in indices.values():
        padded = (*[1] * (result.ndim - after - index.ndim), *index.shape, *[1] * after)
        operands.append((padded, layouts.viewed(index.shape, index.strides, padded) or ()))
    return result._replace(strides=layouts.elementwise(result.shape, operands), offset=0)


def _given(x: Value, indices: Sequence[Value | None]) -> tuple[dict[int, Value], int]:
    require(len(indices) <= x.ndim and any(indices))
    given = {dim: checked(index, x.shape[dim], wrap=True) for dim, index in enumerate(indices) if index is not None}
    return given, _place_of(list(given))


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor, layout=_indexed)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return take_along(x, *_given(x, indices))


@decomposes(aten.index_put.default, aten._index_put_impl.default, layout=preserving)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool:
        return _put(x, *_given(x, indices), values, accumulate)
    require(mask.shape == x.shape[: mask.ndim] and values.ndim == 0 and values.dtype == x.dtype and not accumulate)
    return ops.where(ops.reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim))), values, x)


def _put_slices(x: Value, dim: int, index: Value, values: Value, accumulate: bool) -> Value:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and index.ndim == 1 and same_shape(values.shape, ops.replaced(x.shape, dim, *index.shape)))
    return _put(x, {dim: checked(index, x.shape[dim])}, dim, values, accumulate)


@decomposes(aten.index_copy.default)
def index_copy(x: Value, dim: int, index: Value, values: Value) -> Value:
    require(index.dtype == torch.int64)
    return _put_slices(x, dim, index, values, False)


@decomposes(aten.index_add.default)
def index_add(x: Value, dim: int, index: Value, values: Value, alpha: Any = 1) -> Value:
    require(alpha == 1 or x.dtype.is_floating_point)
    return _put_slices(x, dim, index, values if alpha == 1 else values * alpha, True)


@decomposes(aten.embedding_dense_backward)
def embedding_backward(grad: Value, indices: Value, count: Size, padding: Size, scale_by_frequency: bool) -> Value:
    require(not scale_by_frequency)
    if padding != -1:
        grad = ops.where(ops.unsqueeze(ops.eq(indices, padding), indices.ndim), 0, grad)
    return _put(filled(grad, 0, (count, grad.shape[-1])), {0: checked(indices, count)}, 0, grad, True)


def _elementwise_picks(x: Value, dim: int, index: Value) -> tuple[Any, ...]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and index.ndim == x.ndim and 0 not in index.shape)
    require(all(at_most(index.shape[other], x.shape[other]) for other in range(x.ndim) if other != dim))
    return ops.replaced(range(x.ndim), dim, checked(index, x.shape[dim]))


@decomposes(aten.gather.default)
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return ops.take(x, index.shape, _elementwise_picks(x, dim, index))


def _scatter(accumulate: bool, x: Value, dim: int, index: Value, values: Any) -> Value:
    picks = _elementwise_picks(x, dim, index)
    if not isinstance(values, Value):
        return ops.put(x, picks, new_full(x, index.shape, values), accumulate)
    require(values.dtype == x.dtype and values.ndim == index.ndim and all(map(at_most, index.shape, values.shape)))
    for axis, size in enumerate(index.shape):
        values = values if values.shape[axis] == size else ops.narrow(values, axis, 0, size, 1)
    return ops.put(x, picks, values, accumulate)


decomposes(aten.scatter.src, aten.scatter.value)(functools.partial(_scatter, False))
decomposes(aten.scatter_add.default)(functools.partial(_scatter, True))


def _nearest(x: Value, dim: int, size: Size, scale: float | None) -> Value:
    before = x.shape[dim]
    if (ratio := size // before) in range(1, 17) and ratio * before == size and scale in (None, ratio):
        spread = ops.expand(ops.unsqueeze(x, dim + 1), ops.replaced(x.shape, dim, before, ratio))
        return ops.reshape(spread, ops.replaced(x.shape, dim, size))
    require(x.dtype == torch.float32 and size not in (before, 2 * before))
    step = 1 / scale if scale else specialize(before) / specialize(size)
    source = ops.floor(ops.iota(size, torch.int64, x.device).to(torch.float32) * step).to(torch.int64)
    return take_along(x, {dim: ops.minimum(source, before - 1)}, dim)


@decomposes(*[getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)], layout=format_of("self"))
def upsample_nearest(x: Value, sizes: Sequence[Size], *scales: float | None) -> Value:
    require(x.ndim == len(sizes) + 2 and x.dtype.is_floating_point and all(less(0, n) for n in (*x.shape, *sizes)))
    for dim, size, scale in zip(range(2, x.ndim), sizes, (*scales, None, None, None), strict=False):
        x = _nearest(x, dim, size, scale)
    return x


@decomposes(aten.upsample_nearest2d_backward.default, layout=format_of("grad_output"))
def upsample_nearest_backward(
    grad: Value, sizes: Sequence[Size], shape: Sequence[Size], *scales: float | None
) -> Value:
    ratios = [after // before for after, before in zip(sizes, shape[2:], strict=True)]
    require(all(equal(ratio * before, after) for ratio, before, after in zip(ratios, shape[2:], sizes, strict=True)))
    require(all(scale in (None, ratio) for scale, ratio in zip(scales, ratios, strict=False)))
    blocks = ops.reshape(grad.widened(), (*shape[:3], ratios[0], shape[3], ratios[1]))
    return ops.sum(blocks, (3, 5)).to(grad.dtype)
