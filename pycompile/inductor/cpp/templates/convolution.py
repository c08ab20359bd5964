"""Convolutions with channels last: the product of the weights and a matrix of patches, which is never stored whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm, prologue
from pycompile.inductor.cpp.templates.abi import (
    Choices,
    Gemm,
    Operand,
    Output,
    flattened,
    lanes,
    located,
    panel_width,
)
from pycompile.inductor.cpp.templates.im2col import (
    CHANNELS_LAST,
    FEW_CHANNELS,
    as_im2col,
    as_output,
    as_weights,
    is_depthwise,
    is_supported,
    joined,
    joins_taps,
    phases_along,
    segment_of,
    stored_image,
)
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Buffer, Index, Op, Template
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, padded, reduce, reshaped, viewed
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

FEW_OUTPUTS = 4
WINOGRAD_CHANNELS = range(FEW_CHANNELS, 513)
WINOGRAD_MARGIN = 1.25  # it rounds more, so it must be clearly faster
SEGMENT_K, GRADIENT_SEGMENT_K = 576, 320


def _winograd_cycles(shape: Sequence[Size], inputs: int) -> float:
    """To compare with `gemm.cycles`."""
    count, outputs, height, width = map(hint, shape)
    tiles, block = count * -(-height // 4) * -(-width // 4), max(min(128, 16384 // inputs), panel_width())
    images = tiles * (inputs * -(-outputs // block) + outputs) * 300 / lanes()
    return 36 * tiles * inputs * outputs / (1.8 * lanes()) + images + inputs * outputs * (10 + 160 / lanes())


class _Convolution:
    """Each public method is one way of computing it."""

    def __init__(self, lowering: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window) -> None:
        self.lowering, self.node, self.x, self.weight, self.window = lowering, node, x, weight, window
        self.outputs, self.channels = node.meta.shape[1], hint(x.meta.shape[1]) // window.groups
        self.taps, self.joins = tuple(map(hint, weight.meta.shape[2:])), joins_taps(x.meta.shape[1], window)
        axes = [phases_along(window, i, x.meta.shape[2 + i], self.taps[i], node.meta.shape[2 + i]) for i in range(2)]
        self.phases = list(itertools.product(*axes))
        self.rows = node.meta.numel // self.outputs // len(self.phases)
        self.acc = Buffer(node.meta.like(node.meta.shape, order=CHANNELS_LAST))
        self.packs = node.args[1] in lowering.frozen and x.meta.dtype == torch.float32

    def depthwise(self) -> Lazy:
        (count, outputs, height, width), groups = self.node.meta.shape, self.window.groups
        image = stored_image(self.lowering, self.x, self.window)
        taps = self.lowering.in_order(converted(self.weight, torch.float32), (1, 2, 3, 0))
        launches = [
            flattened(
                (count * y.image.pixels * z.image.pixels, outputs, 1),
                as_im2col(image, y.image, z.image, 1, groups),
                as_weights(taps, y.weight, z.weight, self.window, groups),
                as_output(y, z, height, width, 0),
            )
            for y, z in self.phases
        ]
        work = self.node.meta.numel * math.prod(self.taps) * 2
        self.lowering.program.steps.append(
            Template("depthwise", tuple(launches), (self.acc,), work, (outputs, outputs))
        )
        return Lazy.of(self.acc)

    def _gemms(self, computed: Operand | None = None) -> Iterator[Gemm]:
        (count, outputs, height, width), groups, channels = self.node.meta.shape, self.window.groups, self.channels
        image: Any = computed or stored_image(self.lowering, self.x, self.window)
        weights = (
            self.lowering.in_order(self.weight, CHANNELS_LAST) if self.joins else self.lowering.strided(self.weight)
        )
        for y, z in self.phases:
            taps = hint(y.image.taps * z.image.taps)
            segment = segment_of(channels, taps, SEGMENT_K) if taps > 1 else channels
            if self.joins:
                z, segment = joined(z, image), channels * self.taps[1]
                weights = weights._replace(meta=weights.meta._replace(strides=ops.replaced(weights.meta.strides, 1, 1)))
            left = computed or as_im2col(image, y.image, z.image, groups, segment)
            right = as_weights(weights, y.weight, z.weight, self.window, segment)
            sizes = count * y.image.pixels * z.image.pixels, outputs // groups, taps * channels, groups, 1
            yield Gemm(*sizes, False, False, False, left, right, as_output(y, z, height, width, outputs // groups))

    def im2col(self, transposed: bool) -> Lazy:
        window, found = self.window, None
        is_matrix = {*self.taps, *window.stride, window.groups} == {1} and not (any(window.padding) or self.joins)
        if is_matrix and prologue.is_read_once(transposed, self.rows, self.outputs):
            matrix = reshaped(viewed(self.x, ops.permute, CHANNELS_LAST), (self.rows, self.channels))
            found = prologue.computing(self.lowering, self.node.args[0], matrix, False)
        operand, kernel = found or (None, None)
        launches = list(self._gemms(operand))
        if self.packs and not transposed:
            launches = [gemm.with_prepacked_b(self.lowering, product) for product in launches]
        launches = [gemm.oriented(product, transposed) for product in launches]
        gemm.launch(self.lowering, "gemm", launches, self.acc, self.outputs, prologue=kernel)
        return Lazy.of(self.acc)

    def winograd(self) -> Lazy:
        gemm.launch(self.lowering, "winograd", list(self._gemms()), self.acc, self.outputs, largest_unit=1)
        return Lazy.of(self.acc)

    def kn2row(self) -> Lazy:
        """Too few outputs to fill a vector: multiplies each pixel by every tap, then adds up what lands on a result."""
        (count, channels, *size), window = self.x.meta.shape, self.window
        weights = self.lowering.in_order(self.weight, (1, 2, 3, 0) if window.transposed else CHANNELS_LAST)
        image = self.lowering.in_order(self.x, CHANNELS_LAST)
        left, right = (Operand(*located(view), False, 0, channels, 1, channels) for view in (weights, image))
        acc = Buffer(self.node.meta.like((self.outputs, *self.taps, count, *size)))
        rows, pixels = self.outputs * math.prod(self.taps), count * expr.product(size)
        product = Gemm(rows, pixels, channels, 1, 1, False, False, False, left, right, Output())
        gemm.launch(self.lowering, "gemm", [product], acc, pixels)

        spare = [(0, -taps % stride) for taps, stride in zip(self.taps, window.stride, strict=True)]
        reach = [self.taps[i] + window.padding[i] + window.stride[i] for i in range(2)]
        terms = padded(Lazy.of(acc), [(0, 0), *spare, (0, 0), *zip(reach, reach, strict=True)], 0)

        def source(axis: int, place: Size, turn: Size) -> tuple[Size, Size]:
            """The tap, and the pixel of the padded image."""
            stride, padding = window.stride[axis], window.padding[axis]
            if not window.transposed:
                return turn, place + turn - padding + reach[axis]
            return (place + padding) % stride + turn * stride, (place + padding) // stride - turn + reach[axis]

        def term(index: Index) -> Op:
            (u, y), (v, x) = (source(axis, index[2 + axis], index[4 + axis]) for axis in range(2))
            return terms.at((index[1], u, v, index[0], y, x))

        turns = [expr.ceildiv(taps, stride) for taps, stride in zip(self.taps, window.stride, strict=True)]
        each = Lazy(self.node.meta.like((*self.node.meta.shape, *turns)), term, [terms])
        return self.lowering.program.realize(reduce(self.lowering, self.node, "sum", each, [4, 5]), range(4))


def ways(self: Lowering, node: Node, x: Lazy, weight: Lazy, *options: Any) -> Choices:
    window = Window(*options)
    if not is_supported(x, weight.meta.shape, window):
        return {}
    it = _Convolution(self, node, x, weight, window)
    if is_depthwise(weight.meta.shape, window):
        return {"depthwise": it.depthwise}
    taps, outputs = math.prod(it.taps), hint(it.outputs) // window.groups
    kinds = [
        "rows" if {taps, *window.stride} == {1} else "im2col",
        "frozen" if it.packs else "weights" if taps > 1 else "columns" if window.transposed else "rows",
    ]
    product = it.rows, outputs, it.channels * taps // len(it.phases), kinds
    found = gemm.both_orientations("im2col", *product, it.im2col)
    is_plain = {*window.stride, *window.dilation, window.groups} == {1}
    uses_every_tap = is_plain or (window.groups == 1 and {*window.dilation, int(window.transposed)} == {1})
    if uses_every_tap and taps > 1 and outputs <= FEW_OUTPUTS and outputs * taps <= 2 * it.channels:
        return {"kn2row": it.kn2row} | found
    fits = it.taps == (3, 3) and it.channels in WINOGRAD_CHANNELS and outputs >= FEW_CHANNELS
    if is_plain and fits and x.meta.dtype == torch.float32:
        direct = min(gemm.cycles(*product, transposed) for transposed in (False, True))
        pays = _winograd_cycles(node.meta.shape, it.channels) * WINOGRAD_MARGIN < direct
        return {"winograd": it.winograd} | found if pays else found | {"winograd": it.winograd}
    return found


def gradient_ways(self: Lowering, node: Node, grad: Lazy, x: Lazy, shape: Any, *options: Any) -> Choices:
    window = Window(*options[:3], False, (0, 0), options[3])  # type: ignore[call-arg]
    if not is_supported(x, shape, window):
        return {}
    (outputs, channels, height, width), groups = shape, window.groups
    pixels, taps, joins = grad.meta.numel // outputs, height * width, joins_taps(x.meta.shape[1], window)
    [y], [z] = (phases_along(window, i, x.meta.shape[2 + i], shape[2 + i], grad.meta.shape[2 + i]) for i in range(2))

    def grads() -> Operand:
        return Operand(*located(self.in_order(grad, CHANNELS_LAST)), True, outputs // groups, outputs, 1, outputs)

    def depthwise() -> Lazy:
        split_k = max(1, min(hint(pixels) // 64, gemm.MAX_SPLIT_K))
        acc = Buffer(node.meta.like((split_k, outputs, 1, height, width), order=(0, 2, 3, 4, 1)))
        image = as_im2col(stored_image(self, x, window), y.image, z.image, 1, groups)
        arguments = flattened(pixels, outputs, split_k, image, grads(), Output(split_rows=taps))
        work = pixels * outputs * taps * 2
        self.program.steps.append(Template("depthwise_weight_gradient", (arguments,), (acc,), work, (outputs, outputs)))
        return gemm.sum_splits(self, node, acc)

    def im2col(transposed: bool) -> Lazy:
        rows, columns, image = outputs // groups, taps * channels, stored_image(self, x, window)
        split_k = gemm.split_k_factor(rows, columns, pixels, groups)
        segment = channels if joins or taps == 1 or split_k > 1 else segment_of(channels, taps, GRADIENT_SEGMENT_K)
        across, run = (joined(z, image), channels * width) if joins else (z, segment)
        right = as_im2col(image, y.image, across.image, groups, run, k_in_rows=True)
        output = Output(batch_rows=rows, split_rows=outputs)
        product = Gemm(rows, columns, pixels, groups, split_k, False, False, False, grads(), right, output)
        acc = Buffer(node.meta.like((split_k, outputs, channels // segment, height, width, segment)))
        gemm.launch(self, "gemm", [gemm.oriented(product, transposed)], acc, columns)
        return reshaped(viewed(gemm.sum_splits(self, node, acc), ops.permute, (0, 1, 4, 2, 3)), shape)

    if is_depthwise(shape, window):
        return {"depthwise": depthwise}
    return gemm.both_orientations("im2col", outputs // groups, taps * channels, pixels, ["columns"] * 2, im2col)
