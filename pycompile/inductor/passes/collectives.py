"""Starts each collective as soon as its operands are there, and waits for it only where its result is needed.

Collectives keep their order among themselves and with other effects, since every rank must make the same calls.
"""

from __future__ import annotations

from pycompile.graph import Graph, Node, nodes_in
from pycompile.graph.custom_operators import WAIT
from pycompile.graph.operators import Kind


def _is_collective(node: Node) -> bool:
    return node.kind is Kind.CUSTOM and node.operator.name.startswith(("_c10d_functional.", "_dtensor."))


def _is_wait(node: Node) -> bool:
    return node.kind is Kind.CUSTOM and node.operator.name.startswith(WAIT)


def overlap_collectives(graph: Graph) -> Graph:
    if not any(map(_is_wait, graph.nodes)):
        return graph
    placed: list[Node] = []
    put_off: dict[Node, None] = {}  # waits, views and changes of layout, which stand right before their first user

    def needed_by(operands: list[Node]) -> list[Node]:
        found = []
        for operand in operands:
            if operand in put_off:
                del put_off[operand]
                found += [*needed_by(operand.operands), operand]
        return found

    for node in graph.nodes:
        if _is_wait(node) or (node.kind in (Kind.VIEW, Kind.LAYOUT) and not node.has_effect):
            put_off[node] = None
            continue
        if node.kind is Kind.WRITE or (node.kind is Kind.CUSTOM and not _is_collective(node)):
            placed += needed_by([*put_off])  # a collective or a copy may still have to read what this overwrites
        group = [*needed_by(node.operands), node]
        place = len(placed)
        if _is_collective(node) and not any(map(_is_wait, group)):
            operands = {operand for member in group for operand in member.operands}
            while place and not _must_precede(placed[place - 1], operands):
                place -= 1
        placed[place:place] = group
    placed += needed_by([*nodes_in(graph.outputs), *put_off])
    return Graph.of(graph.inputs, placed, graph.outputs)


def _must_precede(node: Node, operands: set[Node]) -> bool:
    is_ordered = node.has_effect or node.may_fail or node.kind is Kind.WRITE
    return node in operands or (is_ordered and not _is_wait(node))
