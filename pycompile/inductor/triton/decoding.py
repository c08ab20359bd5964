"""A library's attention of a few queries, as in decoding, by the kernel of `flash.py`. No operand is stored for it."""

from __future__ import annotations

import functools
import math
from typing import cast

import torch

from pycompile.graph import Node
from pycompile.graph.attention import HIDING_BIAS
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Op, walk
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import extent
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, reduce
from pycompile.inductor.target import Rule
from pycompile.inductor.triton import flash
from pycompile.prims import ops
from pycompile.prims.decompositions.helpers import aten
from pycompile.symbolic.expr import Symbol, hint, known_le
from pycompile.tracing.schemas import named_arguments

ATTENTIONS = (
    *[getattr(aten, f"_scaled_dot_product_{kind}_attention").default for kind in ("flash", "efficient", "cudnn")],
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
SHORT_CACHE = 128  # keys, which take less time to read than a launch that finds the visible ones

apply = simplify.apply


def few_queries_or(otherwise: Rule | None, ctx: Lowering, node: Node, *args: object, **kwargs: object) -> object:
    """The rule for the forward of a library's attention, of which only the first result may be needed."""
    assert isinstance(node.target, torch._ops.OpOverload)
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    is_plain = not given.get("dropout_p") and not given.get("is_causal")
    if not is_plain or not _suits(node) or {user.args[1] for user in ctx.usage.users[node]} != {0}:
        return otherwise(ctx, node, *args, **kwargs) if otherwise else ctx.call(node.target, args, kwargs, node.meta)
    query, key, value = (_unstored(ctx, node.operand(at)) for at in range(3))
    mask = reach = None
    if isinstance(bias := given.get("attn_bias") or given.get("attn_mask"), Node):
        mask = _broadcast(converted(_unstored(ctx, bias), torch.float32))
        checks_indices = any(op.may_fail for op in walk([key.any_element(), value.any_element()]))
        if not known_le(mask.meta.shape[3], SHORT_CACHE) and not checks_indices:
            reach = ctx.reaches[bias] = ctx.reaches.get(bias) or _reach(ctx, bias, mask)
    scale = cast("simplify.Scalar | None", kwargs.get("scale"))
    scale = 1 / math.sqrt(hint(query.meta.shape[3])) if scale is None else scale
    score = functools.partial(_score, simplify.constant(scale, torch.float32), mask)
    return [flash.attend(ctx, node, ctx.usage.users[node][0].tensor, flash.Operands(query, key, value, score, reach))]


def _score(scale: Op, mask: Lazy | None, product: Op, index: Index) -> Op:
    scaled = apply(ops.mul, torch.float32, product, scale)
    return apply(ops.add, torch.float32, scaled, mask.at(index)) if mask else scaled


def _suits(node: Node) -> bool:
    query, key, value = (node.operand(at).tensor for at in range(3))
    return flash.suits(query, key, value) and flash.has_few_queries(query)


def _unstored(ctx: Lowering, operand: Node) -> Lazy:
    """The operand before it was laid out for the library. Nothing then reads that copy, so it is never made."""
    has_source = operand.target is ops.require_strides and operand.operand(0) in ctx.values
    return ctx.tensor(operand.operand(0) if has_source else operand)


def _broadcast(mask: Lazy) -> Lazy:
    """The mask with four dimensions, of size 1 where it does not vary. Any index will do along those."""
    shape = (1,) * (4 - mask.meta.ndim) + mask.meta.shape
    axes = [Symbol(f"i{dim}", limit=size) for dim, size in enumerate(shape)]

    def element(index: Index) -> Op:
        return mask.at([0 if size == 1 else i for i, size in zip(index, shape, strict=True)][4 - mask.meta.ndim :])

    used = element([axis.expr for axis in axes]).symbols
    shape = tuple(extent(axis) if axis in used else 1 for axis in axes)
    return Lazy(mask.meta.like(shape), element, [mask])


def _reach(ctx: Lowering, node: Node, mask: Lazy) -> tuple[Lazy, Lazy]:
    """For each row of the mask, how many keys there are from the first that it shows on, and up to the last."""
    peaks = reduce(ctx, node, ops.amax, mask, [3])
    keys = mask.meta.shape[3]

    def count(from_first: bool, index: Index) -> Op:
        gap = apply(ops.sub, torch.float32, mask.at(index), peaks.at(index[:3]))
        is_hidden = apply(ops.le, torch.bool, gap, simplify.constant(HIDING_BIAS, torch.float32))
        counted = keys - index[3] if from_first else index[3] + 1
        return apply(ops.where, torch.int64, is_hidden, simplify.index(0), simplify.index(counted))

    meta = mask.meta._replace(dtype=torch.int64)
    counts = [Lazy(meta, functools.partial(count, from_first), [mask, peaks]) for from_first in (True, False)]
    onwards, up_to = (ctx.program.realize(reduce(ctx, node, ops.amax, x, [3])) for x in counts)
    return onwards, up_to
