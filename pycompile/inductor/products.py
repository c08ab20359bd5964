"""Lowers matrix products and convolutions."""

from __future__ import annotations

from typing import Any

import torch

from pycompile.graph import Node
from pycompile.inductor import layout, scalars
from pycompile.inductor.lazy import Lazy
from pycompile.inductor.loops import Index, Op
from pycompile.inductor.lowering import Lowering, Pinned, lowers, reduce
from pycompile.prims import ops
from pycompile.prims.core import compute_dtype
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import hint

SMALL_PRODUCT = 8192  # multiplications that take less time than a library call


def _in_order(self: Lowering, value: Lazy, order: layout.Order) -> Pinned:
    return Pinned(self.strided(Lazy(value.meta, value.at, [value]), layouts.dense(value.meta.shape, order)))


def _matrix(self: Lowering, value: Lazy) -> Pinned:
    """BLAS takes rows or columns that are contiguous."""
    view = value.in_memory()
    if view and 1 in view.meta.strides[-2:] and 0 not in view.meta.strides[-2:]:
        return Pinned(view)
    return _in_order(self, value, range(value.meta.ndim))


@lowers(ops.matmul)
def matmul(self: Lowering, node: Node, a: Lazy, b: Lazy) -> Any:
    shape, depth = node.meta.shape, a.meta.shape[-1]
    work = node.meta.numel * depth
    if 1 not in (shape[-2], shape[-1], depth) and not (isinstance(work, int) and work <= SMALL_PRODUCT):
        function = torch.mm if len(shape) == 2 else torch.bmm
        return self.call(function, (_matrix(self, a), _matrix(self, b)), {}, node.meta, may_keep=False)
    # With a single row or column, each weight is used once: a plain reduction runs at the speed of memory, and fuses.
    a, b = (x if shape[dim] == 1 else self.for_rereading(node, i) for i, (x, dim) in enumerate(((a, -1), (b, -2))))
    dtype, wide = node.meta.dtype, compute_dtype(node.meta.dtype)

    def term(index: Index) -> Op:
        *batch, row, column, k = index
        factors = a.at((*batch, row, k)), b.at((*batch, k, column))
        return scalars.apply("mul", wide, *[scalars.apply("convert", wide, factor) for factor in factors])

    sums = reduce(self, node, "sum", Lazy(node.meta.like((*shape, depth), wide), term, [a, b], 1), [len(shape)])
    return Lazy(node.meta, lambda index: scalars.apply("convert", dtype, sums.at(index)), [sums])


@lowers(ops.convolution)
def convolution(self: Lowering, node: Node, x: Lazy, weight: Lazy, *options: Any) -> Any:
    order = layout.convolution_order(x.meta.ndim)
    operands = _in_order(self, x, order), _in_order(self, weight, order)
    return self.call(torch.convolution, (*operands, *options), {}, node.meta.like(node.meta.shape, order=order), False)


@lowers(ops.input_gradient, ops.weight_gradient)
def convolution_gradient(
    self: Lowering, node: Node, grad: Lazy, other: Lazy, shape: Any, stride: Any, *options: Any
) -> Any:
    order = layout.convolution_order(grad.meta.ndim)
    # oneDNN corrupts memory in the weight gradient of a strided 1x1 convolution of few channels, if they are last.
    if (
        node.target is ops.weight_gradient
        and set(shape[2:]) == {1}
        and set(stride) != {1}
        and min(map(hint, shape[:2])) < 16
    ):
        order = range(grad.meta.ndim)
    operands = _in_order(self, grad, order), _in_order(self, other, order)
    return self.call(
        node.target.meaning, (*operands, shape, stride, *options), {}, node.meta.like(shape, order=order), False
    )
