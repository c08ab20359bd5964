"""Makes a program's undo log an input, so that it outlives a call that fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import torch

from pycompile.graph.convention import GraphFunction
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Strided
from pycompile.runtime.undo import LoggedWrite, Undoable
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Symbol


def with_rollback(program: Program, build: Callable[[Program], GraphFunction]) -> GraphFunction:
    """The program, built so that a failure undoes the writes that it has made in place."""
    records = program.undo_log.records
    if not records:
        return build(program)
    starts = list(program.undo_log.starts.values())
    log = {buffer: position for position, buffer in enumerate([*starts, *[record.old_values for record in records]])}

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
