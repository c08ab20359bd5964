"""The pass that gives the library's attention less to do. It runs before a graph is cut into forward and backward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from pycompile.graph import Graph, Node
from pycompile.graph.regions import Region, region_of
from pycompile.inductor.attention.backends import prefer_flash
from pycompile.inductor.attention.calls import AttentionCall, calls_in
from pycompile.inductor.attention.heads import group_heads
from pycompile.inductor.attention.masks import Elements, Pattern, pattern_of
from pycompile.prims import ops
from pycompile.prims.alignment import ALIGNED_OPERANDS, before_alignment
from pycompile.prims.checks import checks_among, keep_checks
from pycompile.prims.core import Value, building
from pycompile.symbolic import strides as layouts

Patterns = tuple[Pattern | None, ...]  # one for each call in a graph


def simplify_attention(graph: Graph) -> Graph:
    """Changes the graph of primitives in place."""
    elements = Elements()
    layers = [(node, inner) for node in graph.nodes if (inner := elements.inside(node))]
    specialized = functools.cache(_specialized)
    for node, patterns in [(node, _patterns(region_of(node).body, inner)) for node, inner in layers]:
        if any(patterns):
            node.target = specialized(region_of(node), patterns)
    masked = [call for call in calls_in(graph) if call.mask]
    _use_patterns(graph, _patterns(graph, elements))
    prefer_flash(graph, [call for call in masked if not call.mask])
    group_heads(graph)
    return graph


def _patterns(graph: Graph, elements: Elements) -> Patterns:
    """A mask that is given a gradient stays as it is."""
    calls = calls_in(graph)
    learned = {call.mask for call in calls if call.differentiates_mask}

    def of_call(call: AttentionCall) -> Pattern | None:
        if call.mask is None or call.mask in learned or call.is_causal:
            return None
        scores = (*call.operand("query").tensor.shape[:3], call.operand("key").tensor.shape[2])
        return pattern_of(elements, before_alignment(call.op, call.mask), scores)

    return tuple(map(of_call, calls))


def _specialized(region: Region, patterns: Patterns) -> Region:
    body = Graph.of(region.body.inputs, region.body.nodes, region.body.outputs)
    _use_patterns(body, patterns)
    return dataclasses.replace(region, body=body)


def _use_patterns(graph: Graph, patterns: Patterns) -> None:
    if not any(patterns):
        return
    for call, pattern in zip(calls_in(graph), patterns, strict=True):
        if pattern in (Pattern.ALL, Pattern.CAUSAL):
            call.assign(call.mask_name, None)
        if pattern in (Pattern.CAUSAL, Pattern.WITHIN_CAUSAL):
            call.assign("is_causal", True)
    rows = [call for call, pattern in zip(calls_in(graph), patterns, strict=True) if pattern is Pattern.ONE_ROW]
    _keep_first_rows(graph, {call.node: call for call in rows if call.op not in ALIGNED_OPERANDS})
    # The indices that a dropped mask was computed with are still checked.
    nodes = graph.nodes
    live = set(graph.remove_dead_nodes().nodes)
    graph.nodes = nodes
    lost = checks_among(node for node in nodes if node not in live and not node.provenance.backward)
    keep_checks(graph, lost).remove_dead_nodes()


def _keep_first_rows(graph: Graph, calls: Mapping[Node, AttentionCall]) -> None:
    """Gives each call one row of its mask, which the library broadcasts."""

    @functools.cache
    def first_row(mask: Node) -> Node:
        row = ops.narrow(Value(mask.operand(0)), mask.tensor.ndim - 2, 0, 1, 1)
        return ops.require_strides(row, layouts.dense(row.shape)).node

    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        for node in nodes:
            if (call := calls.get(node)) and call.mask:
                graph.provenance = node.provenance
                call.assign(call.mask_name, first_row(call.mask))
            graph.nodes.append(node)
