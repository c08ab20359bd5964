"""Computes once whatever depends only on weights that never change: folded constants, casts and packed copies."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Nest, Replica, Strided, extent
from pycompile.symbolic import expr


def _is_static(nest: Nest) -> bool:
    sizes = [*nest.addresses(), *map(extent, nest.loops)]
    return all(symbol in nest.loops for size in sizes for symbol in expr.symbols(size))


def split_off(program: Program, frozen: Sequence[int]) -> tuple[Program, Program]:
    """The steps that read only frozen inputs, and the others, which take what those compute as further inputs."""
    steps = program.steps
    known = {program.inputs[position] for position in frozen}
    last_writer = {buffer: step for step in steps for buffer in step.writes()}
    varying: set[Buffer] = set()
    for step in steps:
        if isinstance(step, Replica):  # whose kernel may read what it has itself written
            is_constant = step.is_setup and known.issuperset({*step.reads()} - {*step.writes()})
        else:
            is_constant = isinstance(step, Nest) and known.issuperset(step.reads()) and _is_static(step)
        for buffer in step.writes():
            if not is_constant or buffer.kind is not BufferKind.TEMPORARY:
                varying.add(buffer)
            elif last_writer[buffer] is step and buffer not in varying:
                known.add(buffer)
    setup = Program(program.inputs)
    rest = dataclasses.replace(program, steps=[])
    for step in steps:
        (setup if step.writes() and known.issuperset(step.writes()) else rest).steps.append(step)
    read = dict.fromkeys(buffer for step in rest.steps for buffer in step.reads())
    needed = [buffer for buffer in read if buffer in known and buffer.kind is BufferKind.TEMPORARY]
    for buffer in needed:
        buffer.kind = BufferKind.FRESH
    setup.outputs = [Strided(buffer, buffer.meta) for buffer in needed]
    rest.inputs = [*program.inputs, *needed]
    return setup, rest


def weights_read(setup: Program) -> list[int]:
    """The positions of the inputs that the setup reads. The others may change freely."""
    read = {buffer for step in setup.steps for buffer in step.reads()}
    return [position for position, value in enumerate(setup.inputs) if isinstance(value, Buffer) and value in read]
