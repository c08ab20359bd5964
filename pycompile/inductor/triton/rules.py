"""The lowerings of the Triton target alone: products, mostly by ATen, padding and scans."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.simplify import Scalar
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.contractions import call_library, for_blas
from pycompile.inductor.lowering.rules import converted, elementwise, padded
from pycompile.inductor.target import Rule
from pycompile.inductor.tensor_cores import padding
from pycompile.inductor.triton import decoding, library, matmul, narrow
from pycompile.inductor.triton.attention import PROJECTIONS, attention, operand_of_call
from pycompile.inductor.triton.convolution import convolution, weight_gradient
from pycompile.inductor.triton.flex import flex_attention
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.symbolic.expr import Size
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH


def matrix_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    if contractions.suits_loops(node, can_stream=True):
        return contractions.as_loops(ctx, node)
    if library.suits_interleaving(ctx, node):
        return library.interleaved_product(ctx, node, a, b)
    choices = narrow.ways(ctx, node, a, b) or matmul.ways(ctx, node, lambda: library.product(ctx, node, a, b))
    return contractions.choose(ctx, node, choices)


def biased_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy, bias: Lazy) -> Lazy:
    def by_library() -> Lazy:
        if padding(node, b.meta.shape[1]):
            return with_bias(library.product(ctx, node, a, b))
        operands = Pinned(ctx.strided(bias)), for_blas(ctx, a), for_blas(ctx, b)
        return call_library(ctx, node.tensor, torch.addmm, None, *operands)

    def with_bias(product: Lazy) -> Lazy:
        dtype = product.meta.dtype
        row = converted(bias, dtype)
        total = Lazy(
            product.meta, lambda i: simplify.apply(ops.add, dtype, product.at(i), row.at(i[1:])), [product, row]
        )
        return converted(ctx.program.realize(converted(total, a.meta.dtype)), dtype)  # as the library leaves it

    if library.suits_interleaving(ctx, node):
        return library.interleaved_product(ctx, node, a, b, bias)
    if streamed := narrow.ways(ctx, node, a, b):
        return with_bias(contractions.choose(ctx, node, streamed))
    return contractions.choose(ctx, node, matmul.ways(ctx, node, by_library, with_bias))


def pad(ctx: Lowering, node: Node, x: Lazy, margins: Sequence[tuple[Size, Size]], value: Scalar) -> Lazy:
    """Triton loads whole vectors through a remainder, but not through a clamp. The gradient of a slice is padded so."""
    sizes = (*x.meta.shape[-1:], *margins[-1]) if margins else ()
    is_whole = all(isinstance(size, int) and size % GPU_VECTOR_LENGTH == 0 for size in sizes)
    return padded(x, margins, value, wraps=is_whole and any(sizes[1:]) and sizes[0] != 0)


def scan(ctx: Lowering, node: Node, x: Lazy, dim: int) -> Lazy:
    ctx.left_to_aten.add(node)
    operand = Pinned(ctx.in_order(x, range(x.meta.ndim)))
    return ctx.call_for_tensor(prim_of(node).impl, (operand, dim), node.tensor)


RULES: dict[object, Rule] = {
    ops.matmul: matrix_product,
    ops.biased_matmul: biased_product,
    ops.gelu_matmul: library.gelu_product,
    ops.convolution: convolution,
    ops.weight_gradient: weight_gradient,
    ops.flex_attention: flex_attention,
    ops.pad: pad,
    ops.require_strides: operand_of_call,
    ops.squared_deviation: elementwise,
    Kind.SCAN: scan,
    **dict.fromkeys(PROJECTIONS, attention),
}
RULES |= {op: functools.partial(decoding.few_queries_or, RULES.get(op)) for op in decoding.ATTENTIONS}
