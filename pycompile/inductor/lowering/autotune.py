"""`mode="max-autotune"`: times the ways of computing a product, and remembers the winner on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from pycompile.graph import Graph, Node, TensorMeta, map_leaves, map_nodes, nodes_in
from pycompile.graph.ir import filled_like, map_tensors
from pycompile.inductor.ir.lazy import natural_order
from pycompile.inductor.lowering.context import Lowering, Settings
from pycompile.runtime import timing
from pycompile.runtime.cache.store import remembered
from pycompile.symbolic.expr import Expr, hint


def choose(
    compile: Callable[[Graph, Settings], Callable[..., object]], lowering: Lowering, node: Node, names: Sequence[str]
) -> str:
    if len(names) == 1:
        return names[0]
    graph = _alone(lowering, node)
    frozen = [position for position, operand in enumerate(node.operands) if operand in lowering.frozen]
    call = graph.nodes[0]
    arguments = map_nodes(lambda operand: operand.meta, (call.args, call.kwargs))
    device = graph.inputs[0].tensor.device

    def race() -> str:
        inputs = [filled_like(operand.tensor, 0.125) for operand in graph.inputs]
        settings = {name: lowering.settings._replace(choose=_preferring(name), frozen=frozen) for name in names}
        runs = {
            name: functools.partial(compile(_alone(lowering, node), setting), *inputs)
            for name, setting in settings.items()
        }
        return timing.fastest(runs, device)

    winner = remembered((str(node.target), arguments, names, frozen, timing.machine(device)), race)
    return winner if winner in names else names[0]


def _preferring(name: str) -> Callable[[Lowering, Node, Sequence[str]], str]:
    """At the example's sizes, other ways may be on offer than at symbolic ones."""
    return lambda lowering, node, names: name if name in names else names[0]


def _alone(lowering: Lowering, node: Node) -> Graph:
    """A graph of just this node, at the example sizes, with its operands laid out as they will be."""
    graph = Graph()

    def example_input(operand: Node) -> Node:
        return graph.add_input(_at_example_sizes(_stored(lowering, operand)))

    assert node.target is not None
    concrete = map_leaves(lambda leaf: hint(leaf) if isinstance(leaf, Expr) else leaf, (node.args, node.kwargs))
    args, kwargs = map_nodes(example_input, concrete)
    call = graph.add(node.target, args, kwargs, map_tensors(_at_example_sizes, node.meta))
    graph.outputs = [*nodes_in(graph.unpack(call))]
    return graph


def _at_example_sizes(meta: TensorMeta) -> TensorMeta:
    return meta._replace(shape=tuple(map(hint, meta.shape)), strides=tuple(map(hint, meta.strides)), offset=0)


def _stored(lowering: Lowering, node: Node) -> TensorMeta:
    value = lowering.tensor(node)
    view = value.in_memory()
    return (
        view.meta
        if view
        else value.meta.like(value.meta.shape, order=lowering.wanted.get(node) or natural_order(value))
    )
