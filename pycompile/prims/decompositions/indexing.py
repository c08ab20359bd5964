"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.graph.operators import Kind
from pycompile.prims import ops
from pycompile.prims.core import Prim, Value, map_values, require
from pycompile.prims.decompositions.arithmetic import clamp
from pycompile.prims.decompositions.creation import new_full
from pycompile.prims.decompositions.helpers import aten, fill_value, filled, on_device, wrap_dim
from pycompile.prims.numbers import fits
from pycompile.prims.registry import decomposes, decomposes_static, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, bounds, minimum
from pycompile.symbolic.scope import at_most, depends_on_data, equal, less, same_shape

INDEX_DTYPES = (torch.int64, torch.int32)
FEW_CANDIDATES = 64


def _differs_by_position(node: Node) -> bool:
    """Whether a kernel must get each element anew, and so cannot get one ahead of a loop that has no trips."""
    if node.kind is Kind.VIEW:
        return node.target is not ops.expand and _differs_by_position(node.operand(0))
    return node.target is ops.iota or not isinstance(node.target, Prim)


def bounds_checked(index: Value, size: Size, wrap: bool = False) -> Value:
    """A kernel reads element 0 in place of a bad index, so there must be one, unless there are no indices either."""
    count = index.meta.numel
    may_be_unused = depends_on_data(size) and depends_on_data(count) and bounds(count)[1] > 1
    fewest = minimum(count, 1) if may_be_unused and _differs_by_position(index.node) else 1
    require(index.dtype in INDEX_DTYPES and at_most(fewest, size))
    index = index.to(torch.int64)
    return ops.bounds_check(ops.where(index < 0, index + size, index) if wrap else index, size)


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


def put_along(x: Value, indices: dict[int, Value], place: int, values: Value, accumulate: bool) -> Value:
    shape, picks = _picks(x, indices, place)
    require(values.dtype == x.dtype and values.device == x.device)
    return ops.put(x, picks, ops.broadcast_to(values, shape), accumulate)


def _also_without_dimensions(function: Callable[..., Value], like_index: bool = False) -> Callable[..., Value]:
    """To these operators a tensor without dimensions is a vector of one element."""

    def decompose(x: Value, dim: int, index: Value, *args: Any, **kwargs: Any) -> Value:
        vectors = map_values(lambda tensor: tensor if tensor.ndim else _flat(tensor), (x, dim, index, *args))
        result = function(*vectors, **kwargs)
        return result if (index if like_index else x).ndim else ops.reshape(result, ())

    return decompose


@decomposes(aten.embedding)
def embedding(table: Value, indices: Value, *options: Any) -> Value:
    require(table.ndim == 2)
    return take_along(table, {0: bounds_checked(indices, table.shape[0])}, 0)


@decomposes(aten.index_select.default)
@_also_without_dimensions
def index_select(x: Value, dim: int, index: Value) -> Value:
    require(index.ndim == 1)
    dim = wrap_dim(dim, x.ndim)
    return take_along(x, {dim: bounds_checked(index, x.shape[dim])}, dim)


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
    given = {
        dim: bounds_checked(index, x.shape[dim], wrap=True) for dim, index in enumerate(indices) if index is not None
    }
    return given, _place_of(list(given))


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor, layout=_indexed)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return take_along(x, *_given(x, indices))


@decomposes(aten.index_put.default, aten._index_put_impl.default, layout=preserving)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    require(values.device == x.device or values.ndim == 0)
    values = on_device(values, x.device)
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool:
        return put_along(x, *_given(x, indices), values, accumulate)
    require(mask.shape == x.shape[: mask.ndim] and values.ndim == 0 and values.dtype == x.dtype and not accumulate)
    return ops.where(ops.reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim))), values, x)


def _put_slices(x: Value, dim: int, index: Value, values: Value, accumulate: bool) -> Value:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and index.ndim == 1 and same_shape(values.shape, ops.replaced(x.shape, dim, *index.shape)))
    return put_along(x, {dim: bounds_checked(index, x.shape[dim])}, dim, values, accumulate)


@decomposes(aten.index_copy.default)
@_also_without_dimensions
def index_copy(x: Value, dim: int, index: Value, values: Value) -> Value:
    require(index.dtype == torch.int64)
    return _put_slices(x, dim, index, values, False)


@decomposes(aten.index_add.default)
@_also_without_dimensions
def index_add(x: Value, dim: int, index: Value, values: Value, alpha: Any = 1) -> Value:
    require(alpha == 1 or (x.dtype.is_floating_point and fits(alpha, x.dtype)))
    return _put_slices(x, dim, index, values if alpha == 1 else values * alpha, True)


@decomposes(aten.embedding_dense_backward)
def embedding_backward(grad: Value, indices: Value, count: Size, padding: Size, scale_by_frequency: bool) -> Value:
    require(not scale_by_frequency)
    if padding != -1:
        grad = ops.where(ops.unsqueeze(ops.eq(indices, padding), indices.ndim), 0, grad)
    return put_along(filled(grad, 0, (count, grad.shape[-1])), {0: bounds_checked(indices, count)}, 0, grad, True)


def _elementwise_picks(x: Value, dim: int, index: Value) -> tuple[Any, ...]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and index.ndim == x.ndim and 0 not in index.shape)
    require(all(at_most(index.shape[other], x.shape[other]) for other in range(x.ndim) if other != dim))
    return ops.replaced(range(x.ndim), dim, bounds_checked(index, x.shape[dim]))


@decomposes(aten.gather.default)
@functools.partial(_also_without_dimensions, like_index=True)
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return ops.take(x, index.shape, _elementwise_picks(x, dim, index))


def _scatter(accumulate: bool, x: Value, dim: int, index: Value, values: Any) -> Value:
    if 0 in index.shape and getattr(values, "dtype", x.dtype) == x.dtype:
        wrap_dim(dim, x.ndim)
        return x
    picks = _elementwise_picks(x, dim, index)
    if not isinstance(values, Value):
        return ops.put(x, picks, new_full(x, index.shape, values), accumulate)
    require(values.dtype == x.dtype and values.ndim == index.ndim and all(map(at_most, index.shape, values.shape)))
    for axis, size in enumerate(index.shape):
        values = values if values.shape[axis] == size else ops.narrow(values, axis, 0, size, 1)
    return ops.put(x, picks, values, accumulate)


decomposes(aten.scatter.src, aten.scatter.value)(_also_without_dimensions(lambda *args: _scatter(False, *args)))
decomposes(aten.scatter_add.default)(_also_without_dimensions(lambda *args: _scatter(True, *args)))


@decomposes_static(aten.scatter_reduce.two)
def scatter_sum(x: Value, dim: int, index: Value, values: Value, reduction: str, include_self: bool = True) -> Value:
    require(reduction == "sum")
    return _scatter(True, x if include_self else _scatter(False, x, dim, index, 0), dim, index, values)


@decomposes_static(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
@_also_without_dimensions
def index_fill(x: Value, dim: int, index: Value, value: Any) -> Value:
    dim = wrap_dim(dim, x.ndim)
    values = ops.reshape(fill_value(value, x), ()) if isinstance(value, Value) else new_full(x, (), value)
    values = on_device(values, x.device)
    return put_along(x, {dim: bounds_checked(index, x.shape[dim], wrap=True)}, dim, values, False)


def _flat(x: Value) -> Value:
    return ops.reshape(x, (x.meta.numel,))


decomposes_static(aten.take)(lambda x, places: index(_flat(x), [places]))


@decomposes_static(aten.put)
def put(x: Value, places: Value, values: Value, accumulate: bool = False) -> Value:
    require(equal(places.meta.numel, values.meta.numel))
    if 0 in places.shape:
        return x
    return ops.reshape(index_put(_flat(x), [_flat(places)], _flat(values), accumulate), x.shape)


def _clamped(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    return [index and clamp(index, -size, size - 1) for index, size in zip(indices, x.shape, strict=False)]


@decomposes_static(aten._unsafe_masked_index)
def masked_index(x: Value, mask: Value, indices: Sequence[Value | None], fill: Any) -> Value:
    return ops.where(mask, index(x, _clamped(x, indices)), fill)


@decomposes_static(aten._unsafe_masked_index_put_accumulate)
def masked_index_add(x: Value, mask: Value, indices: Sequence[Value | None], values: Value) -> Value:
    return index_put(x, _clamped(x, indices), ops.where(mask, values, 0), True)


def _count_before(bounds: Value, x: Value, out_int32: bool = False, right: bool = False) -> Value:
    """Comparing with all of a few bounds takes less time than a search. As in a search, NaN comes last."""
    require(bounds.ndim == 1 and bounds.dtype == x.dtype and at_most(bounds.shape[0], FEW_CANDIDATES))
    x = ops.unsqueeze(x, x.ndim)
    is_before = ~(bounds > x if right else bounds >= x)
    return ops.sum(is_before.to(torch.int32), (x.ndim - 1,)).to(torch.int32 if out_int32 else torch.int64)


decomposes_static(aten.bucketize.Tensor)(lambda x, bounds, **options: _count_before(bounds, x, **options))


@decomposes_static(aten.isin.Tensor_Tensor)
def is_among(x: Value, candidates: Value, assume_unique: bool = False, invert: bool = False) -> Value:
    require(x.dtype == candidates.dtype and less(0, n := candidates.meta.numel) and at_most(n, FEW_CANDIDATES))
    found = ops.amax(ops.eq(ops.unsqueeze(x, x.ndim), _flat(candidates)), (x.ndim,))
    return ~found if invert else found
