"""A program inside another, which the plan runs any number of times."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call, Nest, Step, Strided
from pycompile.symbolic.expr import Size, Symbol


@dataclasses.dataclass(eq=False, repr=False)
class Repetition:
    """The function of a `Call` that stands for a loop or a branch. To the passes around it, it is one step."""

    program: Program
    borrowed: Mapping[Buffer, Strided]  # where its inputs and outputs lie. The offsets may depend on `trips`
    count: Size  # of trips, at most
    trips: Symbol  # how many are finished: inside, and also afterwards
    symbols: Mapping[Symbol, Size]  # the program's own, in terms of those around it
    again: Size = 1  # 0 after the last trip
    fused: Sequence[Step] = ()  # the program's steps, once fusion has run

    def __repr__(self) -> str:
        return f"repeat[{self.count}]"


def repetitions_in(steps: Iterable[Nest | Step]) -> list[Repetition]:
    return [step.function for step in steps if isinstance(step, Call) and isinstance(step.function, Repetition)]
