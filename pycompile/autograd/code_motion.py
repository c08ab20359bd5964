"""Moves work out of the loops of a functional ATen graph: what all trips share, and products that they only add up."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch._ops import OpOverload

from pycompile.autograd.views import is_view_call, picked_index
from pycompile.graph import Graph, Node, TensorMeta, leaves, leaves_of, map_nodes, nodes_in
from pycompile.graph.ir import Argument
from pycompile.graph.nested import Scan
from pycompile.symbolic.expr import Expr, Size, hint, symbols
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer

MAX_DEPTH = 256  # of a product whose sum over all trips is better taken as one. A deeper one is efficient as it is


def move_code(graph: Graph) -> Graph:
    """The pass, in place. It leaves dead calls behind, in the bodies too."""
    nodes, graph.nodes = graph.nodes, []
    sunk: dict[tuple[Node, int], Node] = {}  # what stands for a loop's result
    replaced: dict[Node, Node] = {}
    for node in nodes:
        node.args, node.kwargs = map_nodes(lambda x: replaced.get(x, x), (node.args, node.kwargs))
        graph.provenance = node.provenance
        if isinstance(node.target, Scan):
            _hoist(graph, node, node.target)
            graph.nodes.append(node)
            sunk |= {(node, at): total for at, total in _sink(graph, node, node.target).items()}
        elif node.target is operator.getitem and (node.operand(0), picked_index(node)) in sunk:
            replaced[node] = sunk[node.operand(0), picked_index(node)]
        else:
            graph.nodes.append(node)
    graph.outputs = map_nodes(lambda x: replaced.get(x, x), graph.outputs)
    return graph


def _add(graph: Graph, op: OpOverload, *args: Argument) -> Node:
    return graph.add(op, args, None, infer(op, map_nodes(lambda x: x.meta, args), {}))


def _is_movable(node: Node, fixed: set[Node], varying: Sequence[Size]) -> bool:
    """Integers stay, since a product reads quantized weights where they lie."""
    if (
        not isinstance(node.target, OpOverload)
        or node.has_effect
        or node.may_fail
        or not isinstance(node.meta, TensorMeta)
    ):
        return False
    sizes = [getattr(x, "bits", x) for x in leaves((node.args, node.kwargs))]
    if any(isinstance(size, Expr) and not symbols(size).isdisjoint(symbols(x)) for size in sizes for x in varying):
        return False
    return bool(node.operands) and all(x in fixed and x.tensor.dtype.is_floating_point for x in node.operands)


def _hoist(graph: Graph, call: Node, op: Scan) -> None:
    """Loop-invariant code motion. Views are free, so one moves only for the sake of a call that uses it."""
    [body], tensors = op.bodies, nodes_in(call.args[-2])
    start = op.carried + op.scanned
    outside = dict(zip(body.inputs[start:], tensors[start:], strict=False))
    varying = leaves_of(Expr, [x.meta for x in body.inputs[-1 - len(op.numbers) :]])
    fixed = set(outside)
    inputs: dict[Node, Node] = {}
    for node in body.nodes:
        if _is_movable(node, fixed, varying):
            fixed.add(node)
            outside[node] = graph.add_like(node, outside.__getitem__)
            if not is_view_call(node):
                inputs[node] = Node(None, (), {}, node.meta)
    for node in body.nodes:
        node.args, node.kwargs = map_nodes(lambda x: inputs.get(x, x), (node.args, node.kwargs))
    body.outputs = map_nodes(lambda x: inputs.get(x, x), body.outputs)
    body.inputs[len(tensors) : len(tensors)] = inputs.values()
    call.args = (*call.args[:-2], [*tensors, *map(outside.__getitem__, inputs)], call.args[-1])


def _summed_product(body: Graph, position: int, users: dict[Node, list[Node]]) -> tuple[Node, Node, bool] | None:
    """If a carried tensor only has a product added to it: the two matrices, and whether the product is transposed."""
    total, result = body.inputs[position], body.output_nodes[position]
    if result.target is not aten.add.Tensor or result.kwargs or result.args[0] is not total or users[total] != [result]:
        return None
    if users[result] or body.outputs.count(result) > 1 or total in body.outputs:
        return None
    term, is_transposed = result.args[1], False
    while isinstance(term, Node) and term.target is aten.t.default:
        term, is_transposed = term.args[0], not is_transposed
    if not isinstance(term, Node) or term.target is not aten.mm.default:
        return None
    left, right = term.operands
    is_whole = result.operand(1).tensor.shape == total.tensor.shape and term.tensor.dtype == total.tensor.dtype
    return (left, right, is_transposed) if is_whole and hint(right.tensor.shape[0]) <= MAX_DEPTH else None


def _source(node: Node) -> Node:
    """The first node that is known to have the same elements."""
    while True:
        if node.target is aten.t.default and node.operand(0).target is aten.t.default:
            node = node.operand(0).operand(0)
        elif node.target in (aten.clone.default, aten.detach.default) or (
            node.target is aten.permute.default and node.args[1] == [0, 1]
        ):
            node = node.operand(0)
        else:
            return node


def _all_rows(graph: Graph, call: Node, op: Scan, matrix: Node) -> Node:
    """A matrix of the body as one of all trips' rows. It is stacked, unless it comes from a stack."""
    [body], count = op.bodies, call.args[1]
    assert isinstance(count, (int, Expr))
    matrix = _source(matrix)
    meta = matrix.tensor.like((count, *matrix.tensor.shape))
    if matrix in body.inputs[op.carried :][: op.scanned]:
        stack = nodes_in(call.args[-2])[body.inputs.index(matrix)]
        if stack.tensor.strides != meta.strides:
            stack = graph.add(aten.clone.default, (stack,), {"memory_format": torch.contiguous_format}, meta)
    else:
        if matrix not in body.outputs[op.carried :]:
            body.outputs.append(matrix)
            call.meta = (*leaves_of(TensorMeta, call.meta), meta)
        stack = graph.add(operator.getitem, (call, body.outputs.index(matrix, op.carried)), None, meta)
    return _add(graph, aten.view.default, stack, [count * meta.shape[1], meta.shape[2]])


def _sink(graph: Graph, call: Node, op: Scan) -> dict[int, Node]:
    """A weight's gradient is one deep product of the stacked operands. It gives such totals, by their positions."""
    [body] = op.bodies
    users = body.users()
    products = {at: found for at in range(op.carried) if (found := _summed_product(body, at, users))}
    totals = {}
    for at, (left, right, is_transposed) in products.items():
        matrices = [_all_rows(graph, call, op, x) for x in (_add(body, aten.t.default, left), right)]
        first, second = matrices[::-1] if is_transposed else matrices
        initial, promised = nodes_in(call.args[-2])[at], leaves_of(TensorMeta, call.meta)[at]
        total = _add(graph, aten.addmm.default, initial, _add(graph, aten.t.default, first), second)
        options: dict[str, Argument] = {"dtype": promised.dtype, "device": promised.device}
        blank = graph.add(aten.empty_strided.default, (promised.shape, promised.strides), options, promised)
        totals[at] = graph.add(aten.copy.default, (blank, total), None, promised)
    return totals
