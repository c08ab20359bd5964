"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Declined, Value, require
from pycompile.prims.decompositions.helpers import aten, wrap_dim
from pycompile.prims.registry import decomposes, format_of, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import at_most, less, specialize

INDEX_DTYPES = (torch.int64, torch.int32)


def checked(index: Value, size: Size, wrap: bool = False) -> Value:
    require(index.dtype in INDEX_DTYPES and less(0, size))
    index = index.to(torch.int64)
    return ops.checked(ops.where(index < 0, index + size, index) if wrap else index, size)


def _take(x: Value, indices: dict[int, Value], place: int) -> Value:
    """Replaces the indexed dimensions by the indices' common shape, which stands at `place` among the others."""
    common = ops.broadcast_shapes(*[index.shape for index in indices.values()])
    others = [dim for dim in range(x.ndim) if dim not in indices]
    shape = (*[x.shape[dim] for dim in others[:place]], *common, *[x.shape[dim] for dim in others[place:]])
    require(0 not in shape)
    picks: dict[int, Any] = {dim: axis + len(common) * (axis >= place) for axis, dim in enumerate(others)}
    for dim, index in indices.items():
        picks[dim] = ops.broadcast_to(ops.reshape(index, (*index.shape, *[1] * (len(others) - place))), shape)
    return ops.take(x, shape, [picks[dim] for dim in range(x.ndim)])


@decomposes(aten.embedding)
def embedding(table: Value, indices: Value, *options: Any) -> Value:
    require(table.ndim == 2)
    return _take(table, {0: checked(indices, table.shape[0])}, 0)


@decomposes(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value) -> Value:
    require(x.ndim and index.ndim <= 1)
    dim = wrap_dim(dim, x.ndim)
    return _take(x, {dim: checked(ops.reshape(index, (index.meta.numel,)), x.shape[dim])}, dim)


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
    operands += [((*index.shape, *[1] * after), (*index.strides, *[0] * after)) for index in indices.values()]
    return result._replace(strides=layouts.elementwise(result.shape, operands), offset=0)


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor, layout=_indexed)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    require(len(indices) <= x.ndim and any(indices))
    given = {dim: checked(index, x.shape[dim], wrap=True) for dim, index in enumerate(indices) if index is not None}
    return _take(x, given, _place_of(list(given)))


@decomposes(aten.gather.default)
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and index.ndim == x.ndim and 0 not in index.shape)
    require(all(at_most(index.shape[other], x.shape[other]) for other in range(x.ndim) if other != dim))
    return ops.take(x, index.shape, ops.replaced(range(x.ndim), dim, checked(index, x.shape[dim])))


@decomposes(aten.index_put.default, layout=preserving)
def index_put(x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False) -> Value:
    """Only `x[mask] = scalar`."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool:
        raise Declined
    require(mask.shape == x.shape[: mask.ndim] and value.ndim == 0 and value.dtype == x.dtype and not accumulate)
    return ops.where(ops.reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim))), value, x)


def _nearest(x: Value, dim: int, size: Size, scale: float | None) -> Value:
    before = x.shape[dim]
    if (ratio := size // before) in range(1, 17) and ratio * before == size and scale in (None, ratio):
        spread = ops.expand(ops.unsqueeze(x, dim + 1), ops.replaced(x.shape, dim, before, ratio))
        return ops.reshape(spread, ops.replaced(x.shape, dim, size))
    require(x.dtype == torch.float32 and size not in (before, 2 * before))
    step = 1 / scale if scale else specialize(before) / specialize(size)
    source = ops.floor(ops.iota(size, torch.int64, x.device).to(torch.float32) * step).to(torch.int64)
    return _take(x, {dim: ops.minimum(source, before - 1)}, dim)


@decomposes(*[getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)], layout=format_of("self"))
def upsample_nearest(x: Value, sizes: Sequence[Size], *scales: float | None) -> Value:
    require(x.ndim == len(sizes) + 2 and x.dtype.is_floating_point and all(less(0, n) for n in (*x.shape, *sizes)))
    for dim, size, scale in zip(range(2, x.ndim), sizes, (*scales, None, None, None), strict=False):
        x = _nearest(x, dim, size, scale)
    return x
