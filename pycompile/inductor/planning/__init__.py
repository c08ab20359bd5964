"""Turns kernels and calls into the plan that the extension runs."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.code import PrintedSteps
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Step, Strided
from pycompile.inductor.passes import memory, undo
from pycompile.inductor.planning.arena import keep_arena_on_cpu, reserve_arena
from pycompile.inductor.planning.buffers import Buffers
from pycompile.inductor.planning.builder import PlanBuilder
from pycompile.inductor.planning.regions import in_batches
from pycompile.inductor.planning.updates import Commit, overwrite_candidates, updates_of
from pycompile.inductor.planning.work import plan_work
from pycompile.runtime.plan.checker import check_plan
from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import Ownership, Parameter, Signature, SizeParameter, TensorParameter
from pycompile.runtime.plan.steps import Constant, Expect, Operand, ReadNumber, Value
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr, Size, Symbol


def make_plan(program: Program, steps: Sequence[Step], printed: PrintedSteps, consuming: bool) -> Plan:
    """The plan that runs `steps`, which are the program's after fusion. `Ownership` explains a consuming one."""
    waves = memory.in_waves(steps)
    lifetimes = memory.lifetimes(waves)
    keep_arena_on_cpu(lifetimes)
    returned = {output.buffer for output in program.outputs if isinstance(output, Strided)}
    donors = memory.find_donors(waves, returned | program.shared, owns_inputs=consuming)
    updates = updates_of(program)
    unprovided = returned - {*donors, *[update.value.buffer for update in updates]}
    for target, precursor in memory.find_precursors(waves, unprovided).items():
        precursor.kind = BufferKind.FRESH
        donors[target] = precursor
    in_place = memory.find_overwrites(waves, overwrite_candidates(updates), returned | program.shared)
    returned.update(update.target for update in updates)
    first_write = undo.first_final_write(program, waves, in_place)
    dying: list[list[Buffer]] = [[] for _ in waves]
    handed_over = {donor: lifetimes[target][0] for target, donor in donors.items() if target not in in_place}
    for buffer, (_, last) in lifetimes.items():
        if buffer not in returned and not buffer.in_arena:
            dying[handed_over.get(buffer, last)].append(buffer)

    builder = PlanBuilder(len(program.inputs))
    buffers = Buffers(builder, donors)
    parameters = _take_inputs(buffers, program.inputs, checks=consuming)
    buffers.tensors |= {target: buffers.tensors[source] for target, source in in_place.items()}
    buffers.addresses |= reserve_arena(builder, steps, lifetimes, printed)
    commit = Commit(buffers, updates)
    for position, work, dead in in_batches(waves, dying, consuming, first_write):
        if position == first_write and program.writes_early:
            commit.begin()
        plan_work(buffers, work, printed)
        buffers.release(dead)
    results = tuple(
        Value(program.stores[position]) if position in program.stores else _result(buffers, output)
        for position, output in enumerate(program.outputs)
        if position >= len(program.updates)
    )
    commit.finish()
    ownership = Ownership.CONSUMED if consuming else Ownership.BORROWED
    return check_plan(builder.finish(Signature(parameters, results, ownership)))


def _take_inputs(buffers: Buffers, inputs: Sequence[Buffer | Size], checks: bool) -> tuple[Parameter, ...]:
    builder = buffers.builder
    for position, value in enumerate(inputs):
        if isinstance(value, Buffer):
            buffers.tensors[value] = Value(position)
        elif isinstance(symbol := expr.as_atom(value), Symbol):
            builder.emit(ReadNumber(builder.bind(symbol), Value(position)))
    if checks:
        for buffer, tensor in buffers.tensors.items():
            builder.emit(Expect(tensor, buffer.meta.dtype, builder.layout(buffer.meta)))
    return tuple(TensorParameter(x.meta) if isinstance(x, Buffer) else SizeParameter(x) for x in inputs)


def _result(buffers: Buffers, output: Strided | Size | None) -> Operand:
    if isinstance(output, Strided):
        return buffers.view(output)
    return buffers.builder.size(output) if isinstance(output, Expr) else Constant(output)
