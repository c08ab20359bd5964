"""Rewrites of three-dimensional convolutions in two dimensions, with the taps along the depth among the channels."""

from __future__ import annotations

from pycompile.graph import Node
from pycompile.inductor.passes.rewriter import Rewriter
from pycompile.inductor.target import Target
from pycompile.prims import ops
from pycompile.prims.arguments import sizes_at
from pycompile.prims.core import Value
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic.expr import Size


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
