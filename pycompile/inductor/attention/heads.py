"""Gives grouped-query attention its keys and values from before the model has repeated their heads."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from pycompile.graph import Graph, Node, map_nodes
from pycompile.inductor.attention.calls import TAKE_GROUPED_HEADS, AttentionCall, calls_in
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, integers_at
from pycompile.prims.core import Value, building
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size

GROUPED = ("key", "value")  # in the order of their gradients, which follow the query's among a backward's results
GROUP = 2  # the dimension that counts the repetitions of a head: (batch, head, repetition, position, feature)


class Repeated(NamedTuple):
    """A tensor that is `source`, cast to these dtypes in turn, with each head repeated."""

    source: Node
    dtypes: Sequence[torch.dtype]
    shape: tuple[Size, ...]  # with the dimension `GROUP`

    def operand(self) -> Node:
        x = ops.select(Value(self.source), GROUP, 0)
        for dtype in self.dtypes:
            x = x.to(dtype)
        return ops.require_strides(x, layouts.dense(x.shape)).node


def _as_repeated(operand: Node) -> Repeated | None:
    node = operand
    dtypes: list[torch.dtype] = []
    while node.target in (ops.require_strides, ops.convert, ops.reshape):
        if node.target is ops.convert:
            dtypes.insert(0, node.tensor.dtype)
        node = node.operand(0)
    if node.target is not ops.expand:
        return None
    source, shape = node.operand(0), node.tensor.shape
    if len(shape) != 5 or shape[GROUP] == 1 or source.tensor.shape != ops.replaced(shape, GROUP, 1):
        return None
    is_merged = operand.tensor.shape == (shape[0], shape[1] * shape[GROUP], *shape[GROUP + 1 :])
    return Repeated(source, dtypes, shape) if is_merged else None


def _sums_of(gradient: Node, shape: Sequence[Size], users: Mapping[Node, list[Node]]) -> list[Node] | None:
    """The sums over each group of a gradient's heads, if nothing else uses it."""
    sums = []
    for user in users[gradient]:
        if user.target is ops.sum and gradient.tensor.shape == shape and list(integers_at(user, 1)) == [GROUP]:
            sums.append(user)
        elif user.target is ops.reshape or (user.target is ops.convert and user.tensor.dtype.is_floating_point):
            if (further := _sums_of(user, shape, users)) is None:
                return None
            sums += further
        else:
            return None
    return sums


def _summed_gradients(
    calls: Sequence[AttentionCall], shape: Sequence[Size], users: Mapping[Node, list[Node]]
) -> dict[Node, Node] | None:
    """For each sum of the keys' or the values' gradient, the result that it sums. None if one has another use."""
    results: dict[Node, Node] = {}
    for pick in (pick for call in calls if call.is_backward for pick in users[call.node] if integer_at(pick, 1)):
        if (sums := _sums_of(pick, shape, users)) is None:
            return None
        results |= dict.fromkeys(sums, pick)
    return results


def group_heads(graph: Graph) -> None:
    """The library then sums the gradients itself. A forward changes only with its backward, whose dropout it shares."""
    sharing: dict[tuple[Node, ...], list[AttentionCall]] = defaultdict(list)
    for call in calls_in(graph):
        if call.op in TAKE_GROUPED_HEADS:
            sharing[tuple(map(call.operand, GROUPED))].append(call)
    users = graph.users() if sharing else {}
    repeated: dict[Node, Repeated] = {}
    changed: dict[Node, AttentionCall] = {}
    summed: dict[Node, Node] = {}
    for operands, calls in sharing.items():
        keys, values = map(_as_repeated, operands)
        if keys is None or values is None or keys.shape != values.shape:
            continue
        if (sums := _summed_gradients(calls, keys.shape, users)) is not None:
            repeated |= dict(zip(operands, (keys, values), strict=True))
            changed |= {call.node: call for call in calls}
            summed |= sums
    if changed:
        _rebuild(graph, repeated, changed, summed)


def _rebuild(
    graph: Graph, repeated: Mapping[Node, Repeated], changed: Mapping[Node, AttentionCall], summed: Mapping[Node, Node]
) -> None:
    nodes, graph.nodes = graph.nodes, []
    grouped: dict[Node, Node] = {}
    totals: dict[Node, Node] = {}
    with building(graph):
        for node in nodes:
            graph.provenance = node.provenance
            if any(operand in totals for operand in node.operands):
                node.args, node.kwargs = map_nodes(lambda x: totals.get(x, x), (node.args, node.kwargs))
            if call := changed.get(node):
                for name in GROUPED:
                    call.assign(name, grouped[call.operand(name)])
                if call.is_backward:
                    query, key, value = (call.operand(name).tensor for name in ("query", *GROUPED))
                    node.meta = tuple(x.like(x.shape, order=layouts.order_of(x.strides)) for x in (query, key, value))
            graph.nodes.append(node)
            if node in repeated:
                grouped[node] = repeated[node].operand()
            if pick := summed.get(node):
                call_node, position = pick.operand(0), integer_at(pick, 1)
                meta = changed[call_node].operand(GROUPED[position - 1]).tensor
                gradient = Value(graph.add(operator.getitem, (call_node, position), None, meta))
                totals[node] = gradient.to(node.tensor.dtype).node
    graph.outputs = map_nodes(lambda x: totals.get(x, x), graph.outputs)
    graph.remove_dead_nodes()
