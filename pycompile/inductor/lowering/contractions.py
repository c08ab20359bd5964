"""The ways of computing matrix products, convolutions and attention that every target has: plain loops, and ATen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Op
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Template
from pycompile.inductor.lowering.context import Lowering, Pinned, lowers
from pycompile.inductor.lowering.rules import converted, reduce
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic.expr import bounds, hint
from pycompile.symbolic.strides import channels_last_order

SMALL_PRODUCT = 8192  # multiplications for each matrix, which take less time than setting up anything else
COMPLEX_WORK = 8  # as loops, a complex product takes two passes that shuffle their operands
SMALL_MATRIX = 1 << 14  # elements

T = TypeVar("T")


def choose(ctx: Lowering, node: Node, choices: Mapping[str, Callable[[], T]]) -> T:
    """Lowers the node in one of the named ways, which come with the most promising first."""
    steps = ctx.program.steps
    start = len(steps)
    result = choices[ctx.settings.choose(ctx, node, list(choices))]()
    steps[start:] = [
        step._replace(origin=node.origin) if isinstance(step, Template) else step for step in steps[start:]
    ]
    return result


def suits_loops(node: Node, can_stream: bool, is_scattered: Callable[[], bool] = lambda: False) -> bool:
    """Whether a matrix product is best as plain loops, which fuse with their neighbours.

    With a single row or column, each element of the matrix is used once, so loops keep up with memory unless the target
    `can_stream` it faster. They would gather an element that `is_scattered` for each use, where a copy does so once.
    """
    rows, columns = node.tensor.shape[-2:]
    depth = node.operand(0).tensor.shape[-1]
    work = rows * columns * depth * (COMPLEX_WORK if node.tensor.dtype.is_complex else 1)
    is_small = isinstance(work, int) and work <= SMALL_PRODUCT and not is_scattered()
    streams = can_stream and hint(work) >= SMALL_MATRIX
    return depth == 1 or is_small or (1 in (rows, columns) and not streams)


def call_library(
    ctx: Lowering,
    result: TensorMeta,
    function: Callable[..., torch.Tensor],
    order: Sequence[int] | None,
    first: Lazy,
    *others: object,
) -> Lazy:
    """Calls a function whose result has the dtype of its first operand, and its dimensions in that order."""
    meta = result.like(result.shape, first.meta.dtype, order)
    return converted(ctx.call_for_tensor(function, (first, *others), meta), result.dtype)


def for_blas(ctx: Lowering, value: Lazy) -> Pinned:
    view = value.in_memory()
    if view and 1 in view.meta.strides[-2:] and 0 not in view.meta.strides[-2:]:
        return Pinned(view)
    *batch, rows, columns = range(value.meta.ndim)
    is_transposed = natural_order(value)[-1] == rows and 1 not in value.meta.shape[-2:]  # which BLAS takes as it is
    return Pinned(ctx.in_order(value, [*batch, columns, rows] if is_transposed else [*batch, rows, columns]))


def as_loops(ctx: Lowering, node: Node) -> Lazy:
    shape, dtype = node.tensor.shape, node.tensor.dtype
    a, b = (ctx.tensor(node.operand(i)) if shape[-1 - i] == 1 else ctx.for_rereading(node, i) for i in range(2))

    def term(index: Index) -> Op:
        *batch, row, column, k = index
        factors = a.at((*batch, row, k)), b.at((*batch, k, column))
        return simplify.apply(ops.mul, dtype, *[simplify.apply(ops.convert, dtype, factor) for factor in factors])

    return reduce(ctx, node, ops.sum, Lazy(node.tensor.like((*shape, a.meta.shape[-1])), term, [a, b], 1), [len(shape)])


def matmul_by_library(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    function = torch.mm if node.tensor.ndim == 2 else torch.bmm
    return call_library(ctx, node.tensor, function, None, for_blas(ctx, a), for_blas(ctx, b))


@lowers(ops.integer_matmul)
def integer_matmul(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    if suits_loops(node, can_stream=False):
        return as_loops(ctx, node)
    return ctx.call_for_tensor(ops.integer_matmul.impl, (for_blas(ctx, a), for_blas(ctx, b)), node.tensor)


def is_channels_last_safe(isa: Host, meta: TensorMeta) -> bool:
    """Whether the library may be given channels last, which is faster, where eager gives it another layout.

    oneDNN has other kernels for each layout, dtype and instruction set. Some of those for 16-bit floats crash or give
    garbage on narrow, strided images, so only what tests/inductor/test_library_layouts.py has swept is trusted.
    """
    return meta.device.type != "cpu" or (meta.dtype == torch.float32 and isa.vector_bytes >= 32)


def _convolve(
    ctx: Lowering,
    node: Node,
    function: Callable[..., torch.Tensor],
    channels_last: bool,
    tensors: Sequence[Lazy],
    options: Sequence[object],
) -> Lazy:
    order = channels_last_order(node.tensor.ndim) if channels_last else range(node.tensor.ndim)
    first, second = (Pinned(ctx.in_order(x, order)) for x in tensors)
    return call_library(ctx, node.tensor, function, order, first, second, *options)


def convolution_by_library(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy:
    """A call of ATen for a convolution. `options` are the fields of a `Window`."""
    window = Window._make(options)
    is_safe = is_channels_last_safe(ctx.target_for(x.meta).isa, x.meta)
    channels_last = is_safe or window.channels_last
    if window.is_gradient and window.transposed and not is_safe:
        forward = node.tensor.shape, window.stride, window.padding, window.dilation, window.groups, channels_last
        return _convolve(ctx, node, ops.input_gradient, channels_last, (x, weight), forward)
    return _convolve(ctx, node, ops.convolve, channels_last, (x, weight), options)


def weight_gradient_by_library(
    ctx: Lowering,
    node: Node,
    grad: Lazy,
    x: Lazy,
    shape: Index,
    stride: Index,
    padding: Index,
    dilation: Index,
    groups: int,
    eager_channels_last: bool,
) -> Lazy:
    """A call of ATen for the gradient of a convolution's weights, which have that shape."""
    # oneDNN corrupts memory in the weight gradient of a strided 1x1 convolution of few channels, if they are last.
    least = [bounds(size)[0] for size in shape]
    may_corrupt = max(least[2:]) <= 1 and set(stride) != {1} and min(least[:2]) < 16
    channels_last = (
        eager_channels_last or is_channels_last_safe(ctx.target_for(x.meta).isa, x.meta)
    ) and not may_corrupt
    options = shape, stride, padding, dilation, groups, channels_last
    return _convolve(ctx, node, ops.correlate, channels_last, (grad, x), options)


def flex_attention_by_library(
    ctx: Lowering, node: Node, scores: Lazy, products: Lazy, q: Lazy, k: Lazy, v: Lazy, *_: object
) -> Lazy:
    return ctx.call_for_tensor(ops.dense_flex_attention, (scores, None, None, None, v), node.tensor)
