"""`flex_attention` by the kernel of `flash.py`, with the user's functions inlined."""

from __future__ import annotations

import functools

import torch

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, inputs_of, rewritten, walk
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import new_axes
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.contractions import flex_attention_by_library
from pycompile.inductor.lowering.rules import reduce
from pycompile.inductor.triton import flash
from pycompile.prims import ops
from pycompile.prims.decompositions.products import VISIBILITY_BLOCK
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size


def flex_attention(
    ctx: Lowering, node: Node, scores: Lazy, products: Lazy, query: Lazy, key: Lazy, value: Lazy, visible: Lazy
) -> Lazy:
    """Nothing then reads `products`, so they are never stored."""

    def score(product: Op, index: Index) -> Op:
        stored = products.at(index)
        return rewritten([scores.at(index)], lambda op: product if op is stored else None)[0]

    if not flash.suits(query.meta, key.meta, value.meta):
        return flex_attention_by_library(ctx, node, scores, products, query, key, value)
    example = score(simplify.constant(0.0, torch.float32), new_axes(scores.meta.shape, "i")[1])
    if any(isinstance(op, Dot) for op in walk([example])):  # a table that is itself a product
        return flex_attention_by_library(ctx, node, scores, products, query, key, value)
    reach = _reach(ctx, node.operand(5), visible, *scores.meta.shape[2:]) if inputs_of(example, ops.where) else None
    key, value = (Pinned(ctx.with_unit_stride(x, [3], range(4))) for x in (key, value))
    return flash.attend(ctx, node, node.tensor, flash.Operands(query, key, value, score, reach))


def _reach(ctx: Lowering, node: Node, visible: Lazy, queries: Size, keys: Size) -> tuple[Lazy, Lazy]:
    """As `flash.Operands` has it, in whole blocks. Hidden ones between visible ones are computed."""

    def count(from_first: bool, index: Index) -> Op:
        start = index[3] * VISIBILITY_BLOCK
        counted = keys - start if from_first else expr.minimum(start + VISIBILITY_BLOCK, keys)
        return simplify.apply(ops.where, torch.int64, visible.at(index), simplify.index(counted), simplify.index(0))

    def by_query(from_first: bool) -> Lazy:
        counts = Lazy(visible.meta._replace(dtype=torch.int64), functools.partial(count, from_first), [visible])
        most = ctx.program.realize(reduce(ctx, node, ops.amax, counts, [3]))
        meta = most.meta.like((*most.meta.shape[:2], queries))
        return Lazy(meta, lambda index: most.at((*index[:2], index[2] // VISIBILITY_BLOCK)), [most])

    if (key := (node, queries, keys)) not in ctx.reaches:  # layers share it, but unequal lengths can have equal blocks
        ctx.reaches[key] = by_query(True), by_query(False)
    return ctx.reaches[key]
