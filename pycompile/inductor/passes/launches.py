"""Lets users' Triton kernels write straight into the inputs that they update, as into a KV cache."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence

from pycompile.graph import Graph, Node
from pycompile.graph.convention import InputUpdate
from pycompile.graph.triton_launch import FunctionalLaunch
from pycompile.inductor.ir.buffers import BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call
from pycompile.inductor.passes.failures import may_fail
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at


def _without_layouts(node: Node) -> Node:
    while node.target in (ops.unalias, ops.require_strides):
        node = node.operand(0)
    return node


def _writers(value: Node, start: Node) -> list[tuple[Node, int]]:
    """If launches alone have made the value of the start: each, with the number of that memory among its own."""
    writers = []
    while value is not start:
        launch = value.operand(0).target if value.target is operator.getitem else None
        if not isinstance(launch, FunctionalLaunch):
            return []
        call, number = value.operand(0), launch.written[integer_at(value, 1)]
        memories = call.args[0]
        assert isinstance(memories, list)
        if memories[number] is None:
            return []
        writers.append((call, number))
        value = _without_layouts(memories[number])
    return writers


def with_launches_in_place(graph: Graph, updates: Sequence[InputUpdate]) -> Graph | None:
    """A copy in which launches are marked for that, or None if there are none to mark."""
    if not updates or not any(isinstance(node.target, FunctionalLaunch) for node in graph.nodes):
        return None
    result = Graph.of(graph.inputs, graph.nodes, graph.outputs)
    is_marked = False
    for place, (update, output) in enumerate(zip(updates, result.outputs, strict=False)):
        assert isinstance(output, Node)
        for call, number in _writers(_without_layouts(output), result.inputs[update.position]):
            assert isinstance(call.target, FunctionalLaunch)
            call.target = dataclasses.replace(call.target, in_place=(*call.target.in_place, number))
            result.outputs[place] = _without_layouts(output)
            is_marked = True
    return result.remove_dead_nodes() if is_marked else None


def may_fail_after_writes(program: Program) -> bool:
    """Nothing could undo a launch's writes. Fusion can move a kernel past one, but not a call."""
    from_first_write = itertools.dropwhile(
        lambda step: all(buffer.kind is not BufferKind.INPUT for buffer in step.writes()), program.steps
    )
    kernels = [step for step in program.steps if not isinstance(step, Call)]
    return any(map(may_fail, (*kernels, *from_first_write)))
