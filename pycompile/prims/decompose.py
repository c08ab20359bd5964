"""The pass from a functional ATen graph to primitives. What has no decomposition stays one ATen call."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import torch
from torch._ops import OpOverload

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves, map_nodes, nodes_in
from pycompile.graph.assumptions import add_checks
from pycompile.graph.custom_operators import recorded
from pycompile.graph.ir import Argument, hashable, is_custom_operator, is_sequence
from pycompile.graph.nested import Nested
from pycompile.graph.regions import Region
from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims import decompositions, ops  # noqa: F401  (importing the decompositions registers them)
from pycompile.prims.alignment import ALIGNED_OPERANDS, with_aligned_rows
from pycompile.prims.arguments import integer_at
from pycompile.prims.checks import checks_among, keep_checks
from pycompile.prims.core import ELEMENTS, Declined, Prim, Value, building, map_values, require
from pycompile.prims.decompositions.helpers import aten, on_device
from pycompile.prims.decompositions.indexing import INDEX_DTYPES
from pycompile.prims.decompositions.writes import WRITE_BACK, write_back
from pycompile.prims.registry import COMPLEX_DECOMPOSITIONS, DECOMPOSITIONS, Decomposition, Table, tensors_in
from pycompile.prims.tables import with_lookups
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import same_shape

# Besides elementwise operators, these let tensors on a GPU meet some on the CPU. The first copy their indices there.
INDEXING = (aten.index.Tensor, aten.index_put.default, aten._index_put_impl.default)
MIXES_DEVICES = (*INDEXING, aten.fill.Tensor, aten.index_fill.int_Tensor, aten.copy.default)


def _mixes_devices(target: OpOverload | StridedDraw) -> bool:
    """Those that make a tensor like another, `_to_copy` among them, may also be asked for another device."""
    names = [argument.name for argument in target._schema.arguments] if isinstance(target, OpOverload) else []
    return target in MIXES_DEVICES or (names[:1] == ["self"] and "device" in names)


def find_decomposition(target: object, tensors: list[TensorMeta], more: Table | None = None) -> Decomposition | None:
    """The decomposition of a call that takes and gives these tensors, if there is one."""
    if target is write_back:  # the one call that is no operator of ATen's
        return WRITE_BACK
    if not isinstance(target, (OpOverload, StridedDraw)) or any(x.dtype not in ELEMENTS for x in tensors):
        return None
    is_mixed = len({x.device for x in tensors}) > 1
    if any(x.dtype.is_complex for x in tensors):
        return None if is_mixed else COMPLEX_DECOMPOSITIONS.get(target)
    entry = (more or {}).get(target) or DECOMPOSITIONS.get(target)
    return entry if entry and (not is_mixed or entry.pointwise or _mixes_devices(target)) else None


def _as_value(node: Node) -> Value | Node:
    return Value(node) if isinstance(node.meta, TensorMeta) else node


def _moved(graph: Graph, value: Value, device: torch.device) -> Value:
    """The tensor on the device, to which ATen copies it if need be."""
    with contextlib.suppress(Declined):
        return on_device(value, device)
    require(value.device.type == "cpu")
    meta = value.meta.like(value.shape)
    dense = ops.require_strides(value, meta.strides)
    return Value(graph.add(aten._to_copy.default, (dense.node,), {"device": device}, meta._replace(device=device)))


def _require_promised(results: object, node: Node) -> None:
    """Declines unless the results have the node's shapes and dtypes, which may have come from a dry run."""
    for value, meta in zip(leaves(results), leaves(node.meta), strict=True):
        if isinstance(meta, TensorMeta):
            require(isinstance(value, Value) and value.dtype == meta.dtype and same_shape(value.shape, meta.shape))
        else:
            require(meta is None)


def _checks_indices(node: Node) -> bool:
    operands = [x.meta for x in node.operands if isinstance(x.meta, TensorMeta)]
    return node.may_fail and any(x.dtype in INDEX_DTYPES and 0 not in x.shape for x in operands)


def _is_written_by_region(node: Node) -> bool:
    """Whether the node is the new version of an input that a region has written to in place."""
    region = node.operand(0).target if node.target is operator.getitem else None
    return isinstance(region, Region) and region.body.output_nodes[integer_at(node, 1)].target is ops.write


class _Decomposer:
    """The graph of primitives so far, and what each node of the ATen graph has become in it."""

    def __init__(self, eager_random: bool, more: Table | None) -> None:
        self.more = more
        self.eager_random = eager_random
        self.graph = Graph()
        self.values: dict[Node, object] = {}  # a `Value` for a tensor, and a tuple for several results
        self.checks: list[Node] = []

    def add(self, node: Node) -> None:
        """Adds the node's primitives, after the checks of the sizes that its decomposition has assumed."""
        nodes = self.graph.nodes
        self.graph.provenance = node.provenance
        start = len(nodes)
        self.values[node] = self._translate(node)
        added = nodes[start:]
        del nodes[start:]
        add_checks(self.graph)
        nodes.extend(added)
        if node.may_fail:
            self.checks += checks_among(added)

    def output(self, node: Node) -> object:
        """`unalias` keeps an output from being an input or another output, once copies have been optimised away."""
        value = self.values[node]
        is_input = node.target is None or node.target is write_back or _is_written_by_region(node)
        if is_input or not isinstance(value, Value):
            return value
        return ops.unalias(ops.require_strides(value, node.tensor.strides))

    def _translate(self, node: Node) -> object:
        if node.target is operator.getitem:
            results = self.values[node.operand(0)]
            assert is_sequence(results)
            return results[integer_at(node, 1)]
        if isinstance(node.target, Nested):
            return self._as_nested(node, node.target)
        if isinstance(node.target, Region):
            return self._as_region(node, node.target)
        entry = find_decomposition(node.target, tensors_in([node.meta, [x.meta for x in node.operands]]), self.more)
        if entry is not None and not (self.eager_random and node.has_effect):
            start = len(self.graph.nodes)
            try:
                return self._decomposed(node, entry)
            except Declined:
                del self.graph.nodes[start:]
        return self._as_aten_call(node)

    def _decomposed(self, node: Node, entry: Decomposition) -> object:
        meta = node.meta
        if isinstance(meta, TensorMeta) and 0 in meta.shape and not node.has_effect:
            require(entry.pointwise or not _checks_indices(node))  # whether eager still does varies by operator
            return ops.full(meta.shape, 0, meta.dtype, meta.device)
        args, kwargs = map_nodes(self._with_eager_meta, (node.args, node.kwargs))

        def moved(operands: object) -> Any:
            return map_values(lambda value: _moved(self.graph, value, node.tensor.device), operands)

        if node.target in INDEXING:
            args = (args[0], moved(args[1]), *args[2:])
        if entry.pointwise:
            result = entry.function(node.tensor.dtype, *moved(args), **kwargs)
            assert isinstance(result, Value)
            return ops.broadcast_to(result, node.tensor.shape)
        results = entry.function(*args, **kwargs)
        _require_promised(results, node)
        return results

    def _as_nested(self, node: Node, op: Nested) -> object:
        """The back end lays out the operands and results of a loop or a branch."""
        op = op.with_bodies(lambda body: decompose(body, self.eager_random, self.more, is_body=True))
        args = map_values(lambda value: value.node, map_nodes(self.values.__getitem__, node.args))
        call = self.graph.add(dataclasses.replace(with_lookups(op), call=run_prim), args, None, node.meta)
        return map_nodes(_as_value, self.graph.unpack(call))

    def _as_region(self, node: Node, region: Region) -> object:
        """Its body is in primitives already. A result that is only an operand handed on becomes that operand."""
        args = map_nodes(lambda x: cast(Value, self.values[x]).node, node.args)
        operands = dict(zip(region.body.inputs, args, strict=True))
        picks = nodes_in(self.graph.unpack(self.graph.add(region, args, None, node.meta)))
        results = [operands.get(output, pick) for output, pick in zip(region.body.output_nodes, picks, strict=True)]
        return map_nodes(Value, results)

    def _as_aten_call(self, node: Node) -> object:
        assert node.target is not None
        target = recorded(node) if is_custom_operator(node.target) else node.target
        arguments = map_leaves(lambda x: float(x) if isinstance(x, SymbolicFloat) else x, (node.args, node.kwargs))
        args, kwargs = map_nodes(self._with_eager_strides, arguments)
        if (at := ALIGNED_OPERANDS.get(node.target)) and isinstance(mask := node.args[at], Node):
            args = (*args[:at], with_aligned_rows(cast(Value, self.values[mask]), mask.tensor).node, *args[at + 1 :])
        return map_nodes(_as_value, self.graph.unpack(self.graph.add(target, args, kwargs, node.meta)))

    def _with_eager_meta(self, node: Node) -> object:
        """An operand of a decomposition. A few of them depend on the strides that it has in eager."""
        value = self.values[node]
        return Value(value.node, node.tensor) if isinstance(value, Value) else value

    def _with_eager_strides(self, node: Node) -> Argument:
        """An operand of an ATen call."""
        value = self.values[node]
        if isinstance(value, Value):
            return ops.require_strides(value, node.tensor.strides).node
        return cast(Argument, value)  # a number, or the node that gives one


def decompose(graph: Graph, eager_random: bool = False, more: Table | None = None, is_body: bool = False) -> Graph:
    """The graph in primitives. With `eager_random`, random operators stay ATen calls. `more` overrides the table."""
    decomposer = _Decomposer(eager_random, more)
    with building(decomposer.graph) as result:
        for node in graph.inputs:
            decomposer.values[node] = _as_value(result.add_input(node.meta))
        for node in graph.nodes:
            decomposer.add(node)
        output = decomposer.values.__getitem__ if is_body else decomposer.output
        outputs = {x: output(x) for x in dict.fromkeys(leaves(graph.outputs)) if isinstance(x, Node)}
        result.outputs = map_values(lambda value: value.node, map_nodes(outputs.__getitem__, graph.outputs))
    return eliminate_common_subexpressions(keep_checks(result, decomposer.checks).remove_dead_nodes())


def run_prim(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Runs a node of a graph of primitives on real tensors, for the graph interpreter."""
    function = node.target.impl if isinstance(node.target, Prim) else node.operator
    return function(*args, **kwargs)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Computes equal primitives once."""
    first: dict[Hashable, Node] = {}
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        node.args, node.kwargs = map_nodes(lambda x: twins.get(x, x), (node.args, node.kwargs))
        if isinstance(node.target, Prim) and node.target not in (ops.unalias, ops.constant, ops.seed):
            twins[node] = first.setdefault((node.target, hashable(node.args)), node)
    graph.nodes = [node for node in graph.nodes if twins.get(node, node) is node]
    graph.outputs = map_nodes(lambda x: twins.get(x, x), graph.outputs)
    return graph
