"""Computes once whatever depends only on weights that never change: folded constants, casts and packed copies."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Buffer, Nest, Strided, extent
from pycompile.inductor.passes.fusion import live_steps
from pycompile.symbolic import expr


def _is_static(nest: Nest) -> bool:
    sizes = [*nest.addresses(), *map(extent, nest.loops)]
    return all(symbol in nest.loops for size in sizes for symbol in expr.symbols(size))


def split_off(program: Program, frozen: Sequence[int]) -> Program:
    """Gives the steps that read only frozen inputs. What they compute becomes further inputs of `program`."""
    steps, known = live_steps(program), {program.inputs[position] for position in frozen}
    last_writer = {buffer: step for step in steps for buffer in step.writes()}
    varying: set[Buffer] = set()
    for step in steps:
        is_constant = isinstance(step, Nest) and known.issuperset(step.reads()) and _is_static(step)
        for buffer in step.writes():
            if not is_constant or buffer.kind != "temporary":
                varying.add(buffer)
            elif last_writer[buffer] is step and buffer not in varying:
                known.add(buffer)
    setup = Program()
    setup.inputs, program.steps = list(program.inputs), []
    for step in steps:
        (setup if step.writes() and known.issuperset(step.writes()) else program).steps.append(step)
    needed = dict.fromkeys(b for step in program.steps for b in step.reads() if b in known and b.kind == "temporary")
    for buffer in needed:
        buffer.kind = "fresh"
    setup.outputs = [Strided(buffer, buffer.meta) for buffer in needed]
    program.inputs += needed
    return setup


def weights_read(setup: Program) -> list[int]:
    """The positions of the inputs that the setup reads. The others may change freely."""
    read = {buffer for step in setup.steps for buffer in step.reads()}
    return [position for position, value in enumerate(setup.inputs) if isinstance(value, Buffer) and value in read]
