"""Regions: parts of a graph that occur several times, as the layers of a model do, and are compiled once."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeVar, cast

from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import Graph, HigherOrderOperator, Node, TensorMeta, map_leaves, map_nodes
from pycompile.graph.operators import Kind
from pycompile.symbolic.expr import Expr, Size, Symbol, as_atom, substitute, symbols
from pycompile.symbolic.real import SymbolicFloat, from_bits
from pycompile.symbolic.scope import Condition, current_scope, decide

MIN_CALLS = 8  # of torch's, in a layer that is worth a region. Nothing fuses across its edges.

T = TypeVar("T")
Renaming = Mapping[Symbol, Size]


@dataclasses.dataclass(eq=False, repr=False)
class Region(HigherOrderOperator):
    """A graph that several nodes call. It takes a size for each of its symbols, and then tensors, and gives tensors."""

    name = "region"
    kind = Kind.REGION

    body: Graph
    draws: bool = False  # whether it draws random numbers
    checks: bool = False  # whether it checks values, for which eager raises even if nothing uses the results

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return {"body": self.body}

    @functools.cached_property
    def has_effect(self) -> bool:
        return self.checks or any(node.has_effect or node.may_fail for node in self.body.nodes)

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        return [cast(Symbol, as_atom(node.meta)) for node in self.body.inputs if isinstance(node.meta, Expr)]

    def renaming(self, arguments: Sequence[object]) -> Renaming:
        """The sizes that a call gives to the symbols, where they are other than the symbols themselves."""
        pairs = zip(self.symbols, cast(Sequence[Size], arguments), strict=False)
        return {symbol: size for symbol, size in pairs if size != symbol.expr}

    def __call__(self, *inputs: object) -> tuple[object, ...]:
        return tuple(Interpreter(self.body)(*inputs))


def region_of(node: Node) -> Region:
    """The target of a node that is known to call a region."""
    assert isinstance(node.target, Region), f"expected a region, not {node.target}"
    return node.target


def renamed(value: T, renaming: Renaming) -> T:
    """Arguments or metadata, with other sizes for some of their symbols."""

    def rename(leaf: object) -> object:
        if isinstance(leaf, TensorMeta):
            shape, dtype, device, strides, offset = leaf
            if Expr not in map(type, (*shape, *strides, offset)):
                return leaf
            shape, strides = (tuple([substitute(n, renaming) for n in part]) for part in (shape, strides))
            return TensorMeta(shape, dtype, device, strides, substitute(offset, renaming))
        if isinstance(leaf, SymbolicFloat):
            return from_bits(substitute(leaf.bits, renaming))
        return substitute(leaf, renaming) if isinstance(leaf, Expr) else leaf

    return cast(T, map_leaves(rename, value)) if renaming else value


def guard_alike(renaming: Renaming) -> None:
    """Guards of a call's sizes all that is guarded of the body's symbols, whose example values they have."""
    guarded = current_scope().conditions if renaming else {}
    replaced = frozenset(renaming)
    for size, relation in [x for x in guarded if not replaced.isdisjoint(symbols(x.size))]:
        condition = Condition(substitute(size, renaming), relation)
        holds = condition in guarded or decide(condition)
        assert holds, f"{condition} does not hold for the example"


def inline_regions(
    graph: Graph, calls: Container[Node] | None = None, result: Callable[[Node, Node], Node] = lambda _, value: value
) -> Graph:
    """The graph with their bodies in place of these calls of regions, or of all.

    `result` takes the node that picks a result and that result's value, and gives what its users get.
    """
    flat = Graph()
    new = {node: flat.add_input(node.meta) for node in graph.inputs}
    results: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.target, Region) and (calls is None or node in calls):
            body = node.target.body
            renaming = node.target.renaming(node.args)
            tensors = body.inputs[len(node.target.symbols) :]
            inner = {x: new[operand] for x, operand in zip(tensors, node.operands, strict=True)}
            for member in body.nodes:
                inner[member] = copy = flat.add_like(member, inner.__getitem__)
                copy.args, copy.kwargs, copy.meta = renamed((copy.args, copy.kwargs, copy.meta), renaming)
            results[node] = [inner[output] for output in body.output_nodes]
        elif node.target is operator.getitem and node.operand(0) in results:
            new[node] = result(node, results[node.operand(0)][cast(int, node.args[1])])
        else:
            new[node] = flat.add_like(node, new.__getitem__)
    flat.outputs = map_nodes(new.__getitem__, graph.outputs)
    return flat
