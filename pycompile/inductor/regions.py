"""Lowers the calls of a region. Its body is lowered and fused once, and each call adds replicas of those steps.

So the program stays flat: the layers share parallel regions and the arena, and cost nothing more when they run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

from pycompile.graph import Graph, Node, TensorMeta, leaves_of, map_leaves
from pycompile.graph.regions import Region, Renaming, guard_alike, region_of, renamed
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Lazy, Program, UndoLog, UndoRecord
from pycompile.inductor.ir.loops import Address, Call, Kernel, Replica, Step, Strided, Template
from pycompile.inductor.lowering.context import Lowering, Operand, Pinned, lower
from pycompile.inductor.lowering.rules import require_strides
from pycompile.inductor.passes import freezing, memory
from pycompile.inductor.passes.dead_code import eliminate_dead_steps
from pycompile.inductor.passes.fusion import fuse
from pycompile.inductor.passes.slices import with_early_slices
from pycompile.inductor.rewrites import rewrite
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, sizes_at
from pycompile.prims.core import Value, building
from pycompile.records import NamedTuple
from pycompile.runtime.extension import _C
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import DataSymbol, Expr, Size, Symbol
from pycompile.symbolic.scope import current_scope

Strides = tuple[Size, ...]


class _Compiled(NamedTuple):
    """A body's steps after fusion, for operands with certain layouts."""

    inputs: list[Buffer]
    steps: list[Call | Replica]  # the replicas are on the body's own buffers
    outputs: list[Strided]
    wanted: Sequence[Strides | None]  # of the outputs
    kinds: Mapping[Buffer, BufferKind]  # of the buffers that each call has its own of
    capacities: list[DataSymbol]  # of the tensors that it appends to
    undo_log: UndoLog


def call_region(ctx: Lowering, node: Node) -> list[Lazy]:
    region = region_of(node)
    renaming = dict(region.renaming(node.args))
    compiled, views = _compiled_for(ctx, node, renaming)
    scope = current_scope()
    guard_alike(renaming)
    renaming |= {symbol: scope.new_data_symbol(symbol.hint, symbol.bounds[0]) for symbol in compiled.capacities}

    places = {x: Address(Buffer(renamed(x.meta, renaming), kind)) for x, kind in compiled.kinds.items()}
    places |= {x: Address(view.buffer, view.meta.offset) for x, view in zip(compiled.inputs, views, strict=True)}
    site = _Site(places, renaming)
    site.add_log(ctx.program.undo_log, compiled.undo_log)
    for step in compiled.steps:
        if isinstance(step, Replica):
            ctx.program.steps.append(site.replica(step))
        else:
            site.add_call(ctx.program, step)
    results = [Pinned(site.view(output)) for output in compiled.outputs]
    return [x if _is_given(x.view) else x.unpinned() for x in results]


def _is_given(view: Strided) -> bool:
    """Whether it is a whole tensor that is handed to the program: the new version of an input, or an append."""
    return view.buffer.kind in (BufferKind.INPUT, BufferKind.RESULT) and view.meta == view.buffer.meta


def _compiled_for(ctx: Lowering, node: Node, renaming: Renaming) -> tuple[_Compiled, list[Strided]]:
    """Steps that suit a call, and its operands in memory."""
    region = region_of(node)
    back = {expr.as_atom(size): symbol.expr for symbol, size in renaming.items()}
    inverse = {symbol: size for symbol, size in back.items() if isinstance(symbol, Symbol)}
    assert len(inverse) == len(renaming), "a region's symbols stand for distinct symbols"
    views = [_in_memory(ctx, operand, renaming.keys() - inverse.keys()) for operand in node.operands]
    metas = tuple(renamed([view.meta._replace(offset=0) for view in views], inverse))
    frozen = tuple(at for at, operand in enumerate(node.operands) if operand in ctx.frozen)
    wanted = renamed(_wanted_strides(ctx, node), inverse)
    key = region, metas, frozen, *ctx.settings.targets.values()
    known = cast(list[_Compiled], current_scope().memo.setdefault(key, []))
    compiled = next((x for x in known if x.wanted == wanted or all(map(_has_strides, x.outputs, wanted))), None)
    if compiled is None:
        known.append(compiled := _compile(ctx, region, metas, frozen, wanted))
    return compiled, views


def _in_memory(ctx: Lowering, operand: Node, taken: set[Symbol]) -> Strided:
    """It is stored once, however many calls read it. Its strides have none of the symbols that the body has `taken`."""
    value = ctx.tensor(operand)
    buffer = None if operand.target else ctx.program.inputs[ctx.positions[operand]]
    if isinstance(buffer, Buffer) and buffer not in ctx.changing:
        view = Strided(buffer, buffer.meta)
    elif (found := value.in_memory()) is not None:
        view = found
    else:
        if 0 in operand.tensor.strides:
            value = require_strides(ctx, operand, value, operand.tensor.strides).unpinned()
        ctx.values[operand] = value = ctx.program.realize(value, ctx.wanted.get(operand))
        view = ctx.strided(value)
    if taken and any(not taken.isdisjoint(size.symbols) for size in leaves_of(Expr, view.meta.strides)):
        return ctx.copy(value, layout.dense_counterpart(view.meta.shape, view.meta.strides))
    return view


def _wanted_strides(ctx: Lowering, node: Node) -> list[Strides | None]:
    """For each result, those that its users would have to copy it into, if they ask for any."""
    wanted: list[Strides | None] = [None] * len(region_of(node).body.outputs)
    for pick in ctx.usage.users[node]:
        shape = pick.tensor.shape
        if pinning := next((user for user in ctx.usage.users[pick] if user.target is ops.require_strides), None):
            wanted[integer_at(pick, 1)] = layout.dense_counterpart(shape, sizes_at(pinning, 1))
        elif pick in ctx.wanted:
            wanted[integer_at(pick, 1)] = layouts.dense(shape, ctx.wanted[pick])
    return wanted


def _has_strides(output: Strided, wanted: Strides | None) -> bool:
    return wanted is None or layout.agree(output.meta.shape, output.meta.strides, wanted)


def _specialized(region: Region, metas: Sequence[TensorMeta], wanted: Sequence[Strides | None]) -> Graph:
    body = region.body
    graph = Graph()
    inputs = [*[graph.add_input(symbol.expr) for symbol in region.symbols], *map(graph.add_input, metas)]
    new = dict(zip(body.inputs, inputs, strict=True))
    pairs = zip(body.output_nodes, wanted, strict=True)
    pinned = {output: strides for output, strides in pairs if strides and output.target is ops.unalias}
    with building(graph):
        for node in body.nodes:
            graph.provenance = node.provenance
            if node in pinned:
                new[node] = ops.unalias(ops.require_strides(Value(new[node.operand(0)]), pinned[node])).node
            else:
                new[node] = graph.add_like(node, new.__getitem__)
    graph.outputs = [new[output] for output in body.output_nodes]
    return graph


def _compile(
    ctx: Lowering, region: Region, metas: Sequence[TensorMeta], frozen: Sequence[int], wanted: Sequence[Strides | None]
) -> _Compiled:
    """The passes of `compile_prims`, as far as fusion."""
    targets = ctx.settings.targets
    frozen = [len(region.symbols) + at for at in frozen]
    graph = rewrite(with_early_slices(_specialized(region, metas, wanted)), targets)
    lowered = lower(graph, ctx.settings._replace(frozen=frozen))
    program = eliminate_dead_steps(lowered.program)
    outputs = [output for output in program.outputs if isinstance(output, Strided)]
    # Outputs have storage of their own only so that fusion keeps them. The program around them decides what they need.
    passing = {output.buffer for output in outputs if output.buffer.kind is BufferKind.FRESH}
    parts = [(program, False)]
    if frozen:
        setup, program = freezing.split_off(program, frozen)
        passing.update(output.buffer for output in setup.outputs if isinstance(output, Strided))
        parts = [(setup, True), (program, False)]
    steps = [
        step if isinstance(step, Call) else _first_replica(step, is_setup)
        for part, is_setup in parts
        for step in fuse(part, lambda device: targets[device].schedule)
    ]
    used = [*[buffer for step in steps for buffer in (*step.reads(), *step.writes())], *[x.buffer for x in outputs]]
    kinds = {
        buffer: BufferKind.TEMPORARY if buffer in passing else buffer.kind
        for buffer in used
        if buffer.kind not in (BufferKind.INPUT, BufferKind.CONSTANT)
    }
    revealed = [symbol for step in steps if isinstance(step, Call) for symbol, _, _ in step.revealed()]
    return _Compiled(
        [buffer for buffer in lowered.program.inputs if isinstance(buffer, Buffer)],
        steps,
        outputs,
        wanted,
        kinds,
        [symbol for symbol in dict.fromkeys(revealed) if isinstance(symbol, DataSymbol)],
        program.undo_log,
    )


def _first_replica(step: Step, is_setup: bool) -> Replica:
    assert isinstance(step, (Kernel, Template)), "only C++ kernels have replicas"
    reads, writes = tuple(step.reads()), tuple(step.writes())
    pairs = [(x, y) for x in writes for y in reads if isinstance(step, Kernel) and memory.overwritable(step, x, [y])]
    return Replica(step, {}, {}, reads, writes, tuple(memory.scratch_of(step)), frozenset(pairs), is_setup)


class _Site(NamedTuple):
    """What a body's buffers and symbols are at one call."""

    places: dict[Buffer, Address]
    renaming: Renaming

    def buffers(self, buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
        return tuple([self.places[x].buffer if x in self.places else x for x in buffers])

    def view(self, view: Strided) -> Strided:
        place = self.places.get(view.buffer) or Address(view.buffer)
        meta = renamed(view.meta, self.renaming)
        return Strided(place.buffer, meta._replace(offset=meta.offset + place.offset))

    def add_log(self, log: UndoLog, own: UndoLog) -> None:
        """Makes room in the program's undo log for the body's."""
        for device, starts in own.starts.items():
            self.places[starts] = Address(*log.reserve_starts(device, renamed(starts.meta.numel, self.renaming)))
        for record in own.records:
            old_values = Buffer(renamed(record.old_values.meta, self.renaming), record.old_values.kind)
            self.places[record.old_values] = Address(old_values)
            target, room = self.places[record.target], self.places[record.starts]
            first, strides = renamed((record.first_start, record.strides), self.renaming)
            log.records.append(UndoRecord(target.buffer, old_values, room.buffer, room.offset + first, strides))

    def replica(self, first: Replica) -> Replica:
        loaded = self.buffers(first.loaded)
        # An operand may be a part of a buffer, or share it with another one.
        counts = Counter(loaded) if first.in_place else {}
        in_place = [
            (self.places[target].buffer, place.buffer)
            for target, source in first.in_place
            if (place := self.places.get(source)) and place.offset == 0 and counts[place.buffer] == 1
        ]
        stored, scratch = self.buffers(first.stored), self.buffers(first.scratch)
        return Replica(first.step, *self, loaded, stored, scratch, frozenset(in_place), first.is_setup)

    def add_call(self, program: Program, call: Call) -> None:
        def argument(value: object) -> object:
            return Operand(self.view(value.view)) if isinstance(value, Operand) else renamed(value, self.renaming)

        def result(value: object) -> object:
            return self.places[value].buffer if isinstance(value, Buffer) else renamed(value, self.renaming)

        args, kwargs = map_leaves(argument, (tuple(call.args), call.kwargs))
        operands, outputs = self.buffers(call.operands), self.buffers(call.outputs)
        results = map_leaves(result, call.results)
        if call.may_alias:
            program.shared.update(operands, outputs)
            for buffer in (x for x in operands if x.kind is BufferKind.TEMPORARY):
                buffer.kind = BufferKind.FRESH
        place = 0 if call.function is _C.extended else len(program.steps)  # an append's call ends no parallel region
        program.steps.insert(place, Call(call.function, args, kwargs, results, operands, outputs, call.may_alias))
