"""Replaces nodes of a graph of primitives. The rules are in `inductor/rewrites.py`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable

from pycompile.graph import Graph, Node, map_nodes
from pycompile.graph.checker import check_graph
from pycompile.inductor.ir.usage import Usage
from pycompile.prims.core import Value, building


class Rewriter:
    """What a rule sees: the uses in the old graph, and the counterpart of each earlier node in the new one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.changed: dict[Node, Node] = {}  # the two graphs share all other nodes
        self.made: dict[Hashable, Value] = {}  # what a rule has made for one node, and may use for another

    @functools.cached_property
    def usage(self) -> Usage:
        return Usage(self._graph)

    def counterpart(self, node: Node) -> Node:
        return self.changed.get(node, node)

    def value(self, node: Node) -> Value:
        """A tensor of the old graph, as an operand for new primitives."""
        return Value(self.counterpart(node))


def replace_nodes(graph: Graph, rule: Callable[[Rewriter, Node], Value | None]) -> Graph:
    """The graph with each node's replacement, where `rule` gives one. What a rule makes is not offered to it again."""
    rewriter = Rewriter(graph)
    result = copy.copy(graph)
    result.nodes = []
    with building(result):
        for node in graph.nodes:
            result.provenance = node.provenance
            if (replacement := rule(rewriter, node)) is not None:
                old = node.tensor
                assert (replacement.shape, replacement.dtype) == (old.shape, old.dtype), "a rewrite changed a type"
                rewriter.changed[node] = replacement.node
            elif rewriter.changed and any(operand in rewriter.changed for operand in node.operands):
                rewriter.changed[node] = result.add_like(node, rewriter.counterpart)
            else:
                result.nodes.append(node)
    if not rewriter.changed:
        return graph
    result.outputs = map_nodes(rewriter.counterpart, graph.outputs)
    return check_graph(result.remove_dead_nodes())
