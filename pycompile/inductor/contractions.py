"""Lowers matrix products, convolutions and attention, each to a template, to plain loops, or to a call of ATen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.cpp.templates import attention, convolution, matmul
from pycompile.inductor.cpp.templates.abi import Choices, is_channels_last_safe, is_library_faster
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Index, Op, Template, new_axes, stride_along
from pycompile.inductor.lowering.context import Lowering, Pinned, lowers
from pycompile.inductor.lowering.rules import converted, padded, reduce, viewed
from pycompile.inductor.passes.tiling import MIN_VECTOR_LOOP
from pycompile.inductor.triton import matmul as triton_matmul
from pycompile.prims import ops
from pycompile.prims.decompositions.helpers import aten
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic.expr import bounds, hint
from pycompile.symbolic.strides import channels_last_order

SMALL_PRODUCT = 8192  # multiplications for each matrix, which take less time than setting up anything else
PAD_THRESHOLD = 256  # rows, columns and depth
SMALL_MATRIX = 1 << 14  # elements


def _best(self: Lowering, node: Node, templates: Callable[..., Choices], library: Callable[[], Any], *args: Any) -> Any:
    meta = args[0].meta
    if self.target.uses_triton(meta.device):
        ways, is_slower = triton_matmul.ways(self, node, *args) if node.target is ops.matmul else {}, True
    else:
        ways = templates(self, node, *args)
        is_slower = is_library_faster(meta.dtype, ways)
    ways = {"library": library} | ways if is_slower else ways | {"library": library}
    steps, start = self.program.steps, len(self.program.steps)
    result = ways[self.target.choose(self, node, list(ways))]()
    steps[start:] = [
        step._replace(origin=node.origin) if isinstance(step, Template) else step for step in steps[start:]
    ]
    return result


def _library(self: Lowering, result: TensorMeta, function: Any, order: Sequence[int] | None, *args: Any) -> Lazy:
    meta = result.like(result.shape, args[0].meta.dtype, order)
    return converted(self.call(function, args, {}, meta, may_keep=False), result.dtype)


def _for_blas(self: Lowering, value: Lazy) -> Pinned:
    view = value.in_memory()
    if view and 1 in view.meta.strides[-2:] and 0 not in view.meta.strides[-2:]:
        return Pinned(view)
    return Pinned(self.in_order(value, range(value.meta.ndim)))


def _alignment(a: Lazy, b: Lazy) -> tuple[int, int] | None:
    """What to add to the depth and the columns. Tensor cores are several times faster on rows of whole 16 bytes."""
    rows, (depth, columns) = a.meta.shape[-2], b.meta.shape[-2:]
    if a.meta.dtype.itemsize != 2 or not isinstance(depth * columns, int) or a.meta.ndim != 2:
        return None
    margins = -hint(depth) % 8, -hint(columns) % 8
    return margins if any(margins) and min(map(hint, (rows, depth, columns))) >= PAD_THRESHOLD else None


def _aligned_product(self: Lowering, node: Node, a: Lazy, b: Lazy, deeper: int, wider: int) -> Lazy:
    a, b = padded(a, [(0, 0), (0, deeper)], 0), padded(b, [(0, deeper), (0, wider)], 0)
    operands = [Pinned(x.in_memory() or self.in_order(x, natural_order(x))) for x in (a, b)]
    result = _library(self, node.meta.like((a.meta.shape[0], b.meta.shape[1])), torch.mm, None, *operands)
    return viewed(result, ops.narrow, 1, 0, node.meta.shape[1], 1)


def _lone_bias(self: Lowering, node: Node) -> tuple[Node, Node] | None:
    """The addition of a bias, and the bias, if no kernel follows that would add it for free."""
    [addition, *others] = self.users[node] or [node]
    if others or addition.target is not ops.add or node.meta.ndim != 2 or node in self.outputs:
        return None
    bias = addition.args[addition.args[0] is node]
    if bias.target is not ops.expand:
        return None
    bias = bias.args[0].args[0] if bias.args[0].target is ops.convert else bias.args[0]
    fits = bias in self.values and bias.meta.shape == node.meta.shape[1:] and bias.meta.dtype == node.args[0].meta.dtype
    rounded = next((user for user in self.users[addition] if user.target is ops.convert), addition)
    is_wide = rounded is addition and bias.meta.dtype != node.meta.dtype
    return (addition, bias) if fits and not is_wide and self.ends_up_stored(rounded) else None


def _as_loops(self: Lowering, node: Node) -> Lazy:
    shape, dtype = node.meta.shape, node.meta.dtype
    a, b = (self.values[node.args[i]] if shape[-1 - i] == 1 else self.for_rereading(node, i) for i in range(2))

    def term(index: Index) -> Op:
        *batch, row, column, k = index
        factors = a.at((*batch, row, k)), b.at((*batch, k, column))
        return simplify.apply("mul", dtype, *[simplify.apply("convert", dtype, factor) for factor in factors])

    return reduce(self, node, "sum", Lazy(node.meta.like((*shape, a.meta.shape[-1])), term, [a, b], 1), [len(shape)])


def _is_scattered(x: Lazy) -> bool:
    """Many matrices in memory, whose rows or columns have no stride, as with the patches of an image."""
    if min(map(hint, x.meta.shape[-2:])) < MIN_VECTOR_LOOP or hint(x.meta.numel) < SMALL_MATRIX:
        return False
    loops, index = new_axes(x.meta.shape, "i")
    element = x.at(index)
    return element.name == "load" and any(stride_along(element.args[1], loop) is None for loop in loops[-2:])


@lowers(ops.matmul)
def matrix_product(self: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    (rows, columns), depth = node.meta.shape[-2:], a.meta.shape[-1]
    work = rows * columns * depth
    # With a single row or column, each element of the matrix is used once: loops keep up with memory, and they fuse.
    on_gpu = self.target.uses_triton(node.meta.device)
    streams = (on_gpu or matmul.suits_few_rows(a, b)) and hint(work) >= SMALL_MATRIX
    # Loops would gather a scattered element for each use of it, where a template has it copied once.
    is_small = isinstance(work, int) and work <= SMALL_PRODUCT and (on_gpu or not any(map(_is_scattered, (a, b))))
    if depth == 1 or is_small or (1 in (rows, columns) and not streams):
        return _as_loops(self, node)

    def library() -> Lazy:
        if on_gpu and (margins := _alignment(a, b)):
            return _aligned_product(self, node, a, b, *margins)
        if on_gpu and (found := _lone_bias(self, node)):
            bias, operands = Pinned(self.strided(self.values[found[1]])), (_for_blas(self, a), _for_blas(self, b))
            self.values[found[0]] = _library(self, node.meta, torch.addmm, None, bias, *operands)
            return self.values[found[0]]
        function = torch.mm if node.meta.ndim == 2 else torch.bmm
        return _library(self, node.meta, function, None, _for_blas(self, a), _for_blas(self, b))

    return _best(self, node, matmul.ways, library, a, b)


def _convolve_by_library(
    self: Lowering, node: Node, function: Callable[..., torch.Tensor], channels_last: bool, *args: Any
) -> Lazy:
    order = channels_last_order(node.meta.ndim) if channels_last else range(node.meta.ndim)
    return _library(self, node.meta, function, order, *[Pinned(self.in_order(x, order)) for x in args[:2]], *args[2:])


@lowers(ops.convolution)
def convolve(self: Lowering, node: Node, x: Lazy, weight: Lazy, *options: Any) -> Lazy:
    window = Window(*options)

    def library() -> Lazy:
        is_safe = is_channels_last_safe(x.meta)
        channels_last = is_safe or window.channels_last
        if window.is_gradient and window.transposed and not is_safe:
            forward = node.meta.shape, *window[:3], window.groups, channels_last
            return _convolve_by_library(self, node, ops.input_gradient, channels_last, x, weight, *forward)
        return _convolve_by_library(self, node, ops.convolve, channels_last, x, weight, *options)

    return _best(self, node, convolution.ways, library, x, weight, *options)


@lowers(ops.weight_gradient)
def weight_gradient(self: Lowering, node: Node, grad: Lazy, x: Lazy, *options: Any) -> Lazy:
    shape, stride, *rest, eager_channels_last = options

    def library() -> Lazy:
        # oneDNN corrupts memory in the weight gradient of a strided 1x1 convolution of few channels, if they are last.
        least = [bounds(size)[0] for size in shape]
        may_corrupt = max(least[2:]) <= 1 and set(stride) != {1} and min(least[:2]) < 16
        channels_last = (eager_channels_last or is_channels_last_safe(x.meta)) and not may_corrupt
        return _convolve_by_library(
            self, node, ops.correlate, channels_last, grad, x, shape, stride, *rest, channels_last
        )

    return _best(self, node, convolution.gradient_ways, library, grad, x, *options)


def _attention(templates: Callable[..., Choices], self: Lowering, node: Node, *args: Any, **kwargs: Any) -> Any:
    def ways(*arguments: Any) -> Choices:
        return templates(*arguments, **kwargs)

    return _best(self, node, ways, lambda: self.call(node.target, args, kwargs, node.meta), *args)


lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)(functools.partial(_attention, attention.ways))
lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(
    functools.partial(_attention, attention.gradient_ways)
)


@lowers(ops.attend)
def attend(self: Lowering, node: Node, *args: Lazy) -> Lazy:
    def library() -> Lazy:
        return self.call(ops.attend_densely, (args[0], None, None, None, args[4]), {}, node.meta, may_keep=False)

    return _best(self, node, attention.flexible_ways, library, *args)
