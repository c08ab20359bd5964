"""Replaces each `from_host` by a symbol, which reaches kernels as an argument like any size or changing float.

The scalars are computed and read ahead of their uses, as many at once as can be. Those that are the same arithmetic on
different tensors, such as an optimizer's bias corrections, are computed as one vector. So an optimizer's step has one
loop and one read on the host, however many parameters it updates.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_nodes, nodes_in
from pycompile.graph.checker import check_graph
from pycompile.graph.host_numbers import read_numbers
from pycompile.graph.ir import Meta, hashable
from pycompile.graph.operators import Kind
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.prims.core import Value, building
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import DataSymbol, Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import depends_on_data

MAX_DEPTH = 64  # of the arithmetic that moves with a scalar. Anything before that is computed in its place.


class Formula(NamedTuple):
    """A tensor as views of others, its leaves, and as arithmetic on scalars."""

    pattern: int  # equal for formulas that differ only in their leaves and views
    depth: int  # 0 for a leaf
    ready: int  # how many of the graph's nodes must have run for the leaves to be known


def _may_move(node: Node) -> bool:
    """Whether the node is cheap, and can be computed at any time after its operands."""
    if any(depends_on_data(getattr(leaf, "bits", leaf)) for leaf in leaves(node.args)):
        return False
    if node.kind is Kind.ELEMENTWISE:
        return node.tensor.ndim == 0 and not prim_of(node).may_fail(node.tensor.dtype)
    return node.kind is Kind.VIEW or node.target is ops.full


def _formulas(graph: Graph) -> dict[Node, Formula]:
    """Of all the tensors on the CPU."""
    formulas: dict[Node, Formula] = {}
    patterns: dict[Hashable, int] = {}
    for count, node in enumerate((*graph.inputs, *graph.nodes), 1 - len(graph.inputs)):
        if not isinstance(node.meta, TensorMeta) or node.meta.device.type != "cpu":
            continue
        key: Hashable = node.meta.dtype
        depth, ready = 0, max(count, 0)
        if _may_move(node) and all(formulas[x].depth < MAX_DEPTH for x in node.operands):
            depth = 1 + max((formulas[x].depth for x in node.operands), default=0)
            ready = max((formulas[x].ready for x in node.operands), default=0)
            if node.kind is not Kind.VIEW:
                key = node.target, hashable(map_nodes(lambda x: formulas[x].pattern, node.args))
        formulas[node] = Formula(patterns.setdefault(key, len(patterns)), depth, ready)
    return formulas


def _reads(graph: Graph, formulas: Mapping[Node, Formula]) -> dict[int, list[Node]]:
    """The scalars to read before the node at each position. A read takes all that are ready when one is needed."""
    uses = [(at, node.operand(0)) for at, node in enumerate(graph.nodes) if node.target is ops.from_host]
    waiting = sorted(dict.fromkeys(scalar for _, scalar in uses), key=lambda scalar: -formulas[scalar].ready)
    reads = {}
    last = -1
    for position, scalar in uses:
        if formulas[scalar].ready > last:
            batch = []
            while waiting and formulas[waiting[-1]].ready <= position:
                batch.append(waiting.pop())
            last = formulas[batch[-1]].ready
            reads[last] = batch[::-1]
    return reads


class _Reader:
    """The new graph so far, and the symbol of each scalar that it has read."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.prefix = prefix
        self.formulas = _formulas(graph)
        self.graph = Graph()
        self.new = {node: self.graph.add_input(node.meta) for node in graph.inputs}
        self.numbers: dict[Node, Expr | SymbolicFloat] = {}
        self.vectors: dict[tuple[Node, ...], Value] = {}

    def read(self, scalars: Sequence[Node]) -> None:
        groups: defaultdict[int, list[Node]] = defaultdict(list)
        for scalar in scalars:
            groups[self.formulas[scalar].pattern].append(scalar)
            symbol = DataSymbol(f"{self.prefix}{len(self.numbers)}", low=-math.inf).expr
            self.numbers[scalar] = SymbolicFloat(symbol) if scalar.tensor.dtype.is_floating_point else symbol
        operands = []
        results: list[Meta] = []
        for group in groups.values():
            numbers = [self.numbers[scalar] for scalar in group]
            shape = (len(group),) if len(group) > 1 else ()
            operands.append(ops.broadcast_to(self.stacked(tuple(group)), shape).node)
            results.append(numbers if shape else numbers[0])
        self.graph.add(read_numbers, operands, None, results)

    def stacked(self, scalars: tuple[Node, ...]) -> Value:
        """Scalars of one pattern as a vector, or as one scalar if they have the same leaves."""
        if scalars not in self.vectors:
            first = scalars[0]
            is_one = len(set(scalars)) == 1
            if self.formulas[first].depth and (is_one or first.kind is not Kind.VIEW):
                columns = zip(*[scalar.args for scalar in scalars], strict=True)
                vector = prim_of(first)(*[self.argument(column) for column in columns])
            elif is_one:
                vector = Value(self.new[first])
            else:
                vector = ops.cat([ops.unsqueeze(self.stacked((scalar,)), 0) for scalar in scalars], 0)
            self.vectors[scalars] = vector
        return self.vectors[scalars]

    def argument(self, column: Sequence[object]) -> object:
        return self.stacked(tuple(nodes_in(column))) if isinstance(column[0], Node) else column[0]


def pass_by_value(graph: Graph, depth: int = 0) -> Graph:
    """The pass. A nested graph's `depth` keeps its symbols apart from those around it."""
    if all(node.target is not ops.from_host for node in graph.nodes):
        return graph
    reader = _Reader(graph, f"host{depth}_")
    reads = _reads(graph, reader.formulas)
    with building(reader.graph) as result:
        for position, node in enumerate(graph.nodes):
            result.provenance = node.provenance
            if position in reads:
                reader.read(reads[position])
            if node.target is ops.from_host:
                meta = node.tensor
                reader.new[node] = ops.full((), reader.numbers[node.operand(0)], meta.dtype, meta.device).node
            else:
                reader.new[node] = result.add_like(node, reader.new.__getitem__)
    result.outputs = map_nodes(reader.new.__getitem__, graph.outputs)
    return check_graph(result.remove_dead_nodes())
