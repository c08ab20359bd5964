"""Moves a slice of a result ahead of the matrix products that compute it row by row.

A language model that reads a prompt needs only the last position of its last layer, and a classifier only the first.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping

from pycompile.graph import Graph, Node, map_nodes, nodes_in
from pycompile.graph.operators import Kind
from pycompile.graph.regions import inline_regions, region_of
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.passes.rewriter import Rewriter, replace_nodes
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, integers_at, prim_of
from pycompile.prims.checks import checks_among, keep_checks
from pycompile.prims.core import Value
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, Size, exact_quotient, hint, known_le, product
from pycompile.symbolic.scope import depends_on_data

PRODUCTS = (ops.matmul, ops.integer_matmul)
RESHAPES = (ops.reshape, ops.unsqueeze)


class Rows(NamedTuple):
    """The part `[:, start : start + length]` of a tensor reshaped to `[outer, size, -1]`, so the same in any shape."""

    outer: Size
    size: Size
    start: Size
    length: Size

    def dim_in(self, node: Node) -> int | None:
        """The one dimension that holds all of `size`."""
        shape = node.tensor.shape
        for dim in range(len(shape)):
            before = exact_quotient(self.outer, product(shape[:dim]))
            if before is not None and exact_quotient(shape[dim], before * self.size) is not None:
                return dim
        return None

    def shape_in(self, node: Node) -> tuple[Size, ...]:
        shape, dim = node.tensor.shape, self.dim_in(node)
        assert dim is not None
        return ops.replaced(shape, dim, shape[dim] // self.size * self.length)


def with_early_slices(graph: Graph, is_opened: bool = False) -> Graph:
    """The pass: finds the nodes of which only some rows are read, and computes only those if that spares a product."""
    slices = {node: rows for node in graph.nodes if (rows := _rows_taken_by(node))}
    if not slices:
        return graph
    needed, asked = _needed_rows(graph, slices)
    if calls := {x.operand(0) for x in asked if x.target is operator.getitem and x.operand(0).kind is Kind.REGION}:
        if is_opened:  # the rows have led through a whole layer, and so will through all
            calls = {node for node in graph.nodes if node.kind is Kind.REGION}
        return with_early_slices(_opened(graph, calls), is_opened=True)
    spared = {rows for node, rows in needed.items() if node.target in PRODUCTS}
    parts: dict[Node, Value] = {}

    def part_of(rewriter: Rewriter, node: Node, rows: Rows) -> Value:
        if node in parts:
            return parts[node]
        whole = ops.reshape(
            rewriter.value(node), (rows.outer, rows.size, node.tensor.numel // (rows.outer * rows.size))
        )
        return ops.reshape(ops.narrow(whole, 1, rows.start, rows.length, 1), rows.shape_in(node))

    def replacement(rewriter: Rewriter, node: Node) -> Value | None:
        if (rows := needed.get(node)) and rows in spared:
            sliced = {x: part_of(rewriter, x, rows) for x in _sliced_operands(node, rows) or ()}
            parts[node] = _on_rows(rewriter, node, rows, sliced)
        elif node in slices and node.operand(0) in parts:
            return ops.reshape(parts[node.operand(0)], node.tensor.shape)
        return None

    return replace_nodes(graph, replacement) if spared else graph


def _opened(graph: Graph, calls: Collection[Node]) -> Graph:
    """With their bodies in place of these calls of regions."""
    outputs = set(nodes_in(graph.outputs))

    def result(pick: Node, value: Node) -> Node:
        return value.operand(0) if value.target is ops.unalias and pick not in outputs else value

    # A body counts on all of its results being computed, for its checks to be made.
    checking = {x.provenance for region in set(map(region_of, calls)) for x in checks_among(region.body.nodes)}
    opened = inline_regions(graph, calls, result)
    return keep_checks(opened, checks_among(x for x in opened.nodes if x.provenance in checking)).remove_dead_nodes()


def _rows_taken_by(node: Node) -> Rows | None:
    """If it is a slice that leaves out at least half."""
    if node.target not in (ops.select, ops.narrow) or (node.target is ops.narrow and node.args[4] != 1):
        return None
    shape, dim = node.operand(0).tensor.shape, integer_at(node, 1)
    start, length = node.args[2], node.args[3] if node.target is ops.narrow else 1
    assert isinstance(start, (int, Expr)) and isinstance(length, (int, Expr))
    if not all(known_le(1, size) and not depends_on_data(size) for size in (*shape, length)) or depends_on_data(start):
        return None
    return Rows(product(shape[:dim]), shape[dim], start, length) if 2 * hint(length) <= hint(shape[dim]) else None


def _needed_rows(graph: Graph, slices: Mapping[Node, Rows]) -> tuple[dict[Node, Rows], list[Node]]:
    """Of the nodes whose users all ask for the same rows: those that can be computed for just these, and the rest."""
    usage = Usage(graph)
    needed: dict[Node, Rows] = {}
    others = []
    requests: dict[tuple[Node, Node], Rows] = {}  # by the user and its operand
    for node in reversed(graph.nodes):
        asked = {requests.get((user, node)) for user in usage.users[node]}
        rows = asked.pop() if len(asked) == 1 and node not in usage.outputs else None
        if rows and (operands := _sliced_operands(node, rows)) is not None:
            needed[node] = rows
            requests.update({(node, operand): rows for operand in operands})
        elif node in slices:
            requests[node, node.operand(0)] = slices[node]
        elif rows:
            others.append(node)
    return needed, others


def _sliced_operands(node: Node, rows: Rows) -> list[Node] | None:
    """The operands whose same rows give the node's. It needs the others whole. None if it does not work by rows."""
    dim = rows.dim_in(node)
    if dim is None or 0 in node.tensor.shape:
        return None
    if node.kind is Kind.ELEMENTWISE:
        return node.operands
    if node.target in PRODUCTS:
        is_row = dim == node.tensor.ndim - 2 and node.operand(0) is not node.operand(1)
        return [node.operand(0)] if is_row and 0 not in node.operand(0).tensor.shape else None
    if node.target not in (*RESHAPES, ops.expand) and node.kind is not Kind.REDUCTION:
        return None
    source = node.operand(0)
    if node.target in RESHAPES:
        keeps_rows = rows.dim_in(source) is not None
    elif node.target is ops.expand:
        keeps_rows = (
            source.tensor.ndim == node.tensor.ndim and source.tensor.shape[: dim + 1] == node.tensor.shape[: dim + 1]
        )
    else:
        keeps_rows = min(integers_at(node, 1), default=0) > dim and 0 not in source.tensor.shape
    return [source] if keeps_rows else None


def _on_rows(rewriter: Rewriter, node: Node, rows: Rows, sliced: Mapping[Node, Value]) -> Value:
    if node.target in RESHAPES or node.target is ops.expand:
        return (ops.expand if node.target is ops.expand else ops.reshape)(sliced[node.operand(0)], rows.shape_in(node))
    return prim_of(node)(*map_nodes(lambda x: sliced[x] if x in sliced else rewriter.value(x), node.args))
