"""Use analysis of a graph of primitives, for the passes that decide what is stored."""

from __future__ import annotations

import functools

from pycompile.graph import Graph, Node, TensorMeta, nodes_in
from pycompile.graph.operators import Kind
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import hint

READ_FROM_MEMORY = (Kind.LAYOUT, Kind.PRODUCT, Kind.HIGHER_ORDER)


class Readers(NamedTuple):
    """Where the elements of a tensor are needed, if nothing between is stored that need not be."""

    shares: dict[Node, float]  # of the elements, for each reduction, call or output, or tensor with several readers
    needs_memory: bool  # whether one of them takes the whole tensor from memory


def is_widening(node: Node) -> bool:
    return node.target is ops.convert and node.tensor.dtype.itemsize > node.operand(0).tensor.dtype.itemsize


class Usage:
    """Who uses each node of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self.users = graph.users()
        self.outputs = set(nodes_in(graph.outputs))

    def ends_up_stored(self, node: Node) -> bool:
        """Whether the tensor, or a view of it, must be in memory: as an output, or for a call or a product."""
        return node in self.outputs or any(
            self.ends_up_stored(user) if user.kind is Kind.VIEW else user.kind in READ_FROM_MEMORY
            for user in self.users[node]
            if user.target is not ops.expand
        )

    @functools.cached_property
    def uses(self) -> dict[Node, int]:
        """How many consumers each node has, directly or through views."""
        uses: dict[Node, int] = {}
        for node in reversed(self._nodes):
            uses[node] = sum(uses[user] if user.kind is Kind.VIEW else 1 for user in self.users[node])
            if node in self.outputs:
                uses[node] += 1
        return uses

    @functools.cached_property
    def readers(self) -> dict[Node, Readers]:
        """Unlike `uses`, it counts the paths that meet again in one expression as one."""
        found: dict[Node, Readers] = {}
        for node in reversed(self._nodes):
            if not isinstance(node.meta, TensorMeta):
                continue
            needs_memory = node in self.outputs
            shares = {node: 1.0} if needs_memory else {}
            for user in self.users[node]:
                beyond = _readers_through(user, found)
                part = _share_shown(user) if user.kind is Kind.VIEW or user.target is ops.take else 1
                needs_memory |= beyond.needs_memory and part == 1 and user.target is not ops.expand
                for reader, share in beyond.shares.items():
                    shares[reader] = min(shares.get(reader, 0) + share * part, 1)
            found[node] = Readers(shares, needs_memory)
        return found


def _readers_through(user: Node, found: dict[Node, Readers]) -> Readers:
    if user.kind is Kind.VIEW:
        return found[user]
    if user.kind is not Kind.ELEMENTWISE and user.target not in (ops.pad, ops.take):
        return Readers({user: 1}, user.kind in READ_FROM_MEMORY)
    shares, needs_memory = found[user]
    is_inlined = len(shares) <= 1 or (is_widening(user) and not needs_memory)
    return Readers(shares if is_inlined else {user: 1}, False)


def _share_shown(view: Node) -> float:
    return min(hint(view.tensor.numel) / max(hint(view.operand(0).tensor.numel), 1), 1)
