"""Views, and the operators that write a view back into a copy of its base."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta, leaves, nodes_in
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.helpers import (
    aten,
    filled,
    may_be_empty,
    on_device,
    positions,
    with_zeros_around,
    wrap_dim,
    wrap_dims,
    wrap_position,
)
from pycompile.prims.registry import DECOMPOSITIONS, as_computed, decomposes, decomposes_static, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size, ceildiv, hint, maximum, minimum, product, total
from pycompile.symbolic.scope import Condition, at_most, depends_on_data, equal, expect, less, same_shape, specialize

MIN_SCATTERED_DIAGONAL = 64  # elements, from which filling and scattering is faster than a choice for each element


def _viewed(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    x = arguments["self"]
    strides = layouts.viewed(x.shape, x.strides, result.shape)
    require(strides is not None)
    return result._replace(strides=strides or ())


def _unsqueezed(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    x, dim = arguments["self"], wrap_dim(arguments["dim"], result.ndim)
    return result._replace(
        strides=ops.replaced(result.strides, dim, x.shape[dim] * x.strides[dim] if dim < x.ndim else 1)
    )


def _expanded(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """A new dimension of size 1 gets the stride that it would have in a dense tensor."""
    strides = list(result.strides)
    for dim in reversed(range(result.ndim - arguments["self"].ndim)):
        if result.shape[dim] == 1 and arguments["self"].ndim:
            strides[dim] = result.shape[dim + 1] * strides[dim + 1]
    return result._replace(strides=tuple(strides))


@decomposes(aten.alias, aten.detach, aten.lift_fresh, layout=as_computed)
def alias(x: Value) -> Value:
    return x


@decomposes(aten.view.default, aten._unsafe_view, layout=_viewed)
def view(x: Value, shape: Sequence[Size]) -> Value:
    known = product(size for size in shape if size != -1)
    require(list(shape).count(-1) <= 1 and all(size == -1 or at_most(0, size) for size in shape))
    require(-1 not in shape or not equal(known, 0))
    return ops.reshape(x, tuple(x.meta.numel // known if size == -1 else size for size in shape))


def _given_strides(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    strides = [step for step in leaves(arguments["stride"]) if isinstance(step, (int, Expr))]
    return result._replace(strides=tuple(strides))


@decomposes(aten._reshape_alias, layout=_given_strides)
def reshape_alias(x: Value, shape: Sequence[Size], strides: Sequence[Size]) -> Value:
    return view(x, shape)


@decomposes(aten.permute, layout=as_computed)
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ops.permute(x, tuple(wrap_dim(dim, x.ndim) for dim in dims))


@decomposes(aten.transpose.int, layout=as_computed)
def transpose(x: Value, first: int, second: int) -> Value:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    return permute(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)])


@decomposes(aten.t, layout=as_computed)
def t(x: Value) -> Value:
    require(x.ndim <= 2)
    return transpose(x, 0, -1)


@decomposes(aten.expand, layout=_expanded)
def expand(x: Value, shape: Sequence[Size], implicit: bool = False) -> Value:
    require(len(shape) >= x.ndim)
    old = (-1,) * (len(shape) - x.ndim) + x.shape
    wider = tuple(before if size == -1 else size for before, size in zip(old, shape, strict=True))
    require(all(at_most(0, size) for size in wider))
    return ops.expand(x, wider)


@decomposes(aten.unsqueeze, layout=_unsqueezed)
def unsqueeze(x: Value, dim: int) -> Value:
    return ops.unsqueeze(x, wrap_dim(dim, x.ndim + 1))


@decomposes(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, layout=as_computed)
def squeeze(x: Value, dims: Any = None) -> Value:
    for dim in reversed(wrap_dims(dims, x.ndim) if dims != [] else ()):
        x = ops.select(x, dim, 0) if equal(x.shape[dim], 1) else x
    return x


@decomposes(aten.select.int, layout=as_computed)
def select(x: Value, dim: int, position: Size) -> Value:
    require(x.ndim)
    dim = wrap_dim(dim, x.ndim)
    position = wrap_position(position, x.shape[dim])
    if x.node.target is ops.cat and x.node.args[1] == dim and x.shape[dim] == 2 and isinstance(position, int):
        pieces = nodes_in(x.node.args[0])
        if all(piece.tensor.shape[dim] == 1 for piece in pieces):  # such as the parts of complex numbers
            return ops.select(Value(pieces[position]), dim, 0)
    return ops.select(x, dim, position)


def _slice_range(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length."""

    def clamped(position: Size) -> Size:
        if isinstance(position, int) and position >= 2**62:
            return size
        position = position + size if less(position, 0) else position
        return 0 if less(position, 0) else position if at_most(position, size) else size

    require(less(0, step))
    first = clamped(start or 0)
    if end is not None and depends_on_data(size) and not depends_on_data(end) and at_most(2, end) and first == 0:
        return 0, ceildiv(size if hint(end) >= 2**62 else minimum(end, size), step)  # which is larger would be a guess
    last = size if end is None else clamped(end)
    return first, ceildiv(last - first, step) if at_most(first, last) else 0


@decomposes(aten.slice.Tensor, layout=as_computed)
def slice_(x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Value:
    require(x.ndim)
    dim = wrap_dim(dim, x.ndim)
    return ops.narrow(x, dim, *_slice_range(x.shape[dim], start, end, step), step)


@decomposes(aten.split_with_sizes, aten.unsafe_split_with_sizes, layout=as_computed)
def split_with_sizes(x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and expect(Condition(total(sizes) - x.shape[dim], "==")) and all(at_most(0, n) for n in sizes))
    return [ops.narrow(x, dim, total(sizes[:piece]), size, 1) for piece, size in enumerate(sizes)]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor, layout=as_computed)
def split(x: Value, size: Size, dim: int = 0) -> list[Value]:
    require(x.ndim and less(0, size))
    length = x.shape[wrap_dim(dim, x.ndim)]
    full = max(specialize(ceildiv(length, size)) - 1, 0)
    return split_with_sizes(x, [size] * full + [length - size * full], dim)


@decomposes(aten.unbind.int, layout=as_computed)
def unbind(x: Value, dim: int = 0) -> list[Value]:
    require(x.ndim)
    return [select(x, dim, position) for position in range(specialize(x.shape[wrap_dim(dim, x.ndim)]))]


@decomposes(aten.unfold, layout=as_computed)
def unfold(x: Value, dim: int, size: Size, step: Size) -> Value:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim and at_most(0, size) and at_most(size, x.shape[dim]) and less(0, step))
    return ops.windows(x, dim, (x.shape[dim] - size) // step + 1, size, step, 1)


@decomposes(aten.diagonal.default, layout=as_computed)
def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    x = permute(x, [*[dim for dim in range(x.ndim) if dim not in (first, second)], first, second])
    x = slice_(x, -1 if offset > 0 else -2, abs(offset))
    return ops.diagonal(x, minimum(x.shape[-1], x.shape[-2]))


@decomposes(aten.as_strided, layout=as_computed)
def as_strided(x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None = None) -> Value:
    require(len(shape) == len(strides) and all(at_most(0, size) for size in (*shape, *strides, offset or 0)))
    return ops.as_strided(
        ops.require_strides(x, x.meta.strides), shape, strides, 0 if offset is None else offset - x.meta.offset
    )


@decomposes(aten.slice_scatter, layout=preserving)
def slice_scatter(
    base: Value, piece: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    require(base.ndim)
    dim = wrap_dim(dim, base.ndim)
    first, length = _slice_range(base.shape[dim], start, end, step)
    require(same_shape(piece.shape, ops.replaced(base.shape, dim, length)))
    if length in (0, base.shape[dim]):
        return base if length == 0 else piece.to(base.dtype)
    here, span = positions(base, dim), (length - 1) * step + 1
    span = maximum(span, 0) if step != 1 and may_be_empty(length) else span
    inside = (here >= first) & (here < first + span)
    if step != 1:
        inside = inside & ops.eq(ops.fmod(here, step), first % step)
        repeated = ops.expand(ops.unsqueeze(piece, dim + 1), ops.replaced(piece.shape, dim, length, step))
        piece = ops.narrow(ops.reshape(repeated, ops.replaced(piece.shape, dim, length * step)), dim, 0, span, 1)
    return ops.where(inside, with_zeros_around(piece.to(base.dtype), dim, first, base.shape[dim] - first - span), base)


@decomposes(aten.select_scatter, layout=preserving)
def select_scatter(base: Value, piece: Value, dim: int, position: Size) -> Value:
    require(same_shape(select(base, dim, position).shape, piece.shape))
    dim = wrap_dim(dim, base.ndim)
    here = ops.eq(positions(base, dim), wrap_position(position, base.shape[dim]))
    return ops.where(here, ops.unsqueeze(piece.to(base.dtype), dim), base)


@decomposes(aten.slice_backward)
def slice_backward(grad: Value, shape: Sequence[Size], dim: int, start: Size, end: Size, step: Size) -> Value:
    return slice_scatter(filled(grad, 0, shape), grad, dim, start, end, step)


@decomposes(aten.select_backward)
def select_backward(grad: Value, shape: Sequence[Size], dim: int, position: Size) -> Value:
    return select_scatter(filled(grad, 0, shape), grad, dim, position)


@decomposes(aten.copy.default, layout=preserving)
def copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    return ops.broadcast_to(on_device(source, target.device).to(target.dtype), target.shape)


@decomposes(aten.clone, layout=preserving)
def clone(x: Value, memory_format: torch.memory_format | None = None) -> Value:
    return x


# Once a graph is functional, a copy of a view is that view.
for _name in (
    "alias.default expand.default diagonal.default permute.default view.default t.default transpose.int select.int "
    "slice.Tensor unfold.default unsqueeze.default squeeze.default squeeze.dim squeeze.dims unbind.int split.Tensor "
    "split_with_sizes.default"
).split():
    _packet, _overload = _name.split(".")
    _view, _copy = (getattr(getattr(aten, _packet + suffix), _overload) for suffix in ("", "_copy"))
    decomposes_static(_copy)(DECOMPOSITIONS[_view].function)


@decomposes_static(aten.narrow_copy)
def narrow_copy(x: Value, dim: int, start: Size, length: Size) -> Value:
    dim = wrap_dim(dim, x.ndim)
    start = start + x.shape[dim] if less(start, 0) else start
    require(at_most(0, start) and at_most(0, length) and at_most(start + length, x.shape[dim]))
    return ops.narrow(x, dim, start, length, 1)


@decomposes_static(aten.diagonal_scatter)
def diagonal_scatter(base: Value, piece: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    first, second = wrap_dim(first, base.ndim), wrap_dim(second, base.ndim)
    require(same_shape(piece.shape, diagonal(base, offset, first, second).shape))
    if 0 in piece.shape:
        return base
    order, start = [*[dim for dim in range(base.ndim) if dim not in (first, second)], first, second], max(offset, 0)
    last, rest = piece.ndim - 1, base.shape[second] - start - piece.shape[-1]
    by_column = ops.unsqueeze(with_zeros_around(piece.to(base.dtype), last, start, rest), last)
    spread = ops.permute(by_column, tuple(order.index(dim) for dim in range(base.ndim)))
    return ops.where(ops.eq(positions(base, second) - positions(base, first), offset), spread, base)


@decomposes_static(aten.diagonal_backward)
def diagonal_backward(grad: Value, shape: Sequence[Size], offset: int, first: int, second: int) -> Value:
    zeros = filled(grad, 0, shape)
    if grad.device.type != "cpu" or hint(grad.shape[-1]) < MIN_SCATTERED_DIAGONAL or 0 in grad.shape:
        return diagonal_scatter(zeros, grad, offset, first, second)
    steps, others = ops.broadcast_to(positions(grad, grad.ndim - 1), grad.shape), itertools.count()
    starts = {wrap_dim(first, len(shape)): max(-offset, 0), wrap_dim(second, len(shape)): max(offset, 0)}
    picks = [steps + starts[dim] if dim in starts else next(others) for dim in range(len(shape))]
    return ops.put(zeros, picks, grad, False)


@decomposes_static(aten.diag_embed)
def diag_embed(x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    others, dims = iter(x.shape), (wrap_dim(first, x.ndim + 1), wrap_dim(second, x.ndim + 1))
    shape = [x.shape[-1] + abs(offset) if dim in dims else next(others) for dim in range(x.ndim + 1)]
    return diagonal_backward(x, shape, offset, *dims)
