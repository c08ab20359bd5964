"""Runs a graph one node at a time, on real tensors or on stand-ins."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from pycompile.graph.assumptions import read_symbol, symbols_in
from pycompile.graph.ir import Graph, Node, Origin, map_leaves
from pycompile.graph.modes import Modes
from pycompile.symbolic.expr import Expr, Size, Symbol, substitute
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.real import Real, from_bits

Call = Callable[[Node, Sequence[Any], dict[str, Any]], Any]


def call_target(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return node.target(*args, **kwargs)


_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=1024)
def _located(file: str, line: int, name: str) -> types.CodeType:
    return _CALL.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)


def call_from(origin: Origin, scope: dict[str, Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Calls from the user's own line, as tracebacks, warnings and logging expect."""
    return types.FunctionType(_located(*origin[:3]), scope)(function, args, kwargs)


def call_from_origin(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return (
        call_from(node.origin, globals(), node.target, args, kwargs) if node.origin else call_target(node, args, kwargs)
    )


class Interpreter:
    def __init__(self, graph: Graph, call: Call = call_target) -> None:
        self.graph, self.call = graph, call
        last_user = {operand: node for node in graph.nodes for operand in (node, *node.operands)}
        firsts = {
            entry[0]: (node, entry)
            for node in reversed((*graph.inputs, *graph.nodes))
            for entry in symbols_in(node.meta)
        }
        self.binds: dict[Node, list[Any]] = {}
        for node, entry in firsts.values():
            self.binds.setdefault(node, []).append(entry)
        self.freed_after: dict[Node, list[Node]] = {}
        outputs = {output for output in graph.outputs if isinstance(output, Node)}
        for operand, node in last_user.items():
            if operand not in outputs:
                self.freed_after.setdefault(node, []).append(operand)

    def __reduce__(self) -> tuple[Any, ...]:
        return Interpreter, (self.graph, self.call)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        sizes: dict[Symbol, Size] = {}

        def bind(node: Node) -> None:
            for symbol, place, dim in self.binds.get(node, ()):
                sizes[symbol] = read_symbol(place, dim, values[node])

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return values[leaf]
            if isinstance(leaf, Real):
                return to_torch(from_bits(substitute(leaf.bits, sizes)))
            return to_torch(substitute(leaf, sizes)) if isinstance(leaf, Expr) else leaf

        for node in self.graph.inputs:
            bind(node)
        with Modes.restored():
            modes = None
            for node in self.graph.nodes:
                if node.modes is not None and node.modes != modes:
                    modes = node.modes
                    modes.apply()
                values[node] = self.call(node, map_leaves(fetch, node.args), map_leaves(fetch, node.kwargs))
                bind(node)
                for dead in self.freed_after.get(node, ()):
                    del values[dead]
        return [fetch(output) for output in self.graph.outputs]
