"""The ATen calls that the tracer does not record as they are, each with what it does in their place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import Graph, TensorMeta, leaves_of
from pycompile.prims.ops import broadcast_shapes
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import depends_on_data, equal, same_shape
from pycompile.tracing.constants import known_value
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import Memory, StandIn, extent


class Tracing(Protocol):
    """What a rewrite needs of the tracer."""

    conjugates: list[tuple[Memory, Memory]]
    from_factory: StandIn | None
    graph: Graph | None

    def call(self, op: OpOverload, *args: object, **kwargs: object) -> StandIn: ...

    def call_several(self, op: OpOverload, *args: object) -> Sequence[StandIn]: ...


class Rewrite(NamedTuple):
    """A rule for one operator. Both functions take the tracer, and then the call's arguments."""

    replace: Callable[..., object]
    applies: Callable[..., bool] = lambda *args, **kwargs: True


def _twin(tracer: Tracing, x: StandIn) -> StandIn:
    twin = StandIn(x._meta)
    twin._node = x._node
    twin._constant = x._constant
    return twin


def _known_number(tracer: Tracing, x: StandIn) -> complex:
    known = known_value(x)
    assert known is not None
    return known.item()


def _known_equal(tracer: Tracing, a: StandIn, b: StandIn) -> bool:
    return torch.equal(*leaves_of(torch.Tensor, [known_value(a), known_value(b)]))


def _conjugate_copy(tracer: Tracing, x: StandIn | complex) -> StandIn:
    if isinstance(x, complex):  # a derivative's formula has it as a tensor
        return tracer.call(aten.scalar_tensor.default, x.conjugate(), dtype=torch.complex128)
    copy = tracer.call(aten._conj_physical.default, x)
    tracer.conjugates.append((copy._memory, x._memory))
    return copy


def _batch_norm(tracer: Tracing, x: StandIn, *args: object) -> tuple[StandIn, ...]:
    unused = tracer.call(aten.empty.memory_format, [0], dtype=torch.uint8, device=x.device)
    return *tracer.call_several(aten.native_batch_norm.default, x, *args), unused


def _batch_norm_backward(tracer: Tracing, x: StandIn, grad: StandIn, *args: object) -> Sequence[StandIn]:
    *tensors, eps, _ = args
    return tracer.call_several(aten.native_batch_norm_backward.default, grad, x, *tensors, True, eps, [True] * 3)


def _as_strided_copy(tracer: Tracing, x: StandIn, *view: object) -> StandIn:
    result = tracer.call(aten.as_strided.default, x, *view)
    return tracer.call(aten.clone.default, result, memory_format=torch.contiguous_format)


def _as_strided_scatter(tracer: Tracing, x: StandIn, piece: StandIn, *view: object) -> StandIn:
    if x._meta != x._memory.layout:
        raise Unsupported("as_strided_scatter on a view")
    tracer.call(aten.as_strided.default, x, *view)  # for its checks
    result = tracer.call(aten.clone.default, x)
    tracer.call(aten.copy_.default, tracer.call(aten.as_strided.default, result, *view), piece)
    return result


def _is_mask(index: StandIn | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _masked_select(tracer: Tracing, x: StandIn, mask: StandIn) -> StandIn:
    shape = list(broadcast_shapes((1,), x._meta.shape, mask._meta.shape))
    x = tracer.call(aten.expand.default, x, shape)
    return _index_by_masks(tracer, x, [tracer.call(aten.expand.default, mask, shape)])


def note_nonzero(tracer: Tracing, mask: StandIn, found: StandIn) -> None:
    """Lets later searches of the mask share this one, so that all which it selects has one size."""
    mask._found = (type(tracer), tracer.graph, mask._memory.writes, found._meta), found


def _known_nonzero(tracer: Tracing, mask: StandIn) -> StandIn | None:
    """The result of an earlier search in this graph, if neither it nor the mask has changed."""
    if mask._found is None:
        return None
    occasion, found = mask._found
    is_current = occasion == (type(tracer), tracer.graph, mask._memory.writes, found._meta) and not found._memory.writes
    return found if is_current else None


def _positions(tracer: Tracing, x: StandIn, indices: Sequence[StandIn | None]) -> list[StandIn | None]:
    """The indices, with positions for each mask."""
    positions: list[StandIn | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            positions.append(index)
            continue
        if not index.ndim or not same_shape(x._meta.shape[len(positions) :][: index.ndim], index._meta.shape):
            raise Unsupported("a mask does not fit the tensor that it selects from")
        positions += tracer.call_several(aten.unbind.int, tracer.call(aten.nonzero.default, index), 1)
    return positions


def _index_by_masks(tracer: Tracing, x: StandIn, indices: Sequence[StandIn | None]) -> StandIn:
    return tracer.call(aten.index.Tensor, x, _positions(tracer, x, indices))


def _putting_at_positions(op: OpOverload) -> Rewrite:
    """Rows that are put back where a mask has selected them."""

    def applies(tracer: Tracing, x: StandIn, indices: Sequence[StandIn | None], values: StandIn, *rest: object) -> bool:
        found = [_known_nonzero(tracer, index) for index in indices if index is not None and _is_mask(index)]
        return bool(found) and all(x is not None for x in found) and depends_on_data(values._meta.numel)

    return Rewrite(lambda tracer, x, indices, *rest: tracer.call(op, x, _positions(tracer, x, indices), *rest), applies)


def _absent_zeros(tracer: Tracing, shape: Sequence[Size], **options: object) -> StandIn:
    zeros = tracer.call(aten.zeros.default, shape, **options)
    zeros._memory.is_absent = True
    return zeros


def _is_absent(x: object) -> bool:
    return isinstance(x, StandIn) and x._memory.is_absent and not x._memory.writes


def _staying_absent(op: OpOverload, applies: Callable[[bool, bool], bool]) -> Rewrite:
    """Arithmetic that gives a zero tensor whatever the other operand holds, infinities included."""

    def replace(tracer: Tracing, *args: object, **kwargs: object) -> StandIn:
        meta = infer(op, [x._meta if isinstance(x, StandIn) else x for x in args], kwargs)
        assert isinstance(meta, TensorMeta)
        return _absent_zeros(tracer, meta.shape, dtype=meta.dtype, device=meta.device)

    return Rewrite(replace, lambda tracer, a, b, *rest, **options: applies(_is_absent(a), _is_absent(b)))


REWRITES: dict[OpOverload, Rewrite] = {
    # Under a mode, a factory returns a detached twin of what it made, which is no view in eager.
    aten.detach.default: Rewrite(_twin, lambda tracer, x: x is tracer.from_factory),
    aten._local_scalar_dense.default: Rewrite(_known_number, lambda tracer, x: known_value(x) is not None),
    aten.equal.default: Rewrite(_known_equal, lambda tracer, *both: all(known_value(x) is not None for x in both)),
    aten._conj.default: Rewrite(_conjugate_copy),
    # cuDNN's operators give way to ATen's own, which fuse, and whose writes to the running statistics are known.
    aten.cudnn_batch_norm.default: Rewrite(_batch_norm),
    aten.cudnn_batch_norm_backward.default: Rewrite(_batch_norm_backward),
    # What reaches into a tensor's storage does so through `as_strided` alone.
    aten.as_strided_copy.default: Rewrite(_as_strided_copy),
    aten.as_strided_scatter.default: Rewrite(_as_strided_scatter),
    # What selects by a mask learns its size from `nonzero` alone.
    aten.nonzero.default: Rewrite(
        lambda tracer, mask: tracer.call(aten.clone.default, _known_nonzero(tracer, mask)),
        lambda tracer, mask: _known_nonzero(tracer, mask) is not None,
    ),
    aten.masked_select.default: Rewrite(_masked_select, lambda tracer, x, mask: _is_mask(mask)),
    aten.index.Tensor: Rewrite(_index_by_masks, lambda tracer, x, indices: any(map(_is_mask, indices))),
    **{op: _putting_at_positions(op) for op in (aten.index_put.default, aten.index_put_.default)},
    **{op: _putting_at_positions(op) for op in (aten._index_put_impl.default, aten._index_put_impl_.default)},
    # Forward derivatives put zero tensors in the place of absent tangents, and compare a tangent with its primal.
    aten._efficientzerotensor.default: Rewrite(_absent_zeros),
    **{op: _staying_absent(op, operator.or_) for op in (aten.mul.Tensor, aten.mul.Scalar)},
    **{op: _staying_absent(op, operator.and_) for op in (aten.add.Tensor, aten.sub.Tensor)},
    aten.div.Tensor: _staying_absent(aten.div.Tensor, lambda a, b: a and not b),
    aten.is_same_size.default: Rewrite(lambda tracer, a, b: same_shape(a._meta.shape, b._meta.shape)),
    aten._has_same_storage_numel.default: Rewrite(
        lambda tracer, a, b: equal(*[extent(x._memory.layout) for x in (a, b)])
    ),
}


def rewrite_for(tracer: Tracing, op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Rewrite | None:
    """The rule that applies to a call, if any."""
    rewrite = REWRITES.get(op) if isinstance(op, OpOverload) else None
    return rewrite if rewrite and rewrite.applies(tracer, *args, **kwargs) else None
