"""Computes once whatever depends only on weights that never change: folded constants, casts and packed copies."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pycompile.inductor.fusion import live_steps
from pycompile.inductor.lazy import Program
from pycompile.inductor.loops import Buffer, Nest, Strided, extent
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


class Frozen:
    """Keeps what `setup` gives for each set of weights, since instances of a class share their code.

    A write that a version counter notices runs it again.
    """

    def __init__(self, setup: Callable[..., Any], run: Callable[..., Any], frozen: Sequence[int]) -> None:
        self.setup, self.run, self.weights_among = setup, run, operator.itemgetter(*frozen, frozen[0])
        self.prepared: dict[tuple[int, ...], tuple[list[int], Sequence[Any], list[Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": {}}

    def __call__(self, *inputs: Any) -> Any:
        weights = self.weights_among(inputs)
        key, versions, prepared = tuple(map(id, weights)), [weight._version for weight in weights], self.prepared
        entry = prepared.get(key)
        if entry is None or entry[0] != versions:
            watchers = [weakref.ref(weight, lambda _: prepared.pop(key, None)) for weight in weights]
            entry = prepared[key] = versions, self.setup(*inputs), watchers
        return self.run(*inputs, *entry[1])
