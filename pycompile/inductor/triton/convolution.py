"""Convolutions with channels last as implicit GEMMs, in a kernel that their elementwise consumers join."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided, digits
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.contractions import for_blas
from pycompile.inductor.lowering.rules import matrix_transpose, padded, reshaped, viewed
from pycompile.inductor.triton import tiles
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH, channels_last_order

FEW_CHANNELS = 4  # as an image has. The library's tensor cores then mostly multiply padding.
MAX_DEPTHWISE_TAPS = 81
DEPTHWISE_TILE = 2048  # elements, of which each thread takes two vectors


def convolution(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy:
    window = Window._make(options)
    if ways := _ways(ctx, node, x, weight, window):
        return contractions.choose(ctx, node, ways)
    if not _is_matrix_product(weight.meta, window.stride, window.padding, window.groups):
        return contractions.convolution_by_library(ctx, node, x, weight, *options)
    matrix = reshaped(weight, weight.meta.shape[:2])
    product = _multiplied(ctx, node, _pixels(ctx, x), matrix if window.transposed else matrix_transpose(matrix))
    batch, columns, *image = node.tensor.shape
    rank = node.tensor.ndim
    return viewed(reshaped(product, (batch, *image, columns)), ops.permute, (0, rank - 1, *range(1, rank - 1)))


def weight_gradient(
    ctx: Lowering,
    node: Node,
    grad: Lazy,
    x: Lazy,
    shape: Index,
    stride: Index,
    padding: Index,
    dilation: Index,
    groups: int,
    channels_last: bool,
) -> Lazy:
    if _is_matrix_product(x.meta.like(shape), stride, padding, groups):
        return reshaped(_multiplied(ctx, node, matrix_transpose(_pixels(ctx, grad)), _pixels(ctx, x)), shape)
    options = shape, stride, padding, dilation, groups, channels_last
    return contractions.weight_gradient_by_library(ctx, node, grad, x, *options)


def _is_matrix_product(weight: TensorMeta, stride: Index, padding: Index, groups: int) -> bool:
    """cuDNN hands those to cuBLAS, which costs the host less if called directly. Only cuDNN would round to TF32."""
    is_pointwise = {*weight.shape[2:], *stride, groups} == {1} and set(padding) == {0}
    is_aligned = all(size % GPU_VECTOR_LENGTH == 0 for size in weight.shape[:2])
    return is_pointwise and is_aligned and weight.dtype.itemsize == 2


def _pixels(ctx: Lowering, x: Lazy) -> Lazy:
    """The image in memory, as a matrix with a row for each pixel."""
    buffer, meta = ctx.in_order(x, channels_last_order(x.meta.ndim))
    batch, channels, *image = meta.shape
    return Pinned(Strided(buffer, meta._replace(shape=(batch * expr.product(image), channels), strides=(channels, 1))))


def _multiplied(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> Lazy:
    meta = node.tensor.like((a.meta.shape[0], b.meta.shape[1]))
    return contractions.call_library(ctx, meta, torch.mm, None, for_blas(ctx, a), for_blas(ctx, b))


def _ways(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window) -> dict[str, tiles.Build]:
    """The kernels of ours that are faster than the library, if any."""
    batch, columns, *image = node.tensor.shape
    rows, sizes = batch * expr.product(image), weight.meta.shape
    if rows == 1 or columns == 1 or x.meta.dtype.itemsize != 2 or not all(isinstance(size, int) for size in sizes):
        return {}
    channels, *sides = map(hint, sizes[1:])
    taps = math.prod(sides)
    if window.groups == columns == x.meta.shape[1] and window.groups % GPU_VECTOR_LENGTH == 0:
        suits = taps <= MAX_DEPTHWISE_TAPS and not (window.transposed and set(window.stride) != {1})
        return {"depthwise": functools.partial(_depthwise, ctx, node, x, weight, window)} if suits else {}
    if window.transposed or window.groups != 1 or not tiles.reaches_tensor_cores(node):
        return {}
    if channels <= FEW_CHANNELS and sides[-1] > 1 and window.dilation[-1] == 1:
        problem = tiles.Problem(rows, columns, sides[-1] * FEW_CHANNELS, taps // sides[-1])
        return tiles.ways(node, problem, functools.partial(_by_lines, ctx, node, x, weight, window))
    problem = tiles.Problem(rows, columns, channels, taps)
    if channels % GPU_VECTOR_LENGTH == 0 and tiles.beats_library(ctx, node, problem):
        return tiles.ways(node, problem, functools.partial(_by_pixels, ctx, node, x, weight, window))
    return {}


def _depthwise(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window) -> Lazy:
    """Each tap multiplies element by element, so the weights too are laid out with their channels last."""
    rank, width = node.tensor.ndim, tiles.shortened(64, window.groups)
    x, weight = Pinned(ctx.in_order(x, channels_last_order(rank))), Pinned(ctx.in_order(weight, [*range(1, rank), 0]))
    return _in_tiles(ctx, node, x, weight, window, Tile(DEPTHWISE_TILE // width, width, 1, warps=4))


def _by_pixels(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window, tile: Tile) -> Lazy:
    order = channels_last_order(node.tensor.ndim)
    return _in_tiles(ctx, node, Pinned(ctx.in_order(x, order)), Pinned(ctx.in_order(weight, order)), window, tile)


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
    sign = -1 if window.transposed else 1

    def element(index: Index) -> Op:
        image, column, *place = index
        steps = zip(place, offsets, window.stride, window.dilation, window.padding, strict=True)
        pixel = [at * stride + sign * (offset * dilation - margin) for at, offset, stride, dilation, margin in steps]
        is_inside = simplify.constant(True, torch.bool)
        for at, size, margin in zip(pixel, x.meta.shape[2:], window.padding, strict=True):
            for low, high in ((0, at), (at, size - 1)) if margin != 0 or window.transposed else ():
                holds = simplify.apply(ops.le, torch.bool, simplify.index(low), simplify.index(high))
                is_inside = simplify.apply(ops.bitwise_and, torch.bool, is_inside, holds)
        channel, place_in_group = (across.expr, down.expr) if window.groups == 1 else (column, 0)
        left, right = x.at((image, channel, *pixel)), weight.at((column, place_in_group, *offsets))
        return Dot(torch.float32, left, right, across, down, tile, tap, is_inside)

    return tiles.stored(ctx, node, Lazy(node.tensor, element, [x, weight]), channels_last_order(node.tensor.ndim))
