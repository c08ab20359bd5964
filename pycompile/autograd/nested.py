"""Takes the bodies of loops and branches from torch calls to functional ATen graphs, and drops what is not used."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Sequence

from pycompile.autograd.code_motion import move_code
from pycompile.autograd.forward import Autograd, trace_forward
from pycompile.autograd.functionalize import Functionalizer
from pycompile.autograd.reinplace import partly_written_inputs
from pycompile.autograd.views import picked_index
from pycompile.graph import Graph, Node, TensorMeta, leaves_of, nodes_in
from pycompile.graph.nested import Branch, Nested, Scan, While
from pycompile.tracing.bodies import input_metas
from pycompile.tracing.nested import TracedBranch, TracedWhile
from pycompile.tracing.scan import TracedScan

FUNCTIONAL: dict[type, type[Nested]] = {TracedScan: Scan, TracedWhile: While, TracedBranch: Branch}


def with_aten_bodies(graph: Graph, writes_in_place: bool) -> Graph:
    """The pass, in place, on a functional ATen graph."""
    calls = [node for node in graph.nodes if isinstance(node.target, Nested)]
    for node in calls:
        op = node.target
        assert isinstance(op, Nested)
        metas = input_metas(op, [x.tensor for x in nodes_in(node.args[-2])])
        bodies = [_functional(body, metas, writes_in_place) for body in op.bodies]
        is_needed = any(x.has_effect or x.may_fail for body in bodies for x in body.nodes)
        fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
        node.target = dataclasses.replace(FUNCTIONAL[type(op)](**fields), bodies=bodies, is_needed=is_needed)
    return _pruned(move_code(_pruned(graph))) if calls else graph


def _functional(body: Graph, metas: Sequence[TensorMeta], writes_in_place: bool) -> Graph:
    body = Graph.of(body.inputs, body.nodes, body.outputs)
    for node, meta in zip(body.inputs, metas, strict=False):
        node.meta = meta
    forward = trace_forward(body, [Autograd()] * len(body.inputs))
    functional = Functionalizer(forward.aten.inputs, partly_written_inputs(forward.aten) if writes_in_place else ())
    for node in forward.aten.nodes:
        functional.feed(node)
    functional.graph.outputs = [functional.read(node) for node in nodes_in([x._node for x in forward.outputs])]
    return with_aten_bodies(functional.graph.remove_dead_nodes(), writes_in_place)


def _pruned(graph: Graph) -> Graph:
    """Dead-code elimination that reaches into bodies: a backward is given much that it turns out not to need."""
    live = set(nodes_in(graph.outputs))
    picks: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if node in live or node.has_effect or node.may_fail:
            if isinstance(node.target, Nested):
                _narrow(node, node.target, picks[node])
            elif node.target is operator.getitem:
                picks[node.operand(0)].append(node)
            live.update((node, *node.operands))
    graph.nodes = [node for node in graph.nodes if node in live]
    return graph


def _narrow(node: Node, op: Nested, picks: Sequence[Node]) -> None:
    """Leaves a call with the results that are picked, and the tensors that those need in some trip."""
    metas, tensors = leaves_of(TensorMeta, node.meta), nodes_in(node.args[-2])
    wanted = set(map(picked_index, picks))
    while True:
        results = sorted(wanted)
        bodies = [
            _pruned(Graph.of(x.inputs, x.nodes, [*[x.outputs[at] for at in results], *x.outputs[len(metas) :]]))
            for x in op.bodies
        ]
        used = {at for body in bodies for at in _used_inputs(body)} | {at for at in wanted if at < op.carried}
        if wanted >= (carried := {at for at in used if at < op.carried}):
            break
        wanted |= carried
    for body in bodies:
        body.inputs = [x for at, x in enumerate(body.inputs) if at in used or at >= len(tensors)]
    node.target = dataclasses.replace(
        op,
        bodies=bodies,
        orders=[order for at, order in enumerate(op.orders) if at in wanted],
        carried=len(carried),
        scanned=sum(op.carried <= at < op.carried + op.scanned for at in used),
    )
    node.args = (*node.args[:-2], [x for at, x in enumerate(tensors) if at in used], node.args[-1])
    node.meta = tuple(metas[at] for at in results)
    for pick in picks:
        pick.args = (node, results.index(picked_index(pick)))


def _used_inputs(body: Graph) -> list[int]:
    used = {*nodes_in(body.outputs), *[operand for node in body.nodes for operand in node.operands]}
    return [at for at, node in enumerate(body.inputs) if node in used]
