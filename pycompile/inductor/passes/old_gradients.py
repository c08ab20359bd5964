"""Frees the gradients of the step before where the program drops them, so that the new ones can take their memory.

A forward that fails leaves them in eager. So the call that drops them takes every earlier check of an index or divisor
as an operand, which keeps any pass from putting one off until after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pycompile.graph import Graph, Node
from pycompile.graph.gradients import drop_gradients
from pycompile.options import Drop
from pycompile.prims import ops
from pycompile.prims.checks import checks_among
from pycompile.symbolic.expr import hint

MIN_BYTES = 1 << 20  # of gradients. The call ends a parallel region.


def _bytes_of(nodes: Iterable[Node]) -> int:
    return sum(hint(node.tensor.numel) * node.tensor.dtype.itemsize for node in nodes)


def with_drops(graph: Graph, drops: Sequence[Drop]) -> Graph:
    """The pass. Whatever it leaves out is dropped after the graph."""
    if not drops:
        return graph
    graph = Graph.of(graph.inputs, graph.nodes, graph.outputs)
    written_in_place = {node.operand(0) for node in graph.nodes if node.target is ops.write}
    for break_step, positions in drops:
        owners = [graph.inputs[at] for at in positions if graph.inputs[at] not in written_in_place]
        place = next((at for at, node in enumerate(graph.nodes) if node.provenance.break_step > break_step), 0)
        checks = checks_among(graph.nodes[:place])
        if place and _bytes_of(owners) - _bytes_of(checks) >= MIN_BYTES:
            graph.nodes.insert(place, Node(drop_gradients, (owners, checks), {}, None, graph.nodes[place].provenance))
    return graph
