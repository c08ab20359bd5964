"""The `.grad` of tensors as the traced code sees it. Only the values that are left at the end become outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from pycompile.capture.guards.sources import SourceKind
from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS, Heap
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.leafness import is_leaf
from pycompile.options import Drop
from pycompile.tracing.standin import StandIn


class Grads:
    """An overlay on the `.grad` of the graph's inputs, and all there is of it for other tensors."""

    def __init__(self, heap: Heap, graph: Graph) -> None:
        self.heap = heap
        self.graph = graph
        self.written: dict[int, tuple[StandIn, StandIn | None]] = {}  # by the id of the first
        self.dropped_first: list[StandIn] = []  # inputs whose old gradients can be freed before the graph runs
        self._dropped_later: dict[int, list[StandIn]] = {}  # or while it runs, after the calls of each break step
        self.backward_sites: dict[object, int] = {}  # the break step at which each first ran a backward
        self._read: set[int] = set()
        self._depends_on_identity = False

    def is_retained(self, tensor: StandIn) -> bool:
        return any(call is torch.Tensor.retain_grad and args[0] is tensor for call, args in self.heap.effects)

    def read(self, tensor: StandIn) -> object:
        if id(tensor) in self.written:
            return self.written[id(tensor)][1]
        if self.heap.inputs.source_of(tensor):
            self._read.add(id(tensor))
            return self.heap.fetch(SourceKind.ATTRIBUTE, tensor, operand="grad")
        if tensor._wrapper is not None:
            raise Unsupported("`.grad` is read inside a torch.func transform")
        if not (is_leaf(tensor) or self.is_retained(tensor)):  # eager gives a warning
            raise Unsupported("`.grad` is read of a tensor that is no leaf", "Call retain_grad() on it first.")
        return None

    def write(self, tensor: StandIn, gradient: StandIn | None) -> None:
        # Should the graph fail, eager runs the frame again, and gets as far as this without a look at the old value.
        is_unseen = id(tensor) not in self._read and id(tensor) not in self.written
        if gradient is None and is_unseen and self.heap.inputs.source_of(tensor):
            if self.graph.nodes:
                self._dropped_later.setdefault(self.graph.nodes[-1].provenance.break_step, []).append(tensor)
            else:
                self.dropped_first.append(tensor)
        self.written[id(tensor)] = tensor, gradient
        self.note_change()

    def drops(self) -> tuple[Drop, ...]:
        """Where the finished graph may free old gradients."""
        positions: dict[Node | None, int] = {node: at for at, node in enumerate(self.graph.inputs)}
        return tuple(
            Drop(break_step, tuple(positions[x._node] for x in tensors if x._node in positions))
            for break_step, tensors in self._dropped_later.items()
        )

    def note_change(self) -> None:
        """Notes a step that goes by which tensor object it is given, and that only the outermost graph may hold."""
        self._depends_on_identity = True
        self.heap.effects.append(NOT_IN_SUBGRAPHS)

    def lasting(self, is_visible: Callable[[StandIn], bool]) -> Iterator[tuple[StandIn, StandIn | None]]:
        """The writes that outlast the graph. Replaying one makes its gradient visible, which may have one itself."""
        dropped = set(map(id, self.dropped_first))
        pending = {key: pair for key, pair in self.written.items() if pair[1] is not None or key not in dropped}
        while visible := [key for key, (tensor, _) in pending.items() if is_visible(tensor)]:
            yield from map(pending.pop, visible)

    def guard_identities(self) -> None:
        if self._depends_on_identity:
            for tensor in self.heap.inputs.tensors():
                self.heap.compare_identity(tensor)
