"""Convolutions with channels last as implicit GEMMs, in a kernel that their elementwise consumers join."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided, digits
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.rules import padded
from pycompile.inductor.triton import tiles
from pycompile.inductor.triton.blocks import MAX_VECTOR_LENGTH
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint
from pycompile.symbolic.strides import channels_last_order

FEW_CHANNELS = 4  # as an image has. The library's tensor cores then mostly multiply padding.


def convolution(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy:
    window = Window._make(options)
    batch, columns, *image = node.tensor.shape
    rows, sizes = batch * expr.product(image), weight.meta.shape
    is_plain = not window.transposed and window.groups == 1 and all(isinstance(size, int) for size in sizes)
    if is_plain and rows != 1 and columns != 1 and tiles.reaches_tensor_cores(node):
        channels, *sides = map(hint, sizes[1:])
        if channels <= FEW_CHANNELS and sides[-1] > 1 and window.dilation[-1] == 1:
            problem = tiles.Problem(rows, columns, sides[-1] * FEW_CHANNELS, hint(expr.product(sides[:-1])))
            build = functools.partial(_by_lines, ctx, node, x, weight, window)
            return contractions.choose(ctx, node, tiles.ways(node, problem, build))
        problem = tiles.Problem(rows, columns, channels, hint(expr.product(sides)))
        if channels % MAX_VECTOR_LENGTH == 0 and tiles.beats_library(ctx, node, problem):
            build = functools.partial(_by_pixels, ctx, node, x, weight, window)
            return contractions.choose(ctx, node, tiles.ways(node, problem, build))
    return contractions.convolution_by_library(ctx, node, x, weight, *options)


def _by_pixels(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window, tile: Tile) -> Lazy:
    order = channels_last_order(node.tensor.ndim)
    is_pointwise = set(weight.meta.shape[2:]) == {1} and set(window.padding) == {0}
    if not (is_pointwise and tiles.is_prologue(x, weight.meta.shape[0], tile)):
        x = Pinned(ctx.in_order(x, order))
    return _in_tiles(ctx, node, x, Pinned(ctx.in_order(weight, order)), window, tile)


def _by_lines(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window, tile: Tile) -> Lazy:
    """A whole line of the window is one tap, whose pixels stand side by side in a padded copy of the image."""

    def in_lines(value: Lazy, margins: Sequence[Size], count: Size) -> Lazy:
        spare = (0, FEW_CHANNELS - value.meta.shape[1])
        value = padded(value, [(0, 0), spare, *[(margin, margin) for margin in margins]], 0)
        buffer, meta = ctx.in_order(value, channels_last_order(value.meta.ndim))
        shape = meta.shape[0], weight.meta.shape[-1] * FEW_CHANNELS, *meta.shape[2:-1], count
        return Pinned(Strided(buffer, meta._replace(shape=shape)))

    none = (0,) * len(window.padding)
    operands = in_lines(x, window.padding, x.meta.shape[-1]), in_lines(weight, none, 1)
    return _in_tiles(ctx, node, *operands, window._replace(padding=none), tile)


def _in_tiles(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window, tile: Tile) -> Lazy:
    _, channels, *sides = weight.meta.shape
    across, down = (Symbol(name, limit=channels) for name in ("k", "l"))
    tap = Symbol("tap", limit=expr.product(sides))
    offsets = digits(tap.expr, sides)

    def element(index: Index) -> Op:
        image, column, *place = index
        steps = zip(place, offsets, window.stride, window.dilation, window.padding, strict=True)
        pixel = [at * stride + offset * dilation - margin for at, offset, stride, dilation, margin in steps]
        is_inside = simplify.constant(True, torch.bool)
        for at, size, margin in zip(pixel, x.meta.shape[2:], window.padding, strict=True):
            for low, high in ((0, at), (at, size - 1)) if margin != 0 else ():
                holds = simplify.apply(ops.le, torch.bool, simplify.index(low), simplify.index(high))
                is_inside = simplify.apply(ops.bitwise_and, torch.bool, is_inside, holds)
        left, right = x.at((image, across.expr, *pixel)), weight.at((column, down.expr, *offsets))
        return Dot(torch.float32, left, right, across, down, tile, tap, is_inside)

    return tiles.stored(ctx, node, Lazy(node.tensor, element, [x, weight]), channels_last_order(node.tensor.ndim))
