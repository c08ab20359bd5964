"""A graph of cheap calls as a Python function, which takes a third of the time that interpreting it would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch._ops import OpOverload

from pycompile.graph.assumptions import read_symbol, symbols_in
from pycompile.graph.convention import GraphFunction
from pycompile.graph.ir import Argument, Graph, Node, is_sequence
from pycompile.recipes import storable
from pycompile.symbolic.expr import Apply, Atom, Expr, Symbol, render
from pycompile.symbolic.real import SymbolicFloat, from_bits

# The operators that are also methods with the same arguments, which torch parses in a third of the time.
METHODS = {"as_strided", "detach", "expand", "permute", "select", "squeeze", "t", "transpose", "unsqueeze", "view"}
SIZE_FUNCTIONS = {"floordiv": "(({}) // ({}))", "mod": "(({}) % ({}))", "min": "min({}, {})", "max": "max({}, {})"}


def as_function(graph: Graph) -> GraphFunction:
    """It ignores the modes of the graph's nodes, and keeps every value until it returns."""
    printer = _Printer(graph)
    for node in graph.nodes:
        printer.assign(node)
    result = printer.show(list(graph.outputs))
    source = "\n    ".join(["def graph(*inputs):", *printer.lines, f"return {result}"])
    return _defined(source, printer.constants)


@storable
def _defined(source: str, constants: Sequence[object]) -> GraphFunction:
    scope = {f"constant{position}": value for position, value in enumerate(constants)}
    exec(compile(source, "<pycompile graph>", "exec"), scope)
    return cast(GraphFunction, scope["graph"])


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self.names = {node: f"inputs[{position}]" for position, node in enumerate(graph.inputs)}
        self.constants: list[object] = []
        self.lines: list[str] = []
        self._sizes: dict[Symbol, str] = {}  # those that have been read so far
        self._places: dict[Symbol, str] = {}
        for node in graph.inputs:
            self._note_places(node)

    def _note_places(self, node: Node) -> None:
        for symbol, place, dim in symbols_in(node.meta):
            value = self.names[node] + "".join(f"[{position}]" for position in place)
            number = value if isinstance(node.meta, Expr) else f"{self._constant(read_symbol)}((), None, {value})"
            self._places.setdefault(symbol, number if dim is None else f"{value}.size({dim})")

    def assign(self, node: Node) -> None:
        target: object = node.target
        if isinstance(target, OpOverload) and target.namespace == "aten" and target.overloadpacket.__name__ in METHODS:
            target = getattr(torch._C.TensorBase, target.overloadpacket.__name__)
        arguments = [*map(self.show, node.args), *[f"{name}={self.show(x)}" for name, x in node.kwargs.items()]]
        self.names[node] = f"v{len(self.names)}"
        self.lines.append(f"{self.names[node]} = {self._constant(target)}({', '.join(arguments)})")
        self._note_places(node)

    def show(self, argument: Argument) -> str:
        if isinstance(argument, Node):
            return self.names[argument]
        if isinstance(argument, Expr) or type(argument) is int:
            return render(argument, self._atom)
        if isinstance(argument, SymbolicFloat):
            return f"{self._constant(from_bits)}({self.show(argument.bits)})"
        if isinstance(argument, slice):
            return f"slice({self.show(argument.start)}, {self.show(argument.stop)}, {self.show(argument.step)})"
        if not is_sequence(argument):
            return self._constant(argument)
        items = "".join(f"{self.show(item)}, " for item in argument)
        return f"[{items}]" if isinstance(argument, list) else f"({items})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Apply):
            return SIZE_FUNCTIONS[atom.function].format(self.show(atom.left), self.show(atom.right))
        assert isinstance(atom, Symbol)
        if atom not in self._sizes:
            self._sizes[atom] = f"size{len(self._sizes)}"
            self.lines.append(f"{self._sizes[atom]} = {self._places[atom]}")
        return self._sizes[atom]

    def _constant(self, value: object) -> str:
        self.constants.append(value)
        return f"constant{len(self.constants) - 1}"
