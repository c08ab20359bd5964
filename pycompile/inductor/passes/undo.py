"""Makes a program's undo log an input, so that it outlives a call that fails, or drops a log that is not needed."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import cast

import torch

from pycompile.graph.convention import GraphFunction
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program, UndoLog
from pycompile.inductor.ir.loops import Call, Step, Strided
from pycompile.inductor.passes.failures import may_fail
from pycompile.runtime.undo import LoggedWrite, Undoable
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Symbol


def _needs_log(program: Program) -> bool:
    """Whether a step may fail after a write. Fusion can move a kernel past one, but not a call."""
    targets = {record.target for record in program.undo_log.records}
    from_first_write = itertools.dropwhile(lambda step: targets.isdisjoint(step.writes()), program.steps)
    kernels = [step for step in program.steps if not isinstance(step, Call)]
    return not program.writes_early or any(map(may_fail, (*kernels, *from_first_write)))


def first_final_write(program: Program, waves: Sequence[Sequence[Step]], new_values: Collection[Buffer]) -> int:
    """The first wave that changes an input for good, or else their number. `new_values` go straight into inputs."""
    unlogged = () if program.undo_log.records else [x for x in program.inputs if isinstance(x, Buffer)]
    final = {*new_values, *unlogged}
    for position, wave in enumerate(waves):
        if any(not final.isdisjoint(step.writes()) for step in wave):
            assert not any(may_fail(step) for later in waves[position:] for step in later), "a write was moved too far"
            return position
    return len(waves)


def without_log(program: Program) -> Program:
    log = {*program.undo_log.starts.values(), *[record.old_values for record in program.undo_log.records]}
    steps = [step for step in program.steps if log.isdisjoint(step.writes())]
    return dataclasses.replace(program, steps=steps, undo_log=UndoLog())


def with_rollback(program: Program, build: Callable[[Program], GraphFunction]) -> GraphFunction:
    """The program, built so that a failure undoes the writes that it has made in place."""
    records = program.undo_log.records
    if not records:
        return build(program)
    starts = list(program.undo_log.starts.values())
    log = {buffer: position for position, buffer in enumerate([*starts, *[record.old_values for record in records]])}

    if not _needs_log(program):
        return build(without_log(program))

    logging = dataclasses.replace(program, inputs=[*program.inputs, *log])
    allocation = Program(program.inputs)
    allocation.outputs = [Strided(Buffer(buffer.meta, BufferKind.FRESH), buffer.meta) for buffer in log]

    positions = {value: position for position, value in enumerate(program.inputs) if isinstance(value, Buffer)}
    symbols = {
        symbol: position
        for position, value in enumerate(program.inputs)
        if not isinstance(value, Buffer) and isinstance(symbol := expr.as_atom(value), Symbol)
    }
    writes = [
        LoggedWrite(positions[x.target], log[x.old_values], log[x.starts], x.first_start, x.strides) for x in records
    ]
    allocate = cast(Callable[..., Sequence[torch.Tensor]], build(allocation))
    return Undoable(allocate, build(logging), writes, [log[buffer] for buffer in starts], symbols)
