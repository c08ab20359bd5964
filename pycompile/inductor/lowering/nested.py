"""Lowers loops and branches. A body becomes a program whose inputs and outputs lie in the buffers around it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves_of
from pycompile.graph.nested import Branch, Scan, While
from pycompile.graph.operators import Kind
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Call, Strided
from pycompile.inductor.ir.nested import Repetition
from pycompile.inductor.lowering.context import Lowering, Pinned, lowers
from pycompile.inductor.passes.undo import without_log
from pycompile.inductor.target import Rule
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import DataSymbol, Expr, Size, Symbol

ENDLESS = 2**62  # trips
_symbol_numbers = itertools.count()


@lowers(Kind.HIGHER_ORDER)
def nested(ctx: Lowering, node: Node, *args: object) -> object:
    return RULES[type(node.target)](ctx, node, node.target, *args)


def _scan(
    ctx: Lowering, node: Node, op: Scan, first: Size, count: Size, tensors: Sequence[Lazy], sizes: Sequence[Size]
) -> list[Lazy]:
    [graph] = op.bodies
    trips = _new_symbol()
    row = count - 1 - trips.expr if op.reverse else trips.expr
    states = [_State(ctx, graph, position, tensors[position]) for position in range(op.carried)]
    operands = [ctx.strided(x) for x in tensors[op.carried :]]
    stacks = [_whole(Buffer(meta)) for meta in leaves_of(TensorMeta, node.meta)[op.carried :]]

    inputs = [*[x.after(trips.expr) for x in states], *[_row(x, row) for x in operands[: op.scanned]]]
    outputs = [*[x.after(trips.expr + 1) for x in states], *[_row(x, row) for x in stacks]]
    body = _Body(ctx, graph, [*inputs, *operands[op.scanned :]], outputs)
    index = expr.as_atom(graph.inputs[-1].meta) if isinstance(graph.inputs[-1].meta, Expr) else None
    body.repeat(count, trips, {index: first + row} if isinstance(index, Symbol) else {})
    return [*[x.value_after(count) for x in states], *[Lazy.of(x.buffer) for x in stacks]]


def _while(
    ctx: Lowering, node: Node, op: While, goes_on: Lazy, tensors: Sequence[Lazy], sizes: Sequence[Size]
) -> list[Lazy]:
    [graph] = op.bodies
    trips = _new_symbol()
    states = [_State(ctx, graph, position, tensors[position]) for position in range(op.carried)]
    inputs = [*[x.after(trips.expr) for x in states], *map(ctx.strided, tensors[op.carried :])]
    body = _Body(ctx, graph, inputs, [x.after(trips.expr + 1) for x in states])
    body.repeat(_flag(ctx, goes_on) * ENDLESS, trips, {}, again=_flag(body.inner, body.results[-1]))
    return [x.value_after(trips.expr) for x in states]


def _branch(
    ctx: Lowering, node: Node, op: Branch, predicate: Lazy, tensors: Sequence[Lazy], sizes: Sequence[Size]
) -> list[Lazy]:
    inputs = [ctx.strided(x) for x in tensors]
    outputs = [_whole(Buffer(meta)) for meta in leaves_of(TensorMeta, node.meta)]
    holds = _flag(ctx, predicate)
    for graph, count in zip(op.bodies, (holds, 1 - holds), strict=True):
        _Body(ctx, graph, inputs, outputs).repeat(count, _new_symbol(), {})
    return [Lazy.of(x.buffer) for x in outputs]


RULES: dict[type, Rule] = {Scan: _scan, While: _while, Branch: _branch}


def _new_symbol() -> Symbol:
    """For a number that the plan learns as it runs. Nothing is assumed of it, so no scope needs to know it."""
    return DataSymbol(f"n{next(_symbol_numbers)}", hint=1)


def _flag(ctx: Lowering, value: Lazy) -> Size:
    """A tensor of one Boolean as a size."""
    if value.meta.device.type != "cpu":
        meta = value.meta.like(value.meta.shape)._replace(device=torch.device("cpu"))
        value = ctx.call_for_tensor(torch.Tensor.cpu, (value,), meta)
    flag = _new_symbol().expr
    ctx.call(bool, (value,), {}, flag, may_keep=False)
    return flag


def _whole(buffer: Buffer) -> Strided:
    return Strided(buffer, buffer.meta)


def _row(view: Strided, row: Size) -> Strided:
    buffer, meta = view
    offset = meta.offset + row * meta.strides[0]
    return Strided(buffer, meta._replace(shape=meta.shape[1:], strides=meta.strides[1:], offset=offset))


class _State:
    """The memory of a carried tensor: two slots that take turns, or one that the body writes in place."""

    def __init__(self, ctx: Lowering, body: Graph, position: int, initial: Lazy) -> None:
        meta = body.inputs[position].tensor
        version = body.output_nodes[position]
        while version.target is ops.write:
            version = version.operand(0)
        self.slots = 1 if version is body.inputs[position] else 2
        self.buffer = Buffer(meta._replace(shape=(self.slots, *meta.shape), strides=(meta.numel, *meta.strides)))
        ctx.program.write(initial, self.buffer, lambda index: (0, *index))

    def after(self, trips: Size) -> Strided:
        return _row(_whole(self.buffer), trips % self.slots)

    def value_after(self, trips: Size) -> Lazy:
        slot = Pinned(self.after(trips))
        return Lazy(slot.meta._replace(offset=0), slot.at, [slot])


class _Body:
    """A body, lowered for the layouts that its operands have here, with its first outputs stored in their places."""

    def __init__(self, outer: Lowering, original: Graph, inputs: Sequence[Strided], outputs: Sequence[Strided]) -> None:
        graph = Graph.of(original.inputs, original.nodes, original.outputs)
        for node, view in zip(graph.inputs, inputs, strict=False):
            node.meta = view.meta._replace(offset=0)
        self.outer, self.inputs, self.outputs = outer, inputs, outputs
        self.inner = inner = Lowering(graph, outer.settings._replace(frozen=()))
        for node, view in zip(graph.output_nodes, outputs, strict=False):
            inner.wanted.setdefault(node, layouts.order_of(view.meta.strides))
        for node in graph.nodes:
            inner.values[node] = inner.lower(node)
        calls = dict(zip(graph.nodes, original.nodes, strict=True))
        outer.left_to_aten |= {calls.get(node, node) for node in inner.left_to_aten}
        self.results = [inner.tensor(node) for node in graph.output_nodes]
        self.borrowed = dict(zip(leaves_of(Buffer, inner.program.inputs), inputs, strict=True))
        for value, place in zip(self.results, outputs, strict=False):
            if place not in inputs:
                self.borrowed[self._store(value, place.meta)] = place

    def _store(self, value: Lazy, meta: TensorMeta) -> Buffer:
        """The buffer of an output. A temporary that holds it in the right layout is computed in its place."""
        buffer, held = value.in_memory() or (None, meta)
        is_whole = buffer and held.offset == 0 and held.numel == buffer.meta.numel
        if not (buffer and is_whole and buffer.in_arena and layout.agree(meta.shape, held.strides, meta.strides)):
            buffer = self.inner.program.store(value, meta.strides)
        buffer.kind = BufferKind.INPUT
        return buffer

    def repeat(self, count: Size, trips: Symbol, symbols: Mapping[Symbol, Size], again: Size = 1) -> None:
        """Adds the call. A failure drops the carried tensors, so the writes to them need no undo log."""
        repetition = Repetition(without_log(self.inner.program), self.borrowed, count, trips, symbols, again)
        reads, writes = (tuple(dict.fromkeys(x.buffer for x in views)) for views in (self.inputs, self.outputs))
        self.outer.program.steps.append(Call(repetition, (), {}, trips.expr, reads, writes, may_alias=True))
