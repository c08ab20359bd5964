"""The lowerings of the C++ target alone: scans, and products by way of `products.py`."""

from __future__ import annotations

import torch

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Running
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Kernel, Nest, Store, new_axes
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, viewed
from pycompile.inductor.target import Rule
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.prims.core import INEXACT
from pycompile.prims.decompositions.helpers import aten


def scan(ctx: Lowering, node: Node, x: Lazy, dim: int) -> Lazy:
    """Each element is combined with the result before it. As in eager, floats are accumulated in float64."""
    wide = converted(x, torch.promote_types(x.meta.dtype, torch.float64 if x.meta.dtype in INEXACT else torch.int64))
    loops, index = new_axes(x.meta.shape, "j")
    if loops and loops[-1].expr == index[dim] and not x.meta.dtype.is_complex:  # the total stays in a register
        result = Buffer(node.tensor)
        total = Running(wide.meta.dtype, prim_of(node), wide.at(index), index[dim])
        store = Store(result, result.address(index), simplify.apply(ops.convert, x.meta.dtype, total))
        nest = Nest(tuple(loops), 0, (store,), None, tuple(x.origins))
        ctx.program.steps.append(Kernel(None, (nest,), loops[0] if len(loops) > 1 else None))
        return Lazy.of(result)
    buffer = Buffer(wide.meta.like(ops.replaced(x.meta.shape, dim, x.meta.shape[dim] + 1)))  # the first is never used
    dtype = wide.meta.dtype
    before = Lazy.of(buffer).at(index)
    place = ops.replaced(index, dim, index[dim] + 1)
    is_first = simplify.apply(ops.le, torch.bool, simplify.index(index[dim]), simplify.index(0))
    combined = simplify.apply(prim_of(node).combiner, dtype, before, wide.at(index))
    store = Store(buffer, buffer.address(place), simplify.apply(ops.where, dtype, is_first, wide.at(index), combined))
    apart = [loop for loop in loops if loop.expr != index[dim]]
    vector = len(loops) - 1 if apart and apart[-1] is loops[-1] else None
    nest = Nest(tuple(loops), 0, (store,), vector, tuple(x.origins))
    ctx.program.steps.append(Kernel(None, (nest,), apart[0] if apart else None))
    return converted(viewed(Lazy.of(buffer), ops.narrow, dim, 1, x.meta.shape[dim], 1), x.meta.dtype)


def _product(ctx: Lowering, node: Node, *args: object, **kwargs: object) -> object:
    from pycompile.inductor.cpp import products  # late, to shorten the cold start of other graphs

    return products.RULES[node.target](ctx, node, *args, **kwargs)


PRODUCTS = (
    *(ops.matmul, ops.integer_matmul, ops.convolution, ops.weight_gradient, ops.flex_attention),
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
RULES: dict[object, Rule] = {Kind.SCAN: scan, **dict.fromkeys(PRODUCTS, _product)}
