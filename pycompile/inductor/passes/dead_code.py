"""Removes the steps whose results nothing needs."""

from __future__ import annotations

import dataclasses

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call, Replica
from pycompile.inductor.passes.failures import may_fail


def eliminate_dead_steps(program: Program) -> Program:
    live: set[Buffer] = set()
    kept = []
    for step in reversed(program.steps):
        is_read = any(buffer in live or buffer.kind is not BufferKind.TEMPORARY for buffer in step.writes())
        # A region's body counts on all of its results being computed, for its checks to be made.
        if is_read or isinstance(step, Call) or (isinstance(step, Replica) and may_fail(step)):
            live.update(step.reads())
            kept.append(step)
    return dataclasses.replace(program, steps=kept[::-1])
