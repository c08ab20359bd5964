"""The torch calls that run a `Block`, or that only its bodies may make."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol, cast

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from pycompile.errors import Unsupported
from pycompile.graph import Graph, TensorMeta
from pycompile.graph.blocks import Block, BlockBackward
from pycompile.graph.ir import HigherOrderOperator
from pycompile.graph.operators import Kind, Operator
from pycompile.symbolic.expr import Size, hint, substitute
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import Condition, current_scope, depends_on_data
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer

SIZE_GUESS = 64


def _tracer() -> Tracer | None:
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Tracer) else None


def _record(op: Operator, operands: tuple[object, ...], metas: Sequence[TensorMeta]) -> list[StandIn]:
    tracer = _tracer()
    assert tracer
    return tracer.call_opaque(op, operands, [x.like(x.shape) for x in metas])


@dataclasses.dataclass(eq=False, repr=False)
class BlockCall(HigherOrderOperator):
    """Runs a block as eager would. To a tracer, the block and its backward are one call each."""

    block: Block
    takes_integers: frozenset[int]  # the operands that may be integers in place of tensors of one
    has_effect = True

    def __post_init__(self) -> None:
        self.name = self.block.name

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return self.block.subgraphs

    def __call__(self, *operands: object) -> list[torch.Tensor]:
        block = self.block
        if not _tracer():
            return list(block.run(operands))
        outputs = _Traced.apply(block, *operands)
        for at, value in zip(block.written, outputs[len(block.results) :], strict=True):
            cast(StandIn, operands[at]).copy_(value)
        return list(outputs[: len(block.results)])


class _Context(Protocol):
    """The `ctx` that autograd hands to `_Traced`."""

    block: Block
    operands: list[object]
    needs_input_grad: tuple[bool, ...]

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


class _Traced(torch.autograd.Function):
    """A block on stand-ins."""

    @staticmethod
    def forward(ctx: _Context, block: Block, *operands: object) -> tuple[StandIn, ...]:
        sizes = {symbol: from_torch(size) for symbol, size in block.sizes(operands).items()}

        def size_of(size: Size | None) -> Size:
            return current_scope().new_data_symbol(SIZE_GUESS, low=0) if size is None else substitute(size, sizes)

        metas = [TensorMeta(tuple(map(size_of, x.shape)), x.dtype, x.device, ()) for x in block.results]
        outputs = _record(block, operands, [*metas, *[cast(StandIn, operands[at])._meta for at in block.written]])
        flags = [*[x.requires_grad for x in block.results], *block.written.values()]
        ctx.mark_non_differentiable(*[x for x, flag in zip(outputs, flags, strict=True) if not flag])
        ctx.set_materialize_grads(False)
        if any(flags):  # it keeps copies, since the program may write to an operand that eager would not have saved
            ctx.block, ctx.operands = block, [x.clone() if isinstance(x, StandIn) else x for x in operands]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: _Context, *grads: StandIn | None) -> tuple[StandIn | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("a backward with create_graph through a branch or a loop on sizes that depend on data")
        wanted = [at for at, flag in enumerate(ctx.needs_input_grad[1:]) if flag]
        found: dict[int, StandIn] = {}
        if any(grad is not None for grad in grads):
            metas = [cast(StandIn, ctx.operands[at])._meta for at in wanted]
            results = _record(BlockBackward(ctx.block, wanted), (grads, *ctx.operands), metas)
            found = dict(zip(wanted, results, strict=True))
        return None, *map(found.get, range(len(ctx.operands)))


def is_slice_by_data(item: object) -> bool:
    """Whether it is a slice with a bound that a tensor holds, or that comes from one."""
    bounds = (item.start, item.stop) if type(item) is slice and item.step is None else ()
    return any(type(x) is StandIn or depends_on_data(from_torch(x)) for x in bounds)


class SubscriptByData(Operator):
    """Reads or assigns `tensor[items]`. Each slice by data has a size of its own, so nothing need be guessed."""

    name = "subscript_by_data"
    kind = Kind.FUNCTION

    def __call__(self, tensor: torch.Tensor, items: tuple[slice, ...], *value: torch.Tensor | float) -> object:
        if type(tensor) is not StandIn and not value:
            return tensor[items]
        if type(tensor) is not StandIn:
            tensor[items] = value[0]
            return None
        view = tensor[tuple(slice(None) if is_slice_by_data(item) else item for item in items)]
        if value:  # any write of the value gives the same history
            view[...] = value[0].sum() if isinstance(value[0], StandIn) else value[0]
            return None
        for dim in (dim for dim, item in enumerate(items) if is_slice_by_data(item)):
            scope, whole = current_scope(), from_torch(view.shape[dim])
            size = scope.new_data_symbol(max(hint(whole) // 2, min(hint(whole), 2)), low=0)
            scope.assumptions[Condition(whole - size, ">=")] = True  # which needs no check
            view = view.narrow(dim, 0, to_torch(size))
        return view

    def __reduce__(self) -> str:
        return self.name


subscript_by_data = SubscriptByData()
