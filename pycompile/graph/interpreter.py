"""Runs a graph one node at a time, on real tensors or on stand-ins."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from pycompile.graph.assumptions import Revealed, read_symbol, symbols_in
from pycompile.graph.ir import Argument, Graph, Node, Origin, is_sequence
from pycompile.graph.modes import Modes
from pycompile.graph.operators import Target
from pycompile.graph.switches import under_switches
from pycompile.symbolic.expr import Expr, Size, Symbol, substitute
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.real import SymbolicFloat, from_bits

Call = Callable[[Node, Sequence[object], dict[str, object]], object]
Sizes = dict[Symbol, Size]
T = TypeVar("T")
Reader = Callable[[dict[Node, object], Sizes], T]  # from the values of nodes and of symbols


def call_target(node: Node, args: Sequence[object], kwargs: dict[str, object]) -> object:
    assert node.target is not None, "an input calls nothing"
    return node.target(*args, **kwargs)


_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=1024)
def _located(file: str, line: int, name: str) -> types.CodeType:
    return _CALL.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)


def call_from(
    origin: Origin, scope: dict[str, object], function: Target, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Calls from the user's own line, as tracebacks, warnings and logging expect."""
    return types.FunctionType(_located(origin.file, origin.line, origin.function), scope)(function, args, kwargs)


def call_from_origin(node: Node, args: Sequence[object], kwargs: dict[str, object]) -> object:
    if node.origin is None or node.target is None:
        return call_target(node, args, kwargs)
    return call_from(node.origin, globals(), node.target, args, kwargs)


def _size_of(sizes: Sizes, size: Expr | SymbolicFloat) -> object:
    return to_torch(
        from_bits(substitute(size.bits, sizes)) if isinstance(size, SymbolicFloat) else substitute(size, sizes)
    )


def _reader(argument: Argument) -> Reader[object]:
    """A function that gives the value of an argument. It is built once, as a graph may run at every step."""
    if isinstance(argument, Node):
        return lambda values, sizes: values[argument]
    if isinstance(argument, (Expr, SymbolicFloat)):
        return lambda values, sizes: _size_of(sizes, argument)
    if isinstance(argument, slice):
        bounds = _sequence_reader((argument.start, argument.stop, argument.step), tuple)
        return lambda values, sizes: slice(*bounds(values, sizes))
    if is_sequence(argument):
        return _sequence_reader(argument, list if isinstance(argument, list) else tuple)
    return lambda values, sizes: argument


def _sequence_reader(arguments: Sequence[Argument], kind: Callable[[list[object]], T]) -> Reader[T]:
    items = [_reader(item) for item in arguments]
    return lambda values, sizes: kind([read(values, sizes) for read in items])


def _keywords_reader(arguments: dict[str, Argument]) -> Reader[dict[str, object]]:
    named = [(name, _reader(item)) for name, item in arguments.items()]
    return lambda values, sizes: {name: read(values, sizes) for name, read in named}


class Interpreter:
    """A graph as a callable. `call` runs each node on the values of its arguments."""

    def __init__(self, graph: Graph, call: Call = call_target) -> None:
        self.graph = graph
        self.call = call
        firsts = {
            entry.symbol: (node, entry)
            for node in reversed((*graph.inputs, *graph.nodes))
            for entry in symbols_in(node.meta)
        }
        binds: dict[Node, list[Revealed]] = defaultdict(list)
        for node, entry in firsts.values():
            binds[node].append(entry)
        last_user = {operand: node for node in graph.nodes for operand in (node, *node.operands)}
        outputs = {output for output in graph.outputs if isinstance(output, Node)}
        freed_after: dict[Node, list[Node]] = defaultdict(list)
        for operand, node in last_user.items():
            if operand not in outputs:
                freed_after[node].append(operand)
        self._input_sizes = [(node, entry) for node in graph.inputs for entry in binds[node]]
        self._steps = [
            (x, _sequence_reader(x.args, tuple), _keywords_reader(x.kwargs), binds[x], freed_after[x])
            for x in graph.nodes
        ]
        self._read_outputs = _sequence_reader(graph.outputs, list)
        self._sets_modes = any(node.modes is not None for node in graph.nodes)

    def __reduce__(self) -> tuple[object, ...]:
        return Interpreter, (self.graph, self.call)

    def __call__(self, *inputs: object) -> list[object]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        sizes: Sizes = {symbol: read_symbol(place, dim, values[x]) for x, (symbol, place, dim) in self._input_sizes}
        with Modes.restored() if self._sets_modes else contextlib.nullcontext():
            modes = None
            for node, read_args, read_kwargs, binds, freed in self._steps:
                if node.modes is not None and node.modes != modes:
                    modes = node.modes
                    modes.apply()
                call = under_switches(self.call, node.modes.switched) if node.modes else self.call
                values[node] = call(node, read_args(values, sizes), read_kwargs(values, sizes))
                for symbol, place, dim in binds:
                    sizes[symbol] = read_symbol(place, dim, values[node])
                for dead in freed:
                    del values[dead]
        return self._read_outputs(values, sizes)
