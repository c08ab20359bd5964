"""What a valid graph is."""

from __future__ import annotations

from pycompile.graph.assumptions import symbols_in
from pycompile.graph.ir import Graph, Node, TensorMeta, leaves
from pycompile.symbolic.expr import Expr


class InvalidGraph(Exception):
    """A pass has made a graph that breaks the rules of `check_graph`."""


def check_graph(graph: Graph) -> Graph:
    """Every operand is defined before its use, and every size symbol by an input."""
    defined = set(graph.inputs)
    bound = {symbol for node in graph.inputs for symbol, _, _ in symbols_in(node.meta)}

    def check(value: object, where: str) -> None:
        for leaf in leaves(value):
            if isinstance(leaf, Node) and leaf not in defined:
                raise InvalidGraph(f"{where} uses a value that is not defined before it")
            if isinstance(leaf, Expr) and not leaf.symbols <= bound:
                raise InvalidGraph(f"{where} uses the size {leaf}, which no input binds")
            if isinstance(leaf, TensorMeta):
                if len(leaf.shape) != len(leaf.strides):
                    raise InvalidGraph(f"{where} has {len(leaf.shape)} sizes but {len(leaf.strides)} strides")
                check([size for size in leaf.shape if isinstance(size, Expr)], where)

    for node in graph.nodes:
        if node.has_effect:
            bound.update(symbol for symbol, _, _ in symbols_in(node.meta))
        check((node.args, node.kwargs, node.meta), repr(node.operator))
        defined.add(node)
    check(graph.outputs, "the result")
    return graph
