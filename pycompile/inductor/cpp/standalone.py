"""The C++ target for code that runs without torch, and so can leave nothing to ATen."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.assumptions import check_size
from pycompile.graph.randomness import draw_seed
from pycompile.inductor.cpp.target import cpp_target
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.target import Target
from pycompile.runtime.cpu.isa import Host

REMEDY = "An exported model has no torch to call. Write it with other operators, or leave it to the caller."


def standalone_target(isa: Host) -> Target:
    return cpp_target(isa)


def choose_without_library(ctx: Lowering, node: Node, names: Sequence[str]) -> str:
    for name in names:
        if name != "library":
            return name
    raise Unsupported(f"this {node.operator.name} needs ATen", REMEDY).at(node.provenance)


def refuse_calls(graph: Graph, program: Program) -> None:
    for step in program.steps:
        if isinstance(step, Call) and step.function not in (draw_seed, check_size):
            node = next((x for x in graph.nodes if x.target is step.function), None)
            if node:
                raise Unsupported(f"{node.operator} needs ATen", REMEDY).at(node.provenance)
            raise Unsupported(f"{step.function.__name__} needs ATen", REMEDY)
