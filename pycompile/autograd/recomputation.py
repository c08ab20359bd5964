"""Chooses what a backward that runs inside its forward's graph computes again.

Left alone, it would keep every value that CSE has shared between the two. The partition's minimum cut decides instead,
as for a backward that is compiled apart, so checkpoints and `memory_budget` hold here too.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence

from pycompile.autograd.dialects import Dialect
from pycompile.autograd.groups import Group
from pycompile.autograd.joint import Joint, TracedBackward
from pycompile.autograd.partition import Partitioner, analyse, ancestors
from pycompile.autograd.views import base_of
from pycompile.graph import Graph, Node, Provenance, TensorMeta, map_nodes, nodes_in
from pycompile.graph.gradients import gradients
from pycompile.prims import ops
from pycompile.symbolic.expr import hint

MIN_BYTES = 1 << 20  # that eager keeps. Below that, the cut would only cost compile time.


def with_recomputation(graph: Graph, calls: Graph, aten: Graph, dialect: Dialect, budget: float) -> Graph:
    """`graph` is what the torch calls have been lowered to, by way of `aten`."""
    # A backward with `create_graph` is a part of the next one's forward.
    backwards = {node.provenance for node in calls.nodes if node.target is gradients and not node.args[4]}
    if not backwards:
        return graph
    eager_bytes = {late[0].provenance: _bytes_kept(late) for _, late in _steps(aten, backwards) if late}
    last_user = {operand: at for at, node in enumerate(graph.nodes) for operand in node.operands}
    last_user |= dict.fromkeys(nodes_in(graph.outputs), len(graph.nodes))
    position = {node: at for at, node in enumerate(graph.nodes)}

    result = Graph()
    new = {node: result.add_input(node.meta) for node in graph.inputs}
    for early, late in _steps(graph, backwards):
        for node in early:
            new[node] = result.add_like(node, new.__getitem__)
        limit = eager_bytes.get(late[0].provenance, 0) if late else 0
        pays = limit >= MIN_BYTES or budget < 1 or any(node.provenance.checkpoint for node in early)
        # After a write in place, the old values may be gone.
        if late and pays and not any(node.target is ops.write for node in (*early, *late)):
            lasting = {node for node in (*early, *late) if last_user.get(node, 0) > position[late[-1]]}
            kept = _kept(early, late, lasting, limit, dialect, budget)
        else:
            kept = early
        free = _free([*early, *late])
        at_hand = {node: new[node] for node in (*free, *kept, *[node for node in early if node.has_effect])}
        for node in late:
            for missing in sorted(ancestors([node], at_hand), key=position.__getitem__):
                at_hand[missing] = result.add_like(missing, at_hand.__getitem__)
            new[node] = at_hand[node]
    result.outputs = map_nodes(new.__getitem__, graph.outputs)
    return result.remove_dead_nodes()


def _steps(graph: Graph, backwards: Container[Provenance]) -> Iterator[tuple[list[Node], list[Node]]]:
    """The graph's nodes in order, as pairs of a forward and a backward. The last may lack its backward."""
    early: list[Node] = []
    for is_backward, group in itertools.groupby(graph.nodes, lambda node: node.provenance in backwards):
        nodes = list(group)
        if is_backward:
            yield early, nodes
        early = [] if is_backward else nodes
    yield early, []


def _free(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.operands if x not in inside))


def _bytes_kept(backward: Sequence[Node]) -> int:
    """Of the tensors that eager saves for these ATen calls, besides the inputs."""
    bases = {base_of(node) for node in _free(backward) if isinstance(node.meta, TensorMeta)}
    return sum(hint(node.tensor.numel) * node.tensor.dtype.itemsize for node in bases if node.target)


def _kept(
    early: Sequence[Node], late: Sequence[Node], lasting: Container[Node], limit: int, dialect: Dialect, budget: float
) -> list[Node]:
    """The nodes of a forward that its backward is given. What is `lasting` is needed after both."""
    nodes = [*early, *late]
    results = [node for node in early if node in lasting]
    part = Graph.of(_free(nodes), nodes, results)
    backward = part.nodes[len(early) :]
    for node in backward:
        node.provenance = node.provenance._replace(backward=1, checkpoint=0)
    analysis = analyse(Joint(part, len(part.inputs), len(results), []), dialect)
    analysis.late.update(backward)
    traced = TracedBackward(
        Group([], {}, True), frozenset(range(len(part.inputs))), frozenset(range(len(results))), limit, []
    )
    originals: Mapping[Node, Node] = dict(zip(part.nodes, nodes, strict=True))
    return [originals[node] for node in Partitioner(analysis, traced, backward).choose(budget) if node.target]
