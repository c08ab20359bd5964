"""Removes the steps whose results nothing needs."""

from __future__ import annotations

import dataclasses

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call


def eliminate_dead_steps(program: Program) -> Program:
    live: set[Buffer] = set()
    kept = []
    for step in reversed(program.steps):
        if isinstance(step, Call) or any(
            buffer in live or buffer.kind is not BufferKind.TEMPORARY for buffer in step.writes()
        ):
            live.update(step.reads())
            kept.append(step)
    return dataclasses.replace(program, steps=kept[::-1])
