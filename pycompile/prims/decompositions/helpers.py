"""Small compositions that several families of decompositions share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from pycompile.prims import ops
from pycompile.prims.core import FLOATS, Prim, Value, require
from pycompile.prims.numbers import Number, fits
from pycompile.symbolic.expr import Size, known_le, product
from pycompile.symbolic.scope import at_most, can_be_guarded, less, specialize

aten: Any = torch.ops.aten
MAX_REDUCIBLE_RANK = 64  # eager's limit


def wrap_dim(dim: Size, rank: int) -> int:
    dim, rank = specialize(dim), max(rank, 1)
    require(-rank <= dim < rank)
    return dim % rank


def wrap_dims(dims: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """No dimensions means all of them."""
    wrapped = [wrap_dim(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    require(len(set(wrapped)) == len(wrapped) and rank <= MAX_REDUCIBLE_RANK)
    return tuple(sorted(wrapped)) if rank else ()


def wrap_position(position: Size, size: Size) -> Size:
    position = position + size if less(position, 0) else position
    require(at_most(0, position) and less(position, size))
    return position


def per_dimension(values: Sequence[Size], count: int) -> tuple[Size, ...]:
    require(len(values) in (1, count))
    return tuple(values) * (count // len(values))


def filled(like: Value, value: Any, shape: Sequence[Size] | None = None) -> Value:
    return ops.full(like.shape if shape is None else tuple(shape), value, like.dtype, like.device)


def may_be_empty(size: Size) -> bool:
    """Whether the compiled code can meet it as 0. Where a guard can rule that out, one does."""
    return not (known_le(1, size) or (can_be_guarded(size) and less(0, size)))


def with_zeros_around(x: Value, dim: int, before: Size, after: Size) -> Value:
    """A `pad` reads the nearest element in its margins, so what may have none is concatenated with them."""
    if not may_be_empty(x.shape[dim]):
        return ops.pad(x, ops.replaced([(0, 0)] * x.ndim, dim, (before, after)), 0)
    first, last = (filled(x, 0, ops.replaced(x.shape, dim, margin)) for margin in (before, after))
    return ops.cat([first, x, last], dim)


def as_tensor(x: Any, like: Value) -> Value:
    return x if isinstance(x, Value) else filled(like, x, ())


def on_device(x: Value, device: torch.device) -> Value:
    """The tensor on a device, if that takes no copy at run time: it is a constant, or one element on the CPU."""
    if x.device == device:
        return x
    is_filled, is_constant = x.node.target is ops.full, x.node.target is ops.constant
    if is_filled:
        return ops.full(*x.node.args[:3], device)
    require(x.device.type == "cpu" and device.type == "cuda")
    if is_constant:
        return ops.constant(cast(torch.Tensor, x.node.args[0]).to(device))
    require(x.meta.numel == 1)
    return ops.broadcast_to(ops.from_host(ops.reshape(x, ()) if x.ndim else x, device), x.shape)


def fill_value(value: Any, like: Value) -> Any:
    """A tensor that stands for a number is refused by eager if the dtype cannot hold it, so it must not be narrowed."""
    if not isinstance(value, Value):
        return value
    if value.node.target is ops.full:
        number = value.node.args[1]
        is_safe = isinstance(number, Number) and fits(number, like.dtype)
    else:
        is_safe = like.dtype == torch.bool or torch.promote_types(value.dtype, like.dtype) == like.dtype
    require(is_safe)
    return value.to(like.dtype)


def along(x: Value, dim: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one dimension."""
    return ops.reshape(x, (*x.shape, *[1] * (rank - dim - 1))) if dim < rank - 1 else x


def positions(like: Value, dim: int, dtype: torch.dtype = torch.int64) -> Value:
    """Each element's index along one dimension."""
    return along(ops.iota(like.shape[dim], dtype, like.device), dim, like.ndim)


def keep_dims(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = ops.unsqueeze(x, dim)
    return x


def reduce(prim: Prim, x: Value, dims: Sequence[int], keepdim: bool = True) -> Value:
    if not dims:
        return x
    return keep_dims(prim(x, tuple(dims)), dims) if keepdim else prim(x, tuple(dims))


def count(x: Value, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def average(x: Value, dims: Sequence[int], keepdim: bool = True) -> Value:
    return reduce(ops.sum, x, dims, keepdim) / count(x, dims)


def isnan(x: Value) -> Value:
    return ops.ne(x, x)


def rsqrt(x: Value) -> Value:
    return 1 / ops.sqrt(x)


def lowest(dtype: torch.dtype) -> Any:
    return -math.inf if dtype in FLOATS else False if dtype == torch.bool else torch.iinfo(dtype).min


def is_float(x: Value) -> bool:
    return x.dtype in FLOATS
