"""The lowerings of the Triton target alone: products, mostly by ATen, and scans."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.contractions import call_library, for_blas
from pycompile.inductor.lowering.rules import padded, viewed
from pycompile.inductor.target import Rule
from pycompile.inductor.triton import matmul
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.symbolic.expr import hint

PAD_THRESHOLD = 256  # rows, columns and depth


def _alignment(a: Lazy, b: Lazy) -> tuple[int, int] | None:
    """What to add to the depth and the columns. Tensor cores are several times faster on rows of whole 16 bytes."""
    rows, (depth, columns) = a.meta.shape[-2], b.meta.shape[-2:]
    if a.meta.dtype.itemsize != 2 or not isinstance(depth * columns, int) or a.meta.ndim != 2:
        return None
    margins = -hint(depth) % 8, -hint(columns) % 8
    return margins if any(margins) and min(map(hint, (rows, depth, columns))) >= PAD_THRESHOLD else None


def _aligned_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy, deeper: int, wider: int) -> Lazy:
    a, b = padded(a, [(0, 0), (0, deeper)], 0), padded(b, [(0, deeper), (0, wider)], 0)
    operands = [Pinned(x.in_memory() or ctx.in_order(x, natural_order(x))) for x in (a, b)]
    result = call_library(ctx, node.tensor.like((a.meta.shape[0], b.meta.shape[1])), torch.mm, None, *operands)
    return viewed(result, ops.narrow, 1, 0, node.tensor.shape[1], 1)


def _lone_bias(ctx: Lowering, node: Node) -> tuple[Node, Node] | None:
    """The addition of a bias, and the bias, if no kernel follows that would add it for free."""
    [addition, *others] = ctx.users[node] or [node]
    if others or addition.target is not ops.add or node.tensor.ndim != 2 or node in ctx.outputs:
        return None
    bias = addition.operand(1 if addition.operand(0) is node else 0)
    if bias.target is not ops.expand:
        return None
    bias = bias.operand(0).operand(0) if bias.operand(0).target is ops.convert else bias.operand(0)
    fits = bias in ctx.values and bias.tensor.shape == node.tensor.shape[1:]
    fits = fits and bias.tensor.dtype == node.operand(0).tensor.dtype
    rounded = next((user for user in ctx.users[addition] if user.target is ops.convert), addition)
    is_wide = rounded is addition and bias.tensor.dtype != node.tensor.dtype
    return (addition, bias) if fits and not is_wide and ctx.ends_up_stored(rounded) else None


def _matmul_by_library(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    if margins := _alignment(a, b):
        return _aligned_product(ctx, node, a, b, *margins)
    if found := _lone_bias(ctx, node):
        addition, bias = found
        operands = Pinned(ctx.strided(ctx.tensor(bias))), for_blas(ctx, a), for_blas(ctx, b)
        ctx.values[addition] = call_library(ctx, node.tensor, torch.addmm, None, *operands)
        return ctx.tensor(addition)
    return contractions.matmul_by_library(ctx, node, a, b)


def matrix_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    if contractions.suits_loops(node, can_stream=True):
        return contractions.as_loops(ctx, node)
    library: Callable[[], Lazy] = functools.partial(_matmul_by_library, ctx, node, a, b)
    return contractions.choose(ctx, node, {"library": library, **matmul.ways(ctx, node, a, b)})


def scan(ctx: Lowering, node: Node, x: Lazy, dim: int) -> Lazy:
    ctx.left_to_aten.add(node)
    operand = Pinned(ctx.in_order(x, range(x.meta.ndim)))
    return ctx.call_for_tensor(prim_of(node).impl, (operand, dim), node.tensor)


RULES: dict[object, Rule] = {
    ops.matmul: matrix_product,
    ops.convolution: contractions.convolution_by_library,
    ops.weight_gradient: contractions.weight_gradient_by_library,
    ops.flex_attention: contractions.flex_attention_by_library,
    Kind.SCAN: scan,
}
