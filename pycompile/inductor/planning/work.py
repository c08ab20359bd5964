"""Plans the work of one batch, which for a loop or a branch is a nested plan."""

from __future__ import annotations

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.code import PrintedSteps
from pycompile.inductor.ir.loops import Call, GridLaunch, Kernel, Replica, Template
from pycompile.inductor.ir.nested import Repetition
from pycompile.inductor.passes import memory
from pycompile.inductor.planning.arena import keep_arena_on_cpu, reserve_arena
from pycompile.inductor.planning.buffers import Buffers
from pycompile.inductor.planning.calls import plan_call
from pycompile.inductor.planning.launches import plan_grid, plan_region
from pycompile.inductor.planning.regions import in_batches
from pycompile.runtime.plan.steps import Repeat


def plan_work(
    buffers: Buffers, work: Call | GridLaunch | list[list[Kernel | Template | Replica]], printed: PrintedSteps
) -> None:
    if isinstance(work, GridLaunch):
        plan_grid(buffers, work)
    elif not isinstance(work, Call):
        plan_region(buffers, [[printed[step] for step in wave] for wave in work])
    elif isinstance(work.function, Repetition):
        _plan_repetition(buffers, work.function, printed)
    else:
        plan_call(buffers, work)


def _plan_repetition(buffers: Buffers, repetition: Repetition, printed: PrintedSteps) -> None:
    builder = buffers.builder
    for view in repetition.borrowed.values():
        buffers.address(view.buffer)  # so that it is allocated once, before the first trip
    buffers.borrowed |= repetition.borrowed
    count, trips = builder.size(repetition.count), builder.bind(repetition.trips)

    waves = memory.in_waves(repetition.fused)
    lifetimes = memory.lifetimes(waves)
    keep_arena_on_cpu(lifetimes)
    dying: list[list[Buffer]] = [[] for _ in waves]
    for buffer, (_, last) in lifetimes.items():
        if not buffer.in_arena and buffer not in repetition.borrowed:
            dying[last].append(buffer)

    addresses = dict(buffers.addresses)  # the templates' workspace lies in each arena
    with builder.nested() as steps:
        for symbol, size in repetition.symbols.items():
            builder.define(symbol, size)
        buffers.addresses |= reserve_arena(builder, repetition.fused, lifetimes, printed)
        for _, work, dead in in_batches(waves, dying, owns_inputs=False, commit=len(waves)):
            plan_work(buffers, work, printed)
            buffers.release(dead)
        again = builder.size(repetition.again)
    buffers.addresses = addresses
    builder.emit(Repeat(trips, count, tuple(steps), again))
