"""Traces the backward, and makes one functional graph of it and the forward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pycompile.autograd.forward import Forward
from pycompile.autograd.functionalize import Functionalizer
from pycompile.autograd.results import Result
from pycompile.autograd.views import base_of
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, Origin, TensorMeta
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import hint
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

UNKNOWN_ORIGIN = Origin("<unknown>", 0, "<unknown>")


class Joint(NamedTuple):
    """`graph` takes the inputs and then a gradient for each differentiable result. It gives the results, and then a
    gradient or None for each input."""

    graph: Graph
    input_count: int
    result_count: int
    # What eager would keep for its backward: which inputs, which results, and how many bytes besides the inputs.
    kept_inputs: frozenset[int]
    kept_results: frozenset[int]
    kept_bytes: int
    reached_from: list[set[int]]  # for each input, the results whose gradients lead to it


def _densely(functional: Functionalizer, node: Node, strides: Sequence[Any]) -> Node:
    meta = node.meta._replace(strides=tuple(strides), offset=0)
    if meta == node.meta:
        return node
    options = {"dtype": meta.dtype, "device": meta.device}
    blank = functional.graph.add(aten.empty_strided.default, (meta.shape, meta.strides), options, meta)
    return functional.graph.add(aten.copy.default, (blank, node), None, meta)


def functional_forward(forward: Forward, results: Sequence[Result]) -> Functionalizer:
    functional = Functionalizer(forward.aten.inputs)
    for node in forward.aten.nodes:
        functional.feed(node)
    for result in results:
        value, meta = functional.read(result.node), result.node.meta
        is_dense = layouts.is_dense(meta.shape, meta.strides)
        functional.graph.outputs.append(
            _densely(functional, value, meta.strides if is_dense else layouts.dense(meta.shape))
        )
    return functional


def trace_joint(forward: Forward, results: Sequence[Result]) -> Joint:
    input_count, functional = len(forward.inputs), functional_forward(forward, results)
    graph, forward_length = functional.graph, len(forward.aten.nodes)
    roots = [(r.tensor, value.meta) for r, value in zip(results, graph.outputs, strict=True) if r.differentiable]
    tangents = [forward.new_input(meta) for _, meta in roots]
    for node in forward.aten.inputs[input_count:]:
        functional.add_input(node)
    writes = [x._memory.writes for x in forward.inputs if isinstance(x, StandIn)]
    targets = _targets(forward)
    reached = _reached_from([tensor for tensor, _ in roots])
    gradients = _run_backward(forward, targets, [tensor for tensor, _ in roots], tangents)
    if writes != [x._memory.writes for x in forward.inputs if isinstance(x, StandIn)]:
        raise Unsupported("the backward writes to an input")

    kept = {
        base_of(x)
        for node in forward.aten.nodes[forward_length:]
        for x in node.operands
        if isinstance(x.meta, TensorMeta)
    }
    kept &= {*forward.aten.nodes[:forward_length], *forward.aten.inputs[:input_count]}
    for node in forward.aten.nodes[forward_length:]:
        functional.feed(node)
    graph.origin = UNKNOWN_ORIGIN._replace(backward=True)
    for node, gradient in zip(forward.aten.inputs, gradients, strict=False):
        # With the input's own strides, autograd can keep the gradient instead of copying it.
        value = None if gradient is None else functional.read(gradient._node)
        graph.outputs.append(
            value and _densely(functional, value, layouts.preserved(node.meta.shape, node.meta.strides))
        )
    return Joint(
        graph.remove_dead_nodes(),
        input_count,
        len(results),
        frozenset(position for position, node in enumerate(forward.aten.inputs) if node in kept),
        frozenset(
            position
            for position, result in enumerate(results)
            if base_of(result.node) in kept and result.kind != "input"
        ),
        sum(hint(node.meta.numel) * node.meta.dtype.itemsize for node in kept if node.target),
        [reached.get(id(targets.get(position)), set()) for position in range(input_count)],
    )


def _reached_from(roots: Sequence[StandIn]) -> dict[int, set[int]]:
    """For each leaf of the autograd graph, by its id, the positions of the roots that lead to it."""
    reached: dict[int, set[int]] = {}
    for position, root in enumerate(roots):
        pending, seen = [root.grad_fn], set()
        while pending:
            if (function := pending.pop()) is not None and function not in seen:
                seen.add(function)
                pending += [following for following, _ in function.next_functions]
        for leaf in (root, *[function.variable for function in seen if hasattr(function, "variable")]):
            reached.setdefault(id(leaf), set()).add(position)
    return reached


def _targets(forward: Forward) -> dict[int, Any]:
    """The leaves to differentiate with respect to, by their position among the inputs."""
    return {
        position: history.next_functions[0][0].variable if history else tensor
        for position, (tensor, history) in enumerate(zip(forward.inputs, forward.histories, strict=True))
        if isinstance(tensor, StandIn) and (history or (tensor.requires_grad and tensor.is_leaf))
    }


def _run_backward(
    forward: Forward, targets: dict[int, Any], roots: Sequence[StandIn], tangents: Sequence[StandIn]
) -> list[Any]:
    forward.aten.origin = UNKNOWN_ORIGIN._replace(backward=True)
    _label_backward_nodes(forward, roots)
    with forward.tracer, torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
        # `torch.autograd.grad` would import sympy to check the shapes.
        try:
            found = torch.autograd.Variable._execution_engine.run_backward(
                tuple(roots),
                tuple(tangents),
                False,
                False,
                tuple(targets.values()),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        except (RuntimeError, Unsupported) as error:  # eager would fail too, but only if this backward is ever run
            raise Unsupported(f"its backward fails: {error}").at(forward.aten.origin) from error
    gradients = dict(zip(targets, found, strict=True))
    return [gradients.get(position) for position in range(len(forward.inputs))]


def _label_backward_nodes(forward: Forward, roots: Sequence[StandIn]) -> None:
    """Gives the backward's operators the line of the forward call that they differentiate."""
    pending = [(root.grad_fn, UNKNOWN_ORIGIN) for root in roots]
    seen = set()
    while pending:
        function, origin = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            # A call may make several nodes, of which only the last is known by its result.
            origin = (forward.origins.get(function) or origin)._replace(backward=True, checkpoint=0)
            pending += [(following, origin) for following, _ in function.next_functions]
            function.register_prehook(lambda _, origin=origin: setattr(forward.aten, "origin", origin))
