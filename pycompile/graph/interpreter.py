"""Runs a graph one node at a time, on real tensors or on stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pycompile.graph.ir import Graph, Node, map_leaves
from pycompile.graph.modes import Modes
from pycompile.symbolic.expr import Expr, Size, Symbol, as_atom, substitute
from pycompile.symbolic.node import from_torch, to_torch

Call = Callable[[Node, Sequence[Any], dict[str, Any]], Any]


def call_target(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return node.target(*args, **kwargs)


class Interpreter:
    def __init__(self, graph: Graph, call: Call = call_target) -> None:
        self.graph, self.call = graph, call
        last_user = {operand: node for node in graph.nodes for operand in (node, *node.operands)}
        self.freed_after: dict[Node, list[Node]] = {}
        outputs = {output for output in graph.outputs if isinstance(output, Node)}
        for operand, node in last_user.items():
            if operand not in outputs:
                self.freed_after.setdefault(node, []).append(operand)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        sizes: dict[Symbol, Size] = {}
        for node, value in values.items():
            if isinstance(node.meta, Expr) and isinstance(symbol := as_atom(node.meta), Symbol):
                sizes[symbol] = from_torch(value)

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return values[leaf]
            return to_torch(substitute(leaf, sizes)) if isinstance(leaf, Expr) else leaf

        with Modes.restored():
            modes = None
            for node in self.graph.nodes:
                if node.modes is not None and node.modes != modes:
                    modes = node.modes
                    modes.apply()
                values[node] = self.call(node, map_leaves(fetch, node.args), map_leaves(fetch, node.kwargs))
                for dead in self.freed_after.get(node, ()):
                    del values[dead]
        return [fetch(output) for output in self.graph.outputs]
