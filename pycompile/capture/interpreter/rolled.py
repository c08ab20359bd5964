"""What a trace knows of the loops that it rolls. Where one turns out not to repeat, tracing starts again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import NoReturn

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.interpreter.counted import MAX_PEELED, Indices
from pycompile.capture.interpreter.trip_floats import TripFloats
from pycompile.capture.interpreter.values import LazyValue
from pycompile.diagnostics import log
from pycompile.graph import Graph, Node, TensorMeta, nodes_in
from pycompile.graph.gradients import gradients
from pycompile.symbolic.expr import Size
from pycompile.symbolic.trips import TripSymbol
from pycompile.tracing.standin import Memory, StandIn


class Unrolled(BaseException):
    """The frame must be traced again, with more trips of a loop taken one by one."""


class Site:
    """A loop or a branch of the program, in one trace."""

    def __init__(self, dynamism: Dynamism, frame: Frame, step: int) -> None:
        self._peeled = dynamism.peeled
        self._last_peeled = dynamism.last_peeled
        self._dynamism = dynamism
        self._key = str(frame.origin), frame.index
        self.origin = frame.origin
        self.steps = range(step, step + 1)  # of the interpreter
        self.hidden: set[Node] = set()  # its body's nodes, which nothing outside it may use
        self.feeding: set[Node] = set()  # results that the last trip computes others from, as a hook on one would see
        self.frozen: dict[Memory, int] = {}  # what eager would share with a copy of ours, and its count of changes

    @property
    def peeled(self) -> int:
        """How many trips to trace one by one, before one that stands for all the others."""
        return self._peeled.get(self._key, 1)

    @property
    def peels_last(self) -> bool:
        return self._key in self._last_peeled

    @property
    def may_nest(self) -> bool:
        return self.peeled <= MAX_PEELED

    @property
    def is_guessed(self) -> bool:
        """Whether the branch is taken as for tensors that have elements, which the graph checks."""
        return self._dynamism.may_guess and self._key in self._dynamism.guessed

    def guess(self, cause: str) -> NoReturn:
        self._dynamism.guessed |= {self._key}
        self.unroll(cause)

    def give_up(self, cause: str) -> None:
        log.stage("capture", lambda: f"{self.origin}: this is not kept as one loop or branch, since {cause}")
        self._peeled[self._key] = MAX_PEELED + 1

    def unroll(self, cause: str) -> NoReturn:
        self.give_up(cause)
        raise Unrolled

    def peel(self, done: int, cause: str) -> NoReturn:
        """For a loop that may yet settle, after `done` trips."""
        if done >= MAX_PEELED:
            self.unroll(cause)
        self._peeled[self._key] = done + 1
        raise Unrolled

    def peel_last(self, cause: str) -> NoReturn:
        if self.peels_last:
            self.unroll(cause)
        self._last_peeled.add(self._key)
        raise Unrolled

    def freeze(self, memories: Iterable[Memory]) -> None:
        self.frozen |= {memory: memory.writes + memory.restrides for memory in memories}


@dataclasses.dataclass(eq=False, repr=False)
class Stacked:
    """Stands in a list for all the tensors that a loop has appended to it. The heap seals that list."""

    count: Size
    last: Callable[[], StandIn]
    # Once the loop has ended: all of them, and how eager lays out each.
    rows: StandIn | None = None
    like: TensorMeta | None = None


class Loops:
    def __init__(self, dynamism: Dynamism) -> None:
        self.dynamism = dynamism
        self.sites: list[Site] = []  # those that are in the graph
        self.floats: list[TripFloats] = []  # of the symbolic trips around the present call, the innermost last
        self.watched: dict[int, object] = {}  # by the id of an iterator: see `rolling.py`
        self._ranges: dict[int, tuple[LazyValue, Size, int, Size]] = {}

    @property
    def indices(self) -> list[TripSymbol]:
        return [floats.index for floats in self.floats]

    def note_range(self, value: LazyValue, start: Size, step: int, count: Size) -> None:
        self._ranges[id(value)] = value, start, step, count

    def indices_of(self, value: object, backwards: bool = False) -> Indices | None:
        """An iterator, if the value is a `range` with symbolic bounds."""
        if id(value) not in self._ranges:
            return None
        _, start, step, count = self._ranges[id(value)]
        return Indices(start + (count - 1) * step, -step, count) if backwards else Indices(start, step, count)

    def check(self, graph: Graph) -> None:
        """At the end of a trace, that what came after each loop could not tell that it was rolled."""
        if not self.sites:
            return
        used = {*nodes_in(graph.outputs), *[x for node in graph.nodes for x in node.operands]}
        exposed = {
            *nodes_in(graph.outputs),
            *[x for node in graph.nodes if node.target is gradients for x in nodes_in(node.args[2:])],
        }
        for site in self.sites:
            if not site.hidden.isdisjoint(used):
                site.unroll("a tensor of one of its trips outlives it")
            if not site.feeding.isdisjoint(exposed):
                site.peel_last("the gradient of one of its results may be looked at")
            if any(memory.writes + memory.restrides != count for memory, count in site.frozen.items()):
                site.unroll("a tensor that it has appended to a list is changed")

    def give_up_at(self, break_step: int, cause: str) -> bool:
        """Whether a later stage's refusal may be of a nested graph, which the next trace then does without."""
        blamed = [site for site in self.sites if not break_step or break_step in site.steps]
        for site in blamed:
            site.give_up(cause)
        return bool(blamed)
