"""Matrix products as calls of the library, in the forms that leave the fewest passes around them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.contractions import call_library, for_blas, matmul_by_library
from pycompile.inductor.lowering.rules import converted, padded, viewed, write_pieces
from pycompile.inductor.tensor_cores import padding
from pycompile.prims import ops
from pycompile.runtime.gpu import cuda, interleaved
from pycompile.symbolic.expr import hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

OLDEST_BFLOAT16 = 80  # the architecture
BIAS_DEPTH = 64  # that a bias adds to the operands, so that their rows stay whole cache lines
BIAS_COST = 4  # times as many rows repay the copies of those operands


def product(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    meta, columns = node.tensor, node.tensor.shape[-1]
    if extra := padding(node, columns):
        operands = for_blas(ctx, a), for_blas(ctx, padded(b, ((0, 0), (0, extra)), 0))
        whole = call_library(ctx, meta.like((meta.shape[0], columns + extra)), torch.mm, None, *operands)
        return viewed(whole, ops.narrow, 1, 0, columns, 1)
    can_widen = meta.ndim == 2 and meta.device.type == "cuda" and cuda.architecture(meta.device) >= OLDEST_BFLOAT16
    if can_widen and a.meta.dtype != meta.dtype and ctx.usage.ends_up_stored(node):
        return ctx.call_for_tensor(torch.mm, (for_blas(ctx, a), for_blas(ctx, b), meta.dtype), meta.like(meta.shape))
    return matmul_by_library(ctx, node, a, b)


def gelu_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy, bias: Lazy) -> Lazy:
    operands = Pinned(ctx.in_order(bias, [0])), for_blas(ctx, a), for_blas(ctx, b)
    meta = node.tensor.like(node.tensor.shape)
    if meta.device.type == "cpu":  # where ATen's epilogue is the other form of GELU
        return ctx.call_for_tensor(ops.gelu_matmul.impl, (*operands[1:], operands[0]), meta)
    meta = meta._replace(dtype=a.meta.dtype)
    result = ctx.call(torch._addmm_activation, operands, {"use_gelu": True}, meta, may_keep=False)
    assert isinstance(result, Lazy)
    return converted(result, node.tensor.dtype)


def _has_eager_strides(usage: Usage, node: Node, dtype: torch.dtype) -> bool:
    """Whether it must be stored as eager has it, once it is rounded to that dtype."""
    return any(
        user.target is ops.require_strides or _has_eager_strides(usage, user, dtype)
        for user in usage.users[node]
        if user.target in (ops.require_strides, ops.convert, ops.reshape) and user.tensor.dtype == dtype
    )


def suits_interleaving(ctx: Lowering, node: Node) -> bool:
    """Whether a padded result would be copied, and the product is tall enough to do without one."""
    rows, columns = node.tensor.shape[-2:]
    a = node.operand(0).tensor
    if not padding(node, columns) or a.shape[1] % GPU_VECTOR_LENGTH != 0:
        return False
    least = interleaved.MIN_ROWS * (BIAS_COST if node.target is ops.biased_matmul else 1)
    return hint(rows) >= least * interleaved.period(hint(columns)) and _has_eager_strides(ctx.usage, node, a.dtype)


def interleaved_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy, bias: Lazy | None = None) -> Lazy:
    """A batched product takes no bias, so that becomes a further row of `b`, which meets ones in `a`."""
    if bias:
        one = simplify.constant(1, a.meta.dtype)
        a = _deepened(ctx, [a, Lazy(a.meta.like((a.meta.shape[0], BIAS_DEPTH)), lambda index: one)], 1)
        b = _deepened(ctx, [b, padded(viewed(bias, ops.unsqueeze, 0), ((0, BIAS_DEPTH - 1), (0, 0)), 0)], 0)
    operands = Pinned(ctx.in_order(a, (0, 1))), Pinned(ctx.in_order(b, (1, 0)))
    return call_library(ctx, node.tensor, interleaved.interleaved_product, None, *operands)


def _deepened(ctx: Lowering, pieces: Sequence[Lazy], dim: int) -> Lazy:
    meta = pieces[0].meta
    buffer = Buffer(meta.like(ops.replaced(meta.shape, dim, meta.shape[dim] + BIAS_DEPTH), order=(1 - dim, dim)))
    write_pieces(ctx, pieces, buffer, dim, 0)
    return Lazy.of(buffer)
