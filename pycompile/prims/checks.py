"""The pass that keeps the checks of indices and divisors that eager makes and no result needs.

A back end computes only the elements that are used, so `table[ids][-1]` would look at the last index alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from pycompile.graph import Graph, Node, leaves
from pycompile.graph.operators import Kind
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of, sizes_at
from pycompile.prims.core import Prim

# They are computed whole, however little of them is read.
STORING = (ops.put, ops.write, ops.cat, ops.require_strides, ops.cumsum, ops.cumprod)
REARRANGING = (ops.permute, ops.expand, ops.unsqueeze, ops.flip, ops.reshape)


def checks_among(nodes: Iterable[Node]) -> list[Node]:
    """The primitives that check an index or a divisor."""
    prims = [node for node in nodes if node.kind is Kind.ELEMENTWISE]
    return [node for node in prims if prim_of(node).may_fail(node.tensor.dtype) and 0 not in node.tensor.shape]


def _read_whole(node: Node, from_data: Collection[Node]) -> list[Node]:
    """The operands of which every element is computed if every element of the node is."""
    prim = node.target
    if not isinstance(prim, Prim):
        return node.operands
    if 0 in node.tensor.shape or (prim is ops.write and 0 in sizes_at(node, 1)):
        return []
    if prim is ops.take:
        return node.operands[1:]
    if _may_drop_operands(node, from_data):
        return []
    if prim in (ops.select, ops.narrow):
        return node.operands if node.tensor.numel == node.operand(0).tensor.numel else []
    return [] if prim.kind is Kind.VIEW and prim not in REARRANGING else node.operands


def _may_drop_operands(node: Node, from_data: Collection[Node]) -> bool:
    """Whether the node has a condition on positions, which may be decided at compile time."""
    if node.target not in (ops.where, ops.bitwise_and):
        return False
    deciding = node.operands[:1] if node.target is ops.where else node.operands
    return not all(x in from_data for x in deciding)


def _computed_whole(graph: Graph) -> set[Node]:
    """What the forward's results and effects need in full. Nothing says that a backward will run."""
    forward = [node for node in graph.nodes if not node.provenance.backward]
    from_data = set(graph.inputs)
    for node in forward:
        if not isinstance(node.target, Prim) or not from_data.isdisjoint(node.operands):
            from_data.add(node)
    whole = {output for output in leaves(graph.outputs) if isinstance(output, Node)}
    live = set(whole)
    surely_read = set(whole)  # a `put` that is not among them may never run
    for node in reversed(forward):
        if node.has_effect or not isinstance(node.target, Prim):
            surely_read.add(node)
        if node in surely_read and not _may_drop_operands(node, from_data):
            surely_read.update(node.operands)
        if node in live or node.has_effect or node.may_fail:
            live.update(node.operands)
            is_stored = node.target in STORING and (node.target is not ops.put or node in surely_read)
            if node in whole or is_stored or not isinstance(node.target, Prim):
                whole.update(_read_whole(node, from_data))
    return whole


def keep_checks(graph: Graph, checks: Sequence[Node]) -> Graph:
    """Adds `evaluate` after each of the checks that would otherwise be made in part, or not at all."""
    if not checks or not (unmade := set(checks) - _computed_whole(graph)):
        return graph
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        graph.nodes.append(node)
        if node in unmade:
            graph.provenance = node.provenance
            graph.add(ops.evaluate, (node,), None, None)
    return graph
