"""The pass from a functional ATen graph to primitives. What has no decomposition stays one ATen call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves, map_nodes
from pycompile.graph.assumptions import add_checks
from pycompile.graph.custom_operators import Recorded
from pycompile.graph.ir import hashable, is_custom_operator
from pycompile.prims import decompositions, ops  # noqa: F401  (importing the decompositions registers them)
from pycompile.prims.checks import checks_among, keep_checks
from pycompile.prims.core import DTYPES, Declined, Prim, Value, building, map_values, require
from pycompile.prims.decompositions.helpers import aten
from pycompile.prims.decompositions.writes import WRITE_BACK, write_back
from pycompile.prims.registry import DECOMPOSITIONS, Decomposition, tensors_in
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import same_shape

# Besides elementwise operators, these let tensors on a GPU meet some on the CPU.
MIXES_DEVICES = (aten.index.Tensor, aten.index_put.default, aten._index_put_impl.default)


def find_decomposition(target: Any, tensors: list[TensorMeta]) -> Decomposition | None:
    if target is write_back:  # the one call that is no operator of ATen's
        return WRITE_BACK
    entry = DECOMPOSITIONS.get(target) if all(x.dtype in DTYPES for x in tensors) else None
    is_mixed = len({x.device for x in tensors}) > 1
    return entry if entry and (not is_mixed or entry.pointwise or target in MIXES_DEVICES) else None


def _moved(graph: Graph, value: Any, device: torch.device) -> Any:
    if not isinstance(value, Value) or value.device == device:
        return value
    if value.node.target is ops.full:
        return ops.full(*value.node.args[:3], device)
    meta, dense = value.meta.like(value.shape), ops.require_strides(value, value.meta.like(value.shape).strides)
    return Value(graph.add(aten._to_copy.default, (dense.node,), {"device": device}, meta._replace(device=device)))


def _as_promised(lowered: Any, node: Node) -> Any:
    """A dry run may have shown results that the decomposition does not give."""
    for value, meta in zip(leaves(lowered), leaves(node.meta), strict=True):
        require(meta is None or (value and value.dtype == meta.dtype and same_shape(value.shape, meta.shape)))
    return lowered


def decompose(graph: Graph, eager_random: bool = False) -> Graph:
    result = Graph()
    values: dict[Node, Any] = {}
    checks: list[Node] = []

    def wrap(node: Any) -> Any:
        return Value(node) if isinstance(node, Node) and isinstance(node.meta, TensorMeta) else node

    def fetch(node: Node) -> Any:
        """With eager's metadata, for the few decompositions that depend on strides."""
        value = values[node]
        return Value(value.node, node.meta) if isinstance(value, Value) else value

    def pinned(node: Node) -> Any:
        value = values[node]
        return ops.require_strides(value, node.meta.strides).node if isinstance(value, Value) else value

    def as_output(node: Node) -> Any:
        """`unalias` keeps an output from being an input or another output, once copies have been optimised away."""
        is_input = node.target is None or node.target is write_back
        return values[node] if is_input or not isinstance(values[node], Value) else ops.unalias(wrap(pinned(node)))

    def lower(node: Node) -> Any:
        if node.target is operator.getitem:
            return values[node.args[0]][node.args[1]]
        entry = find_decomposition(node.target, tensors_in([node.meta, [x.meta for x in node.operands]]))
        if entry is not None and not (eager_random and node.has_effect):
            if isinstance(node.meta, TensorMeta) and 0 in node.meta.shape and not node.has_effect:
                return ops.full(node.meta.shape, 0, node.meta.dtype, node.meta.device)
            args, start = (node.meta.dtype, *node.args) if entry.pointwise else node.args, len(result.nodes)
            try:
                args, kwargs = map_nodes(fetch, (args, node.kwargs))
                if isinstance(node.meta, TensorMeta):
                    args = map_leaves(lambda x: _moved(result, x, node.meta.device), args)
                lowered = entry.function(*args, **kwargs)
                return ops.broadcast_to(lowered, node.meta.shape) if entry.pointwise else _as_promised(lowered, node)
            except Declined:
                del result.nodes[start:]
        args, kwargs = map_leaves(lambda x: float(x) if isinstance(x, SymbolicFloat) else x, (node.args, node.kwargs))
        target = Recorded(node.target) if is_custom_operator(node.target) else node.target
        call = result.add(target, map_nodes(pinned, args), map_nodes(pinned, kwargs), node.meta)
        return map_leaves(wrap, result.unpack(call))

    with building(result):
        for node in graph.inputs:
            values[node] = wrap(result.add_input(node.meta))
        for node in graph.nodes:
            result.provenance = node.provenance
            start, values[node] = len(result.nodes), lower(node)
            later = result.nodes[start:]
            del result.nodes[start:]
            add_checks(result)
            result.nodes += later
            if node.may_fail:
                checks += checks_among(later)
        own = {node: as_output(node) for node in dict.fromkeys(leaves(graph.outputs)) if isinstance(node, Node)}
        result.outputs = map_values(lambda value: value.node, map_nodes(own.__getitem__, graph.outputs))
    result.overwrites = graph.overwrites
    return eliminate_common_subexpressions(keep_checks(result, checks).remove_dead_nodes())


def run_prim(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For the graph interpreter."""
    return (node.target.impl if isinstance(node.target, Prim) else node.target)(*args, **kwargs)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Computes equal primitives once."""
    first: dict[Any, Node] = {}
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        node.args, node.kwargs = map_nodes(lambda x: twins.get(x, x), (node.args, node.kwargs))
        if isinstance(node.target, Prim) and node.target not in (ops.unalias, ops.constant, ops.seed):
            twins[node] = first.setdefault((node.target, hashable(node.args)), node)
    graph.nodes = [node for node in graph.nodes if twins.get(node, node) is node]
    graph.outputs = map_nodes(lambda x: twins.get(x, x), graph.outputs)
    return graph
