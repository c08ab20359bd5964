"""The C++ target for code that runs without torch. What it would leave to ATen becomes plain loops, or is refused."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.assumptions import check_size
from pycompile.graph.randomness import draw_seed
from pycompile.inductor.cpp.target import cpp_target
from pycompile.inductor.cpp.templates import quantized
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Op
from pycompile.inductor.ir.lazy import Lazy, Program
from pycompile.inductor.ir.loops import Call
from pycompile.inductor.ir.nested import Repetition
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.contractions import as_loops
from pycompile.inductor.lowering.rules import converted, padded, reduce
from pycompile.inductor.target import Rule, Target
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr

REMEDY = "An exported model has no torch to call. Write it with other operators, or leave it to the caller."


class _NeedsLibrary(Unsupported):
    """No template computes a product. Nothing has been lowered for it yet."""


def choose_without_library(ctx: Lowering, node: Node, names: Sequence[str]) -> str:
    for name in names:
        if name != "library":
            return name
    raise _NeedsLibrary(f"{node.operator.name} needs ATen", REMEDY).at(node.provenance)


def _or_else(rule: Rule, loops: Rule, ctx: Lowering, node: Node, *args: object) -> object:
    try:
        return rule(ctx, node, *args)
    except _NeedsLibrary:
        return loops(ctx, node, *args)


def _convolution_as_loops(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy:
    window = Window._make(options)
    dtype, rank = node.tensor.dtype, node.tensor.ndim
    inputs, outputs = x.meta.shape[1] // window.groups, node.tensor.shape[1] // window.groups
    x, weight = (converted(ctx.for_rereading(node, position), dtype) for position in range(2))
    image = x if window.transposed else padded(x, [(0, 0), (0, 0), *[(size, size) for size in window.padding]], 0)
    image = ctx.program.realize(image, range(rank))

    def term(index: Index) -> Op:
        batch, output, *place = index[:rank]
        channel, *tap = index[rank:]
        source = output // outputs * inputs + channel
        if not window.transposed:
            pixel = [
                i * step + j * gap for i, step, j, gap in zip(place, window.stride, tap, window.dilation, strict=True)
            ]
            return simplify.apply(ops.mul, dtype, image.at((batch, source, *pixel)), weight.at((output, channel, *tap)))
        spread = [
            i + margin - j * gap for i, margin, j, gap in zip(place, window.padding, tap, window.dilation, strict=True)
        ]
        axes = list(zip(spread, window.stride, x.meta.shape[2:], strict=True))
        pixel = [expr.minimum(expr.maximum(at // step, 0), size - 1) for at, step, size in axes]
        value = simplify.apply(
            ops.mul, dtype, image.at((batch, source, *pixel)), weight.at((source, output % outputs, *tap))
        )
        for (at, step, _), nearest in zip(axes, pixel, strict=True):
            lands = simplify.apply(ops.eq, torch.bool, simplify.index(nearest * step), simplify.index(at))
            value = simplify.apply(ops.where, dtype, lands, value, simplify.constant(0, dtype))
        return value

    terms = Lazy(node.tensor.like((*node.tensor.shape, inputs, *weight.meta.shape[2:])), term, [image, weight], 1)
    return reduce(ctx, node, ops.sum, terms, range(rank, terms.meta.ndim))


def _integer_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    return quantized.matrix_product(ctx, node, a, b) or as_loops(ctx, node)


LOOPS: dict[object, Rule] = {
    ops.matmul: lambda ctx, node, a, b: as_loops(ctx, node),
    ops.convolution: _convolution_as_loops,
}


def standalone_target(isa: Host) -> Target:
    """Lower with `choose_without_library`."""
    target = cpp_target(isa)
    rules = {prim: functools.partial(_or_else, target.rules[prim], loops) for prim, loops in LOOPS.items()}
    return dataclasses.replace(target, rules={**target.rules, **rules, ops.integer_matmul: _integer_product})


def nodes_at_any_depth(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.subgraphs.values():
            yield from nodes_at_any_depth(body)


def refuse_calls(graph: Graph, program: Program) -> None:
    for step in program.steps:
        if isinstance(step, Call) and isinstance(step.function, Repetition):
            refuse_calls(graph, step.function.program)
        elif isinstance(step, Call) and step.function not in (draw_seed, check_size, bool):
            if node := next((x for x in nodes_at_any_depth(graph) if x.target is step.function), None):
                raise Unsupported(f"{node.operator} needs ATen", REMEDY).at(node.provenance)
            raise Unsupported(f"{getattr(step.function, '__name__', step.function)} needs ATen", REMEDY)
