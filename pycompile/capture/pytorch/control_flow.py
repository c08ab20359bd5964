"""`torch.cond` and `torch.while_loop`. Each becomes a nested plan if it can, and otherwise a segment of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from pycompile.capture.interpreter.rolled import Site
from pycompile.capture.interpreter.subgraphs import can_nest, free_nodes, region, size_arguments, size_inputs
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import TailCall, named_handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, leaves_of, map_leaves, nodes_in
from pycompile.graph.checkpoint import outline_checkpoints
from pycompile.graph.nested import Nested, While, as_boolean
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.scope import same_shape
from pycompile.tracing.bodies import Probe, input_metas
from pycompile.tracing.control_flow import Cond, ControlFlow, WhileLoop
from pycompile.tracing.nested import TracedBranch, TracedWhile
from pycompile.tracing.standin import StandIn

Body = tuple[list[Node], object]  # its nodes and its results
Orders = Sequence[Sequence[int]]
Tensors = Sequence[StandIn]


def _tree(t: Trace, value: Any) -> Any:
    """The value as plain containers of stand-ins and None. Anything else in it is a graph break."""
    value = t.realize(value)
    if type(value) in (tuple, list):
        return type(value)(_tree(t, item) for item in items_of(t, value))
    if type(value) is dict:
        return {key: _tree(t, item) for key, item in mapping_items(t, value)}
    if type(value) is StandIn:
        t.recorder.stand_ins[value._node] = value
    elif value is not None:
        raise Unsupported(f"control flow passes on a {t.type_of(value).__name__}", "Make it a tensor.")
    return value


def _tensors(tree: object) -> list[StandIn]:
    return leaves_of(StandIn, tree)


def _nodes(tree: object) -> list[Node]:
    return nodes_in([tensor._node for tensor in _tensors(tree)])


def _filled(tree: Any, tensors: Iterator[Any]) -> Any:
    return map_leaves(lambda leaf: leaf if leaf is None else next(tensors), tree)


def _structure(tree: object) -> object:
    return map_leaves(lambda leaf: f"{leaf.dtype} {leaf.device}" if isinstance(leaf, StandIn) else leaf, tree)


def _traced(t: Trace, function: Any, args: Sequence[Any]) -> tuple[list[Node], Any]:
    try:
        with region(t, "a function under control flow") as nodes:
            result = _tree(t, t.call(function, *args))
    except Raised as raised:  # perhaps on a path that is never taken
        raise Unsupported(f"a function under control flow raises {raised.exception!r}") from None
    return nodes, result


def _require_alike(a: object, b: object, what: str) -> None:
    pairs = zip(_tensors(a), _tensors(b), strict=False)
    if _structure(a) != _structure(b) or not all(same_shape(x._meta.shape, y._meta.shape) for x, y in pairs):
        raise Unsupported(f"{what} differ in structure, dtype or shape")


def _record(
    t: Trace,
    kind: type[ControlFlow],
    given: Sequence[StandIn],
    leading: Sequence[StandIn],
    bodies: Sequence[Body],
    like: object,
    nest: Callable[[Sequence[Graph], Orders, Sequence[StandIn]], Sequence[StandIn] | None],
) -> Any:
    """Records a control-flow operator whose results resemble `like`. Its bodies know `given` as `leading`."""
    known = _nodes(leading)
    sizes = size_inputs(t)
    ends = [_nodes(results) for _, results in bodies]
    used = [node for (nodes, _), outputs in zip(bodies, ends, strict=True) for node in free_nodes(nodes, outputs)]
    others = [node for node in dict.fromkeys(used) if node not in known]
    graphs = [
        outline_checkpoints([*known, *others, *sizes], nodes, outputs, t.recorder.checkpoints)
        for (nodes, _), outputs in zip(bodies, ends, strict=True)
    ]
    results = [
        (x.dtype, x.device, layouts.order_of(layouts.preserved(x._meta.shape, x._meta.strides))) for x in _tensors(like)
    ]
    tensors = [*given, *map(t.recorder.stand_ins.__getitem__, others)]
    site = Site(t.loops.dynamism, t.stack.frames[-1], t.stack.break_step)
    recorded = {node for nodes, _ in bodies for node in nodes}
    may_nest = t.loops.dynamism.nests and site.may_nest and all(can_nest(t, graph, recorded) for graph in graphs)
    if may_nest and (found := nest(graphs, [order for _, _, order in results], tensors)) is not None:
        t.loops.sites.append(site)
        return _filled(like, iter(found))
    shapes = [[*x.shape] for x in _tensors(like)]
    found = t.recorder.call(kind(graphs, results), [tensors, size_arguments(t), shapes], {})
    return _filled(like, iter(found))


def _is_nestable(op: Nested, tensors: Sequence[StandIn]) -> bool:
    """It also notes whether the operator draws. A backward would run the body again, and draw other numbers."""
    metas = input_metas(op, [x._meta for x in tensors])
    probes = [Probe(body, metas, [False] * len(metas)) for body in op.bodies]
    op.draws = any(probe.draws for probe in probes)
    has_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return all(x.is_self_contained for x in probes) and not (has_gradients and (op.draws or isinstance(op, While)))


def _nested_branch(t: Trace, graphs: Sequence[Graph], orders: Orders, tensors: Sequence[StandIn]) -> Tensors | None:
    op = TracedBranch(bodies=graphs, orders=orders)
    if not _is_nestable(op, tensors):
        return None
    predicate = t.recorder.call(as_boolean, tensors[:1], {})
    return cast(Tensors, t.recorder.call(op, [predicate, tensors, size_arguments(t)], {}))


def _nested_while(
    t: Trace, first_test: Callable[[], object], graphs: Sequence[Graph], orders: Orders, tensors: Sequence[StandIn]
) -> Tensors | None:
    """The body is the step, followed by the test of its results."""
    test, step = graphs
    body = Graph.of(step.inputs, step.nodes, step.outputs)
    new = dict(zip(test.inputs, [*body.output_nodes, *body.inputs[len(orders) :]], strict=True))
    dense = [layouts.is_contiguous(x.tensor.shape, x.tensor.strides) for x in body.output_nodes]
    for node in test.nodes:
        new[node] = body.add_like(node, new.__getitem__)
    body.outputs.append(body.add(as_boolean, [new[test.output_nodes[0]]], None, None))
    op = TracedWhile(bodies=[body], orders=orders, carried=len(orders))
    if not (all(dense) and all(x.is_contiguous() for x in tensors[: op.carried]) and _is_nestable(op, tensors)):
        return None
    goes_on = t.recorder.call(as_boolean, [first_test()], {})
    return cast(Tensors, t.recorder.call(op, [goes_on, tensors, size_arguments(t)], {}))


@named_handler("torch._higher_order_ops.cond", "cond")
def cond(t: Trace, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    pred = t.realize(pred)
    operands = items_of(t, operands)
    if type(pred) is not StandIn:
        return TailCall(true_fn if t.call(bool, pred) else false_fn, operands)
    branches = [_traced(t, function, operands) for function in (true_fn, false_fn)]
    _require_alike(branches[0][1], branches[1][1], "the results of the two branches")
    if pred._meta.numel != 1:
        raise Unsupported("the predicate of torch.cond has several elements")
    return _record(t, Cond, [pred], [pred], branches, branches[0][1], functools.partial(_nested_branch, t))


@named_handler("torch._higher_order_ops.while_loop", "while_loop")
def while_loop(t: Trace, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    start = tuple(_tree(t, carried_inputs))
    carried = [t.recorder.placeholder(x._meta.like(x._meta.shape)) for x in _tensors(start)]
    test, step = (_traced(t, function, _filled(start, iter(carried))) for function in (cond_fn, body_fn))
    if type(test[1]) is not StandIn or test[1]._meta.numel != 1:
        raise Unsupported("the test of while_loop does not give a tensor of one element")
    _require_alike(tuple(_tensors(start)), tuple(_tensors(step[1])), "what while_loop carries in and out")
    nest = functools.partial(_nested_while, t, lambda: t.call(cond_fn, *start))
    return _record(t, WhileLoop, _tensors(start), carried, [test, step], tuple(_tensors(start)), nest)
