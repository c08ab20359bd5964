"""Rewrites of three-dimensional convolutions: as products of patches, or with the depth's taps among the channels."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.graph import Node
from pycompile.inductor.passes.rewriter import Rewriter
from pycompile.inductor.target import Target
from pycompile.prims import ops
from pycompile.prims.arguments import sizes_at
from pycompile.prims.core import Value
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic.expr import Size, hint, product

MIN_PATCH = 32  # taps


def _patches(x: Value, taps: Sequence[Size], counts: Sequence[Size], *spacing: Sequence[Size]) -> Value | None:
    """A row for each window, if they are large and tile the volume, as in a video transformer's first layer.

    `spacing` is the stride, the padding and the dilation.
    """
    tiles = [*map(tuple, spacing)] == [tuple(taps), (0, 0, 0), (1, 1, 1)]
    if not tiles or hint(product(taps)) < MIN_PATCH or x.device.type != "cpu":
        return None
    batch, channels = x.shape[:2]
    for dim, (count, size) in enumerate(zip(counts, taps, strict=True), 2):
        x = ops.windows(x, dim, count, size, size, 1)
    return ops.reshape(ops.permute(x, (0, 2, 3, 4, 1, 5, 6, 7)), (batch * product(counts), channels * product(taps)))


def multiply_patches(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    window = Window._make(node.args[2:])
    if node.tensor.ndim != 5 or window.transposed or window.groups != 1:
        return None
    x, weight = map(rewriter.value, node.operands)
    batch, outputs, *counts = node.tensor.shape
    if (patches := _patches(x, weight.shape[2:], counts, *window[:3])) is None:
        return None
    rows = ops.matmul(patches, ops.permute(ops.reshape(weight, (outputs, patches.shape[1])), (1, 0)))
    return ops.permute(ops.reshape(rows, (batch, *counts, outputs)), (0, 4, 1, 2, 3))


def multiply_patches_for_gradient(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    if node.tensor.ndim != 5 or node.args[6] != 1:
        return None
    grad, x = map(rewriter.value, node.operands)
    options = [sizes_at(node, position) for position in (3, 4, 5)]
    if (patches := _patches(x, node.tensor.shape[2:], grad.shape[2:], *options)) is None:
        return None
    columns = ops.reshape(ops.permute(grad, (1, 0, 2, 3, 4)), (grad.shape[1], patches.shape[0]))
    return ops.reshape(ops.matmul(columns, patches), node.tensor.shape)


def _slabs(x: Value, count: Size, taps: Size, step: Size, padding: Size, dilation: Size) -> Value:
    """An image for each of `count` windows along the depth of each volume."""
    batch, channels, _, *plane = x.shape
    x = ops.pad(x, [(0, 0), (0, 0), (padding, padding), (0, 0), (0, 0)], 0)
    windows = ops.permute(ops.windows(x, 2, count, taps, step, dilation), (0, 2, 5, 1, 3, 4))
    return ops.reshape(windows, (batch * count, taps * channels, *plane))


def fold_depth(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    if node.tensor.ndim != 5 or not target.folds_depth(node):
        return None
    x, weight = map(rewriter.value, node.operands)
    window = Window._make(node.args[2:])
    batch, outputs, depth, *plane = node.tensor.shape
    taps, padding, dilation = weight.shape[2], window.padding[0], window.dilation[0]
    if not window.transposed:
        weight = ops.reshape(ops.permute(weight, (0, 2, 1, 3, 4)), (outputs, taps * x.shape[1], *weight.shape[3:]))
    elif window.stride[0] == 1:  # along the depth it is an ordinary convolution, with the taps reversed
        weight = ops.permute(ops.flip(weight, (2,)), (2, 0, 1, 3, 4))
        weight = ops.reshape(weight, (taps * x.shape[1], outputs, *weight.shape[3:]))
        padding = (taps - 1) * dilation - padding
    else:
        return None
    flat = window._replace(
        stride=window.stride[1:],
        padding=window.padding[1:],
        dilation=window.dilation[1:],
        output_padding=window.output_padding[1:],
    )
    images = ops.convolution(_slabs(x, depth, taps, window.stride[0], padding, dilation), weight, *flat)
    return ops.permute(ops.reshape(images, (batch, depth, outputs, *plane)), (0, 2, 1, 3, 4))


def fold_depth_of_gradient(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    if node.tensor.ndim != 5 or not target.folds_depth(node):
        return None
    grad, x = map(rewriter.value, node.operands)
    batch, outputs, depth, *plane = grad.shape
    _, inputs, taps, *others = node.tensor.shape
    options = [tuple(sizes_at(node, position)) for position in (3, 4, 5)]
    grads = ops.reshape(ops.permute(grad, (0, 2, 1, 3, 4)), (batch * depth, outputs, *plane))
    slabs = _slabs(x, depth, taps, *[option[0] for option in options])
    shape = (outputs, taps * inputs, *others)
    result = ops.weight_gradient(grads, slabs, shape, *[option[1:] for option in options], *node.args[6:])
    return ops.permute(ops.reshape(result, (outputs, taps, inputs, *others)), (0, 2, 1, 3, 4))
