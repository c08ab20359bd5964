"""A graph of views as a Python function, which takes a third of the time that interpreting it would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch._ops import OpOverload

from pycompile.graph.assumptions import symbols_in
from pycompile.graph.convention import GraphFunction
from pycompile.graph.ir import Argument, Graph, Node, is_sequence
from pycompile.recipes import storable
from pycompile.symbolic.expr import Apply, Atom, Expr, Symbol, render

# The operators that are also methods with the same arguments, which torch parses in a third of the time.
METHODS = {"as_strided", "detach", "expand", "permute", "select", "squeeze", "t", "transpose", "unsqueeze", "view"}
SIZE_FUNCTIONS = {"floordiv": "(({}) // ({}))", "mod": "(({}) % ({}))", "min": "min({}, {})", "max": "max({}, {})"}


def as_function(graph: Graph) -> GraphFunction:
    """The graph's nodes must not set modes, and its inputs must reveal all its symbols."""
    printer = _Printer(graph)
    lines = [printer.assignment(node) for node in graph.nodes] + [f"return {printer.show(list(graph.outputs))}"]
    source = "\n    ".join(["def views(*inputs):", *printer.bindings.values(), *lines])
    return _defined(source, printer.constants)


@storable
def _defined(source: str, constants: Sequence[object]) -> GraphFunction:
    scope = {f"constant{position}": value for position, value in enumerate(constants)}
    exec(compile(source, "<pycompile views>", "exec"), scope)
    return cast(GraphFunction, scope["views"])


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self.names = {node: f"inputs[{position}]" for position, node in enumerate(graph.inputs)}
        self.constants: list[object] = []
        self.bindings: dict[Symbol, str] = {}
        self._places = {
            symbol: self.names[node] + ("" if dim is None else f".size({dim})")
            for node in reversed(graph.inputs)
            for symbol, _, dim in symbols_in(node.meta)
        }

    def assignment(self, node: Node) -> str:
        target: object = node.target
        if isinstance(target, OpOverload) and target.namespace == "aten" and target.overloadpacket.__name__ in METHODS:
            target = getattr(torch._C.TensorBase, target.overloadpacket.__name__)
        arguments = [*map(self.show, node.args), *[f"{name}={self.show(x)}" for name, x in node.kwargs.items()]]
        self.names[node] = f"v{len(self.names)}"
        return f"{self.names[node]} = {self._constant(target)}({', '.join(arguments)})"

    def show(self, argument: Argument) -> str:
        if isinstance(argument, Node):
            return self.names[argument]
        if isinstance(argument, Expr) or type(argument) is int:
            return render(argument, self._atom)
        return f"[{', '.join(map(self.show, argument))}]" if is_sequence(argument) else self._constant(argument)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Apply):
            return SIZE_FUNCTIONS[atom.function].format(self.show(atom.left), self.show(atom.right))
        assert isinstance(atom, Symbol)
        self.bindings.setdefault(atom, f"size{len(self.bindings)} = {self._places[atom]}")
        return f"size{list(self.bindings).index(atom)}"

    def _constant(self, value: object) -> str:
        self.constants.append(value)
        return f"constant{len(self.constants) - 1}"
