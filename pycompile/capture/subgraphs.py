"""Traces a part of the program into a graph of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from pycompile.errors import Unsupported
from pycompile.graph import Modes, Node

if TYPE_CHECKING:
    from pycompile.capture.trace import Trace


def side_effects(t: Trace) -> Callable[[], bool]:
    """Gives a test of whether, since now, an external object or a tensor that already exists has been written to."""
    start, effects, writes = len(t.recorder.graph.nodes), len(t.heap.effects), dict(t.recorder.writes)

    def happened() -> bool:
        made = set(t.recorder.graph.nodes[start:])
        written = (memory for memory, count in t.recorder.writes.items() if writes.get(memory) != count)
        return len(t.heap.effects) != effects or any(memory.base._node not in made for memory in written)

    return happened


@contextlib.contextmanager
def region(t: Trace, what: str) -> Iterator[list[Node]]:
    """Takes the nodes out of the main graph. The code must have no side effects."""
    nodes: list[Node] = []
    start, had_effects = len(t.recorder.graph.nodes), side_effects(t)
    with Modes.restored():
        yield nodes
    if had_effects():
        raise Unsupported(f"{what} has side effects")
    nodes += t.recorder.graph.nodes[start:]
    del t.recorder.graph.nodes[start:]


def free_nodes(nodes: Sequence[Node], outputs: Sequence[Node | None]) -> list[Node]:
    """Those that are used, and come from outside."""
    used = dict.fromkeys([*[operand for node in nodes for operand in node.operands], *filter(None, outputs)])
    inside = set(nodes)
    return [node for node in used if node not in inside]


def size_inputs(t: Trace) -> list[Node]:
    return [Node(None, (), {}, symbol.expr) for symbol in t.inputs.symbols]
