"""Turns concatenations onto donated inputs into appends, which write only the new pieces.

An append leaves spare room behind the tensor. Where dimensions come before the one that grows, the room lies between
them, so the result has other strides than eager's. That is accepted only for the operands of products: KV caches.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence

from pycompile.graph import Graph, Node, nodes_in
from pycompile.graph.operators import Kind
from pycompile.graph.regions import Region, region_of
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.passes.rewriter import Rewriter, replace_nodes
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, sizes_at
from pycompile.prims.core import Value
from pycompile.prims.decompositions.helpers import aten
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.scope import depends_on_data

ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def with_appends(graph: Graph, donated: Sequence[int]) -> Graph:
    """The pass. The caller replaces each `donated` input with its concatenation, and does not rely on its strides."""
    if not donated:
        return graph
    usage = Usage(graph)
    inputs = {graph.inputs[position] for position in donated}
    concatenations = [node for node in graph.nodes if node.target is ops.cat and node.operands[0] in inputs]
    outputs = {output: node for node in concatenations if _can_append(usage, node) and (output := _output(usage, node))}
    variants: dict[tuple[Region, frozenset[Node]], Region] = {}
    targets = {}
    for call in (node for node in graph.nodes if isinstance(node.target, Region)):
        if inner := _appends_in(call, usage, inputs, outputs):
            if (key := (region_of(call), frozenset(inner.values()))) not in variants:
                variants[key] = dataclasses.replace(key[0], body=_appending(key[0].body, inner))
            targets[call] = variants[key]
    if targets:
        graph, old = Graph.of(graph.inputs, graph.nodes, graph.outputs), graph
        new = dict(zip(old.nodes, graph.nodes, strict=True))
        outputs = {new[output]: new[value] for output, value in outputs.items()}
        for call, target in targets.items():
            new[call].target = target
    return _appending(graph, outputs)


def _appends_in(call: Node, usage: Usage, donated: Container[Node], outputs: dict[Node, Node]) -> dict[Node, Node]:
    """The outputs of a region's body that can be appends at this call, each with its concatenation.

    `outputs` gains those of the graph around it that they become.
    """
    region = region_of(call)
    operands = dict(zip(region.body.inputs[len(region.symbols) :], call.operands, strict=True))
    found = {}
    for pick in usage.users[call]:
        result = region.body.output_nodes[integer_at(pick, 1)]
        cat = result.operand(0) if result.target is ops.unalias else result
        is_donated = cat.target is ops.cat and operands.get(cat.operands[0]) in donated
        if is_donated and _can_append(_usage_of(region), cat) and (output := _output(usage, pick)):
            found[result] = cat
            outputs[output] = pick
    return found


@functools.lru_cache(maxsize=1)
def _usage_of(region: Region) -> Usage:
    return Usage(region.body)


def _appending(graph: Graph, outputs: Mapping[Node, Node]) -> Graph:
    """With each of `outputs` replaced by the tensor that it shows, and that by an append if it is a concatenation."""
    appends = {node for node in outputs.values() if node.target is ops.cat}

    def replacement(rewriter: Rewriter, node: Node) -> Value | None:
        if node in appends:
            return ops.append([rewriter.value(piece) for piece in nodes_in(node.args[0])], integer_at(node, 1))
        return rewriter.value(outputs[node]) if node in outputs else None

    return replace_nodes(graph, replacement)


def _can_append(usage: Usage, node: Node) -> bool:
    old, *added = nodes_in(node.args[0])
    shape = node.tensor.shape
    if 0 in old.tensor.shape or old in added or any(map(depends_on_data, shape)):
        return False
    return expr.product(shape[: integer_at(node, 1)]) == 1 or _is_multiplied(usage, node)


def _is_multiplied(usage: Usage, node: Node) -> bool:
    """Whether attention or a product reads the tensor, or a view or a cast of it."""
    return any(
        _is_multiplied(usage, user)
        if user.kind is Kind.VIEW or user.target in (ops.require_strides, ops.convert)
        else user.kind is Kind.PRODUCT or user.target is ATTENTION
        for user in usage.users[node]
    )


def _output(usage: Usage, node: Node) -> Node | None:
    """The output that the tensor becomes, if there is just one and eager makes it contiguous."""
    pinned = [user for user in usage.users[node] if user.target is ops.require_strides]
    outputs = [user for x in pinned for user in usage.users[x] if user.target is ops.unalias]
    if len(outputs) != 1:
        return None
    shape = node.tensor.shape
    return outputs[0] if layout.agree(shape, sizes_at(outputs[0].operand(0), 1), layouts.dense(shape)) else None
