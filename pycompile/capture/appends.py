"""Finds the inputs that a frame replaces with a concatenation of themselves and more, as it does a KV cache.

Such an input is *donated*: the graph may append to it in place, if the guards find no other reference to it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

import torch

from pycompile.capture.attempts import Captured
from pycompile.capture.guards.sources import SourceKind
from pycompile.graph import Graph, Node, nodes_in
from pycompile.runtime.extension import _C
from pycompile.tracing.standin import StandIn

CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)


def with_donations(captured: Captured) -> Captured:
    """The outcome of a trace, with its donated inputs marked and fetched through the check of their references."""
    t = captured.trace
    graph = t.recorder.graph
    concatenations = _sole_concatenations(graph)
    if not concatenations:
        return captured
    outputs = [t.recorder.stand_ins.get(node) for node in nodes_in(graph.outputs)]
    sharers = Counter(output._memory for output in outputs if output is not None)
    inputs = list(captured.inputs)
    donated = []
    for position, (node, (source, real)) in enumerate(zip(graph.inputs, captured.inputs, strict=True)):
        if node not in concatenations or source in captured.builder.parameters or not _is_plain(real):
            continue
        new = t.heap.replacement(source)
        if type(new) is not StandIn or new._node is not concatenations[node] or new.requires_grad:
            continue
        if sharers[new._memory] == 1 and not new._memory.writes:  # so no view counts on eager's strides
            donated.append(position)
            inputs[position] = t.guards.source(SourceKind.CALL, source, operand=_C.donated), real
            t.inputs.dynamism.appended.add(source.name)
    return dataclasses.replace(captured, inputs=inputs, donated=tuple(donated))


def _is_plain(real: object) -> bool:
    return type(real) is torch.Tensor and real.is_cpu and not real.requires_grad


def _sole_concatenations(graph: Graph) -> dict[Node, Node]:
    """For each input that is used only as the first piece of one concatenation, that concatenation."""
    calls = [node for node in graph.nodes if any(node.target is function for function in CONCATENATIONS)]
    firsts = {call.operands[0]: call for call in calls if call.operands[0].target is None}
    uses = Counter(x for node in graph.nodes for x in node.operands) if firsts else Counter()
    return {node: call for node, call in firsts.items() if uses[node] == 1}
