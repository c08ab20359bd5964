"""Cuts a graph of torch calls where an output feeds later calls.

The output's gradient, as a hook or `retain_grad` sees it, includes what flows back from those calls. That takes an
autograd node on each side of it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pycompile.autograd.forward import Autograd, Forward
from pycompile.errors import FinalFailure, Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.standin import StandIn

Compile = Callable[[Graph, Sequence[Autograd]], Callable[..., Sequence[Any]]]


def find_cuts(graph: Graph, forward: Forward) -> list[int]:
    """The positions of the nodes that start a new segment."""
    if current_scope().data_symbols:  # a later segment could not see them
        return []
    position, users = {node: at for at, node in enumerate(graph.nodes)}, graph.users()

    def is_differentiable(node: Node) -> bool:
        return any(isinstance(x, StandIn) and x.requires_grad for x in leaves(forward.values[node]))

    def settled(node: Node) -> int:
        """Where the value's memory is last written to or addressed."""
        writers = [forward.last_write.get(x._memory) for x in leaves(forward.values[node]) if isinstance(x, StandIn)]
        return max([position.get(node, -1), *[position[writer] for writer in writers if writer]])

    sharers: dict[Any, list[Node]] = {}  # after a write, gradients of views flow through the tensor that they view
    for node, value in forward.values.items():
        if isinstance(value, StandIn) and value._memory in forward.last_write:
            sharers.setdefault(value._memory, []).append(node)

    cuts = set()
    written = [x for x in graph.inputs if getattr(forward.values[x], "_memory", None) in forward.first_tracked_write]
    for output in filter(is_differentiable, (*graph.outputs, *written)):
        cut = settled(output) + 1
        while cut < len(graph.nodes) and graph.nodes[cut].target is operator.getitem:
            cut += 1
        aliases = sharers.get(forward.values[output]._memory, [output])
        if any(position[user] >= cut and is_differentiable(user) for alias in aliases for user in users[alias]):
            cuts.add(cut)
    last_use = {x: max((position[user] for user in found), default=-1) for x, found in users.items()}
    last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
    for cut in sorted(cuts):
        crossing = [x for x in users if position.get(x, -1) < cut <= min(last_use[x], settled(x))]
        memories = [x._memory for node in crossing for x in leaves(forward.values[node]) if isinstance(x, StandIn)]
        if len(set(memories)) < len(memories) or any(memory.addressed for memory in memories):
            unsupported = Unsupported("an output feeds later calls while views that are still to be written are in use")
            unsupported.origin = graph.nodes[cut].origin
            raise unsupported
    return sorted(cuts)


def compile_segments(
    graph: Graph, forward: Forward, cuts: Sequence[int], compile: Compile
) -> Callable[..., Sequence[Any]]:
    sizes = [node for node in graph.inputs if not isinstance(node.meta, TensorMeta)]
    users, position, stages = graph.users(), {node: at for at, node in enumerate(graph.nodes)}, []

    def place_in_autograd(node: Node, start: int) -> Autograd:
        if node not in forward.autograd:
            return Autograd(forward.values[node].requires_grad, is_leaf=False)
        write = forward.first_tracked_write.get(getattr(forward.values[node], "_memory", None))  # type: ignore[arg-type]
        return Autograd(True, is_leaf=False) if write and position[write] < start else forward.autograd[node]

    for start, stop in zip((0, *cuts), (*cuts, len(graph.nodes)), strict=True):
        nodes = dict.fromkeys(graph.nodes[start:stop])
        inputs = [*sizes, *dict.fromkeys(x for node in nodes for x in node.operands if x not in nodes)]
        outputs = [node for node in nodes if node in graph.outputs or not nodes.keys() >= set(users[node])]
        segment = Graph()
        new = {node: segment.add_input(node.meta) for node in inputs}
        for node in nodes:
            new[node] = segment.add_like(node, new.__getitem__)
        segment.outputs = [new[node] for node in outputs]
        autograd = [place_in_autograd(node, start) for node in inputs]
        stages.append((compile(segment, autograd), inputs, outputs))
    last_use = {
        node: stage for stage, (_, inputs, _) in enumerate(stages) for node in inputs if node not in graph.outputs
    }
    first_write = min(
        (position[node] for memory, node in forward.last_write.items() if memory.is_input), default=len(position)
    )
    committed = [start > first_write for start in (0, *cuts)]

    def run(*arguments: Any) -> list[Any]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for stage, (function, inputs, outputs) in enumerate(stages):
            try:
                results = function(*[values.pop(x) if last_use.get(x) == stage else values[x] for x in inputs])
            except Exception as error:
                if committed[stage] and not isinstance(error, FinalFailure):
                    raise FinalFailure from error
                raise
            values.update(zip(outputs, results, strict=True))
        return [values[node] for node in graph.outputs]

    return run
