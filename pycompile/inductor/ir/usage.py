"""Use analysis of a graph of primitives, for the passes that decide what is stored."""

from __future__ import annotations

from pycompile.graph import Graph, Node, nodes_in
from pycompile.graph.operators import Kind
from pycompile.prims import ops


class Usage:
    """Who uses each node of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.outputs = set(nodes_in(graph.outputs))

    def ends_up_stored(self, node: Node) -> bool:
        """Whether the tensor, or a view of it, must be in memory: as an output, or for a call or a product."""
        return node in self.outputs or any(
            self.ends_up_stored(user) if user.kind is Kind.VIEW else user.kind in (Kind.LAYOUT, Kind.PRODUCT)
            for user in self.users[node]
            if user.target is not ops.expand
        )
