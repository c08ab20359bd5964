"""Rewrites of the norms and weighted sums of outer products, which the per-sample gradients of a linear layer are."""

from __future__ import annotations

import torch

from pycompile.graph import Node
from pycompile.inductor.passes.rewriter import Rewriter
from pycompile.inductor.target import Target
from pycompile.prims import ops
from pycompile.prims.arguments import integers_at
from pycompile.prims.core import Value
from pycompile.symbolic.expr import product

Axes = list[list[int]]  # for each dimension of a view, those of its source that it merges. Sizes of 1 are left out.


def _beneath_views(node: Node) -> tuple[Node, Axes]:
    """The tensor that a node only permutes and merges the dimensions of."""
    if node.target in (ops.permute, ops.reshape, ops.unsqueeze, ops.expand):
        source, axes = _beneath_views(node.operand(0))
        if node.target is ops.permute:
            return source, [axes[dim] for dim in integers_at(node, 1)]
        remaining = [axis for merged in axes for axis in merged]
        regrouped: Axes = []
        for size in node.tensor.shape:
            counts = range(len(remaining) + 1)
            count = next((n for n in counts if product(source.tensor.shape[x] for x in remaining[:n]) == size), None)
            if count is None:
                break
            regrouped.append(remaining[:count])
            del remaining[:count]
        else:
            if node.tensor.numel == source.tensor.numel:
                return source, regrouped
    return node, [[] if size == 1 else [dim] for dim, size in enumerate(node.tensor.shape)]


def _is_batch_of_outer_products(node: Node) -> bool:
    if node.target is not ops.matmul or node.tensor.ndim != 3:
        return False
    return node.operand(0).tensor.shape[-1] == 1 and node.operand(0).tensor.dtype == node.tensor.dtype


def factor_squared_norms(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Computes the sum of the squares of each `outer(a[i], b[i])` as the product of those of `a[i]` and of `b[i]`."""
    squares = node.operand(0)
    if node.tensor.dtype != torch.float32 or squares.target is not ops.mul or len(set(squares.operands)) != 1:
        return None
    terms = squares.operand(0)
    outer, axes = _beneath_views(terms.operand(0) if terms.target is ops.abs else terms)
    if not _is_batch_of_outer_products(outer) or outer.tensor.dtype != torch.float32 or 0 in outer.tensor.shape:
        return None
    if sorted(axis for dim in integers_at(node, 1) for axis in axes[dim]) != [1, 2]:
        return None
    return ops.reshape(_squared_norms(*map(rewriter.value, outer.operands)), node.tensor.shape)


def _squared_norms(columns: Value, rows: Value) -> Value:
    """In float64, neither factor overflows where their product would not."""
    a, b = (ops.abs(x).to(torch.float64) for x in (columns, rows))
    total = ops.sum(a * a, (1, 2)) * ops.sum(b * b, (1, 2))
    for x, y in ((a, b), (b, a)):
        extreme = ops.amax(x, (1, 2)) * ops.amin(y, (1, 2))  # NaN if an infinity meets a zero
        total = ops.where(ops.eq(extreme, extreme), total, extreme)
    return total.to(torch.float32)


def contract_outer_products(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Computes the sum over i of `w[i] * outer(a[i], b[i])` as one GEMM, `(w * a).T @ b`."""
    if node.tensor.dtype not in (torch.float32, torch.float64):
        return None
    for weights, stacked, depth in ((node.operand(0), node.operand(1), -2), (node.operand(1), node.operand(0), -1)):
        outer, axes = _beneath_views(stacked)
        if not _is_batch_of_outer_products(outer):
            continue
        count, rows, columns = outer.tensor.shape
        merged = axes[-3 - depth]
        is_weighted_sum = weights.tensor.numel == count and axes[depth] == [0] and sorted(merged) == [1, 2]
        if not is_weighted_sum or outer.tensor.dtype != node.tensor.dtype:
            continue
        a, b = map(rewriter.value, outer.operands)
        weighted = ops.mul(ops.reshape(a, (count, rows)), ops.reshape(rewriter.value(weights), (count, 1)))
        total = ops.matmul(ops.permute(weighted, (1, 0)), ops.reshape(b, (count, columns)))
        return ops.reshape(total if merged == [1, 2] else ops.permute(total, (1, 0)), node.tensor.shape)
    return None
