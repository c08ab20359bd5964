"""Removes the steps whose results nothing needs."""

from __future__ import annotations

import dataclasses

import torch

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call, Replica, Strided
from pycompile.inductor.passes.failures import may_fail

# Calls that can go. A kernel of attention computes its products itself, and leaves the library's unread.
PRODUCTS = (torch.mm, torch.bmm)


def eliminate_dead_steps(program: Program) -> Program:
    live: set[Buffer] = {x.buffer for x in program.outputs if isinstance(x, Strided)}
    kept = []
    for step in reversed(program.steps):
        if isinstance(step, Call) and step.function in PRODUCTS and live.isdisjoint(step.writes()):
            continue
        is_read = any(buffer in live or buffer.kind is not BufferKind.TEMPORARY for buffer in step.writes())
        # A region's body counts on all of its results being computed, for its checks to be made.
        if is_read or isinstance(step, Call) or (isinstance(step, Replica) and may_fail(step)):
            live.update(step.reads())
            kept.append(step)
    return dataclasses.replace(program, steps=kept[::-1])
