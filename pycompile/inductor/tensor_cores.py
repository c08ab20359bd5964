"""Rewrites of large products of 16-bit matrices, for a library that computes them on tensor cores."""

from __future__ import annotations

import torch

from pycompile.graph import Node
from pycompile.inductor.passes.rewriter import Rewriter
from pycompile.inductor.target import Target
from pycompile.prims import ops
from pycompile.prims.arguments import integers_at, prim_of
from pycompile.prims.core import Value
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

PAD_THRESHOLD = 256  # rows, columns and depth
TRANSPOSE = (1, 0)


def padding(product: Node, size: Size) -> int:
    """How many zeros would align one of a matrix product's sizes, if that pays."""
    a, b = product.operand(0).tensor, product.operand(1).tensor
    if a.ndim != 2 or a.dtype.itemsize != 2 or not isinstance(size, int):
        return 0
    return -size % GPU_VECTOR_LENGTH if min(map(hint, (*a.shape, *b.shape))) >= PAD_THRESHOLD else 0


def _beneath_transposes(matrix: Node) -> tuple[Node, bool]:
    is_transposed = False
    while matrix.target is ops.permute:
        is_transposed ^= tuple(integers_at(matrix, 1)) == TRANSPOSE
        matrix = matrix.operand(0)
    return matrix, is_transposed


def _contiguous_dim(matrix: Node) -> int:
    """A guess, unless it shows an input."""
    base, is_transposed = _beneath_transposes(matrix)
    return int(is_transposed == (base.target is None and base.tensor.strides[1] != 1))


def _padded(rewriter: Rewriter, matrix: Node, margins: tuple[int, int]) -> Value:
    """A copy with zeros after its rows and columns. The products of a backward share that of their gradient."""
    if not any(margins):
        return rewriter.value(matrix)
    base, is_transposed = _beneath_transposes(matrix)
    margins = margins[::-1] if is_transposed else margins
    if (base, margins) not in rewriter.made:
        value = ops.pad(rewriter.value(base), [(0, margin) for margin in margins], 0)
        strides = layouts.dense(value.shape, range(2) if _contiguous_dim(base) else TRANSPOSE)
        rewriter.made[base, margins] = ops.require_strides(value, strides)
    copy = rewriter.made[base, margins]
    return ops.permute(copy, TRANSPOSE) if is_transposed else copy


def align_operands(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Pads a product's rows and depth, where an operand is contiguous along them. Lowering pads the columns."""
    if not target.has_tensor_cores or node.tensor.ndim != 2:
        return None
    left, right = node.operand(0), node.operand(1)
    rows, depth = left.tensor.shape
    along_depth = _contiguous_dim(left) == 1, _contiguous_dim(right) == 0
    higher = 0 if along_depth[0] else padding(node, rows)
    deeper = padding(node, depth) if any(along_depth) else 0
    if not (higher or deeper):
        return None
    a = _padded(rewriter, left, (higher, deeper))
    if deeper and not along_depth[1] and hint(depth) > 2 * hint(rows):
        product = _with_last_terms_apart(a, rewriter.value(right))
    else:
        product = ops.matmul(a, _padded(rewriter, right, (deeper, 0)))
    return ops.narrow(product, 0, 0, rows, 1) if higher else product


def _with_last_terms_apart(a: Value, b: Value) -> Value:
    """A kernel adds the few terms after the last whole vector, which spares a copy of `b`."""
    rest = b.shape[0] % GPU_VECTOR_LENGTH
    whole = b.shape[0] - rest
    product = ops.matmul(ops.narrow(a, 1, 0, whole, 1), ops.narrow(b, 0, 0, whole, 1))
    terms = ops.unsqueeze(ops.narrow(a, 1, whole, rest, 1).widened(), 2) * ops.narrow(b, 0, whole, rest, 1).widened()
    total = (product + ops.sum(terms, (1,))).to(a.dtype)
    return ops.require_strides(total, layouts.dense(total.shape)).widened()  # or its readers would keep `a` alive


def skip_rounding_of_gradient(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Has a product store the float32 gradient of a weight that autocast rounds, without a pass to widen it.

    That is only for bfloat16, which has float32's range: a gradient that overflows float16 must become infinite.
    """
    usage, rounded = rewriter.usage, node.operand(0)
    widens = (rounded.tensor.dtype, node.tensor.dtype) == (torch.bfloat16, torch.float32)
    if not (target.has_tensor_cores and widens and node.provenance.backward and usage.ends_up_stored(node)):
        return None
    views = []
    while rounded.target in (ops.permute, ops.reshape) and usage.uses[rounded] == 1:
        views.append(rounded)
        rounded = rounded.operand(0)
    if rounded.target is not ops.convert or usage.uses[rounded] != 1:
        return None
    result = rewriter.value(rounded.operand(0))
    if result.node.target is not ops.matmul or result.node.operand(0).tensor.dtype != torch.bfloat16:
        return None
    for view in reversed(views):
        result = prim_of(view)(result, view.args[1])
    return result
