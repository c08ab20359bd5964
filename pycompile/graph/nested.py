"""Loops and branches as operators, whose bodies are graphs of the same level as the graph around them.

A call's last two arguments are tensors and sizes. Each body takes the tensors, and then the sizes, which bind its
symbols. No result shares memory with an operand or with another result. A body may write only to what it carries.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, Self, cast

import torch

from pycompile.graph.interpreter import Call, Interpreter, call_target
from pycompile.graph.ir import Graph, HigherOrderOperator, Node
from pycompile.symbolic.real import to_bits

Tensors = Sequence[torch.Tensor]
Sizes = Sequence[int | torch.SymInt]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Nested(HigherOrderOperator):
    """An operator that becomes a nested plan. Calling it runs its bodies one node at a time."""

    roles: ClassVar[tuple[str, ...]] = ("body",)
    bodies: Sequence[Graph]
    orders: Sequence[Sequence[int]]  # of the dimensions in memory, for each result that is not stacked
    carried: int = 0  # how many of the first tensors a trip replaces by its first outputs
    scanned: int = 0  # how many of the next ones a trip gets one row of
    reverse: bool = False  # whether the last row comes first
    numbers: Sequence[Sequence[float]] = ()  # tables of floats, by a trip's index
    draws: bool = False
    is_needed: bool = True  # whether a body may fail or draw
    call: Call = call_target  # which runs a node of a body

    @property
    def has_effect(self) -> bool:
        return self.is_needed

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return dict(zip(self.roles, self.bodies, strict=True))

    @functools.cached_property
    def _functions(self) -> list[Callable[..., Tensors]]:
        return [cast("Callable[..., Tensors]", Interpreter(body, self.call)) for body in self.bodies]

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        return dataclasses.replace(self, bodies=[change(body) for body in self.bodies])

    def _laid_out(self, tensors: Tensors) -> list[torch.Tensor]:
        """Dense copies of the first tensors, in the promised orders."""
        return [copy_in_order(tensor, order) for tensor, order in zip(tensors, self.orders, strict=False)]


def as_boolean(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(()).bool().clone()


def copy_in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    dense = tensor.permute(list(order)).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(tensor.ndim)])


class Scan(Nested):
    """Runs its body `count` times, at least once. Its last sizes are the bits of the trip's `numbers`, and its index.

    The index of the first row is `first`. The outputs that are not carried are stacked into contiguous results.
    """

    name = "scan"

    def __call__(self, first: int, count: int, tensors: Tensors, sizes: Sizes) -> Tensors:
        [body] = self._functions
        state = self._laid_out(tensors)
        rows = [x.unbind() for x in tensors[self.carried : self.carried + self.scanned]]
        fixed = tensors[self.carried + self.scanned :]
        order = slice(None, None, -1 if self.reverse else 1)
        trips = []
        for row in range(count)[order]:
            numbers = [to_bits(table[first + row]) for table in self.numbers]
            outputs = body(*state, *[x[row] for x in rows], *fixed, *sizes, *numbers, first + row)
            state = self._laid_out(outputs)
            trips.append(outputs[self.carried :])
        return (*state, *[torch.stack(column).contiguous() for column in zip(*trips[order], strict=True)])


class While(Nested):
    """Runs its body as long as a Boolean holds. It is given for the first trip, and is then the body's last output."""

    name = "while"

    def __call__(self, goes_on: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        [body] = self._functions
        state = self._laid_out(tensors)
        while goes_on:
            *outputs, goes_on = body(*state, *tensors[self.carried :], *sizes)
            state = self._laid_out(outputs)
        return tuple(state)


class Branch(Nested):
    """Runs the body that a Boolean picks."""

    name = "branch"
    roles = ("if_true", "if_false")

    def __call__(self, predicate: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        return tuple(self._laid_out(self._functions[not predicate](*tensors, *sizes)))


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, and those of the loops and branches in it."""
    for node in graph.nodes:
        yield node
        for body in node.target.bodies if isinstance(node.target, Nested) else ():
            yield from all_nodes(body)


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with each body of its own loops and branches changed."""
    if not any(isinstance(node.target, Nested) for node in graph.nodes):
        return graph
    graph = Graph.of(graph.inputs, graph.nodes, graph.outputs)
    for node in graph.nodes:
        if isinstance(node.target, Nested):
            node.target = node.target.with_bodies(change)
    return graph
