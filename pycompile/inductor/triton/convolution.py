"""Convolutions with channels last as implicit GEMMs, in a kernel that their elementwise consumers join."""

from __future__ import annotations

import functools
import math
from typing import cast

import torch

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import digits
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.triton import tiles
from pycompile.inductor.triton.blocks import MAX_VECTOR_LENGTH
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Symbol
from pycompile.symbolic.strides import channels_last_order


def convolution(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy:
    window = Window._make(options)
    problem = _as_product(node, window)
    if not problem or not tiles.beats_library(ctx, node, problem):
        return contractions.convolution_by_library(ctx, node, x, weight, *options)
    build = functools.partial(_in_tiles, ctx, node, x, weight, window)
    return contractions.choose(ctx, node, tiles.ways(node, problem, build))


def _as_product(node: Node, window: Window) -> tiles.Problem | None:
    """The sizes of the product, if there is one and its rows consist of whole vectors."""
    batch, columns, *image = node.tensor.shape
    _, depth, *taps = sizes = node.operand(1).tensor.shape
    rows = batch * expr.product(image)
    if window.transposed or window.groups != 1 or rows == 1 or not all(isinstance(size, int) for size in sizes):
        return None
    return None if depth % MAX_VECTOR_LENGTH else tiles.Problem(rows, columns, depth, math.prod(cast(list[int], taps)))


def _in_tiles(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window, tile: Tile) -> Lazy:
    order = channels_last_order(node.tensor.ndim)
    x, weight = (Pinned(ctx.in_order(operand, order)) for operand in (x, weight))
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

    return tiles.stored(ctx, node, Lazy(node.tensor, element, [x, weight]), order)
