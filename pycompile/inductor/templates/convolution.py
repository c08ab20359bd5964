"""Convolutions with channels last: the product of the weights and a matrix of patches, which is never stored whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.graph import Node
from pycompile.inductor.lazy import Lazy
from pycompile.inductor.loops import Buffer, Strided, Template
from pycompile.inductor.lowering import Lowering
from pycompile.inductor.rules import converted, padded, reshaped, viewed
from pycompile.inductor.templates import product as products
from pycompile.inductor.templates import prologue
from pycompile.inductor.templates.arguments import (
    ELEMENT_TYPES,
    Axis,
    Operand,
    Output,
    Product,
    Ways,
    flattened,
    lanes,
    located,
)
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

CHANNELS_LAST = (0, 2, 3, 1)
FEW_CHANNELS = 16  # below this, a tap's channels are too short a run
MOST_PHASES, MOST_DEPTHWISE_TAPS = 16, 1024
WINOGRAD_CHANNELS = range(FEW_CHANNELS, 513)
WINOGRAD_MARGIN = 1.25  # it rounds more, so it must be clearly faster
SEGMENT_DEPTH, GRADIENT_SEGMENT_DEPTH = 576, 320


class Phase(NamedTuple):
    """Along one axis: the pixels of the result that are `spacing` apart from `first` on, and the taps that they use."""

    first: int
    spacing: int
    image: Axis
    weight: Axis


def _phases(window: Any, axis: int, size: Size, taps: int, length: Size) -> Iterator[Phase]:
    """`size` is the image's and `length` the result's. Strides in memory are still to be filled in."""
    stride, padding, dilation = (values[axis] for values in window[:3])
    if not window.transposed:
        yield Phase(0, 1, Axis(length, taps, stride, dilation, -padding, size), Axis(taps=taps, size=taps))
        return
    common = math.gcd(stride, dilation)
    for first in range(stride):
        used = [tap for tap in range(taps) if (first + padding - tap * dilation) % stride == 0]
        tap = min(used, default=0)
        origin = (first + padding - tap * dilation) // stride
        image = Axis(expr.ceildiv(length - first, stride), len(used), 1, -dilation // common, origin, size)
        yield Phase(first, stride, image, Axis(1, len(used), 1, stride // common, tap, taps))


def _is_supported(x: Lazy, shape: Sequence[Size], window: Window) -> bool:
    numbers = (*shape, *window.stride, *window.padding, *window.dilation, window.groups, x.meta.shape[1])
    if len(shape) != 4 or x.meta.dtype not in ELEMENT_TYPES or not all(isinstance(n, int) for n in numbers):
        return False
    if window.transposed and hint(expr.product(window.stride)) > MOST_PHASES:
        return False
    if _is_depthwise(shape, window):
        return hint(expr.product(shape[2:])) <= MOST_DEPTHWISE_TAPS
    return window.groups == 1 or min(hint(shape[1]), hint(shape[0]) // window.groups) >= FEW_CHANNELS


def _is_depthwise(shape: Sequence[Size], window: Window) -> bool:
    return window.groups > 1 and tuple(shape[:2]) == (window.groups, 1)


def _segment(channels: int, taps: int, depth: int) -> int:
    """So many channels, with all their taps, lie together among the weights and make up a block of the depth."""
    return max((n for n in range(8, max(depth // max(taps, 1), 16) + 1, 8) if channels % n == 0), default=channels)


def _patches(view: Strided, y: Axis, x: Axis, groups: int, segment: int, depth_in_rows: bool = False) -> Operand:
    (_, channels, height, width), (image_stride, _, y_stride, x_stride) = view.meta.shape, view.meta.strides
    if (y, x) == (Axis(height, size=height), Axis(width, size=width)):
        steps = [(image_stride, view.meta.shape[0]), (y_stride, height), (x_stride, width)]
        steps = [entry for entry in steps if entry[1] != 1] or steps[:1]
        if all(outer == inner * size for (outer, _), (inner, size) in itertools.pairwise(steps)):
            return Operand(*located(view), depth_in_rows, channels // groups, steps[-1][0], 1, channels // groups)
    y, x = y._replace(stride=y_stride), x._replace(stride=x_stride)
    return Operand(*located(view), depth_in_rows, channels // groups, image_stride, 1, segment, y, x)


def _weights(view: Strided, y: Axis, x: Axis, window: Window, segment: int) -> Operand:
    strides, batch_stride = view.meta.strides, view.meta.strides[0] * (view.meta.shape[0] // window.groups)
    outputs, inputs = (1, 0) if window.transposed else (0, 1)
    y, x = y._replace(stride=strides[2]), x._replace(stride=strides[3])
    if y.taps * x.taps == 1 and 1 in strides[:2]:
        start = located(view, y.origin * y.stride + x.origin * x.stride)
        outer, inner = (outputs, inputs) if strides[inputs] == 1 else (inputs, outputs)
        return Operand(*start, inner == outputs, batch_stride, strides[outer], 1, view.meta.shape[inner])
    return Operand(*located(view), False, batch_stride, strides[outputs], strides[inputs], segment, y, x)


def _joins_taps(channels: Size, window: Window) -> bool:
    """With few channels, a whole line of taps is read as one run, from an image that is padded in memory."""
    return hint(channels) < FEW_CHANNELS and window.groups == 1 and window.dilation[1] == 1 and not window.transposed


def _image(self: Lowering, x: Lazy, window: Window) -> Strided:
    if not _joins_taps(x.meta.shape[1], window):
        return self.with_unit_stride(x, [1], CHANNELS_LAST)
    margins = [(0, 0)] * 3 + [(window.padding[1], window.padding[1])]
    return self.in_order(padded(x, margins, 0), CHANNELS_LAST)


def _joined(phase: Phase, image: Strided) -> Phase:
    return phase._replace(image=phase.image._replace(taps=1, origin=0, size=image.meta.shape[3]), weight=Axis())


def _output(y: Phase, x: Phase, height: Size, width: Size, channels: Size) -> Output:
    if y.spacing == x.spacing == 1:
        return Output(batch_columns=channels)
    place = y.first * width + x.first, y.image.pixels, x.image.pixels, height * width, y.spacing * width, x.spacing
    return Output(*place, batch_columns=channels)


def _winograd_cycles(shape: Sequence[Size], inputs: int) -> float:
    """To compare with `products.cycles`."""
    count, outputs, height, width = map(hint, shape)
    tiles, output_blocks = count * -(-height // 4) * -(-width // 4), -(-outputs // min(128, 16384 // inputs))
    transforms = tiles * (inputs * output_blocks + outputs) * 300 / lanes() + inputs * outputs * 30
    return 36 * tiles * inputs * outputs / (1.8 * lanes()) + transforms


def ways(self: Lowering, node: Node, x: Lazy, weight: Lazy, *options: Any) -> Ways:
    window, shape = Window(*options), weight.meta.shape
    if not _is_supported(x, shape, window):
        return {}
    (count, outputs, height, width), groups = node.meta.shape, window.groups
    channels, joins = hint(x.meta.shape[1]) // groups, _joins_taps(x.meta.shape[1], window)
    axes = [_phases(window, i, x.meta.shape[2 + i], hint(shape[2 + i]), node.meta.shape[2 + i]) for i in range(2)]
    phases, sums = list(itertools.product(*axes)), Buffer(node.meta.like(node.meta.shape, order=CHANNELS_LAST))
    packs = node.args[1] in self.frozen and x.meta.dtype == torch.float32

    def depthwise() -> Lazy:
        image, taps = _image(self, x, window), self.in_order(converted(weight, torch.float32), (1, 2, 3, 0))
        launches = [
            flattened(
                (count * y.image.pixels * z.image.pixels, outputs, 1),
                _patches(image, y.image, z.image, 1, groups),
                _weights(taps, y.weight, z.weight, window, groups),
                _output(y, z, height, width, 0),
            )
            for y, z in phases
        ]
        work = node.meta.numel * expr.product(shape[2:]) * 2
        self.program.steps.append(Template("depthwise", tuple(launches), (sums,), work, (outputs, outputs)))
        return Lazy.of(sums)

    def direct(computed: Operand | None = None) -> Iterator[Product]:
        image: Any = computed or _image(self, x, window)
        weights = self.in_order(weight, CHANNELS_LAST) if joins else self.strided(weight)
        for y, z in phases:
            taps = hint(y.image.taps * z.image.taps)
            segment = _segment(channels, taps, SEGMENT_DEPTH) if taps > 1 else channels
            if joins:
                z, segment = _joined(z, image), channels * hint(shape[3])
                weights = weights._replace(meta=weights.meta._replace(strides=ops.replaced(weights.meta.strides, 1, 1)))
            left = computed or _patches(image, y.image, z.image, groups, segment)
            right = _weights(weights, y.weight, z.weight, window, segment)
            sizes = count * y.image.pixels * z.image.pixels, outputs // groups, taps * channels, groups, 1
            yield Product(*sizes, False, False, False, left, right, _output(y, z, height, width, outputs // groups))

    def tiles(transposed: bool) -> Lazy:
        is_matrix = is_pointwise and {*window.stride, groups} == {1} and not (any(window.padding) or joins)
        found = None
        if is_matrix and prologue.is_read_once(transposed, rows, outputs):
            matrix = reshaped(viewed(x, ops.permute, CHANNELS_LAST), (rows, channels))
            found = prologue.computing(self, node.args[0], matrix, False)
        operand, kernel = found or (None, None)
        launches = [products.with_packed_right(self, p) if packs and not transposed else p for p in direct(operand)]
        launches = [products.oriented(product, transposed) for product in launches]
        products.launch(self, "product", launches, sums, outputs, prologue=kernel)
        return Lazy.of(sums)

    def by_winograd() -> Lazy:
        products.launch(self, "winograd", list(direct()), sums, outputs, largest_unit=1)
        return Lazy.of(sums)

    if _is_depthwise(shape, window):
        return {"depthwise": depthwise}
    is_pointwise = set(shape[2:]) == {1}
    kinds = [
        "rows" if is_pointwise and set(window.stride) == {1} else "patches",
        "frozen" if packs else "weights" if not is_pointwise else "columns" if window.transposed else "rows",
    ]
    rows, depth = count * height * width // len(phases), channels * expr.product(shape[2:]) // len(phases)
    found = products.both_ways("tiles", rows, outputs // groups, depth, kinds, tiles)
    is_plain = {*window.stride, *window.dilation, groups} == {1} and x.meta.dtype == torch.float32
    if is_plain and shape[2:] == (3, 3) and channels in WINOGRAD_CHANNELS and hint(outputs) >= FEW_CHANNELS:
        time = _winograd_cycles(node.meta.shape, channels)
        pays = time * WINOGRAD_MARGIN < min(
            products.cycles(rows, outputs, depth, kinds, transposed) for transposed in (False, True)
        )
        return {"winograd": by_winograd} | found if pays else found | {"winograd": by_winograd}
    return found


def gradient_ways(self: Lowering, node: Node, grad: Lazy, x: Lazy, shape: Any, *options: Any) -> Ways:
    window = Window(*options[:3], False, (0, 0), options[3])  # type: ignore[call-arg]
    if not _is_supported(x, shape, window):
        return {}
    (outputs, channels, height, width), groups = shape, window.groups
    pixels, taps, joins = grad.meta.numel // outputs, height * width, _joins_taps(x.meta.shape[1], window)
    [y], [z] = (_phases(window, i, x.meta.shape[2 + i], shape[2 + i], grad.meta.shape[2 + i]) for i in range(2))

    def slopes() -> Operand:
        return Operand(*located(self.in_order(grad, CHANNELS_LAST)), True, outputs // groups, outputs, 1, outputs)

    def depthwise() -> Lazy:
        parts = max(1, min(hint(pixels) // 64, products.MOST_PARTS))
        sums = Buffer(node.meta.like((parts, outputs, 1, height, width), order=(0, 2, 3, 4, 1)))
        image = _patches(_image(self, x, window), y.image, z.image, 1, groups)
        arguments = flattened(pixels, outputs, parts, image, slopes(), Output(part_rows=taps))
        work = pixels * outputs * taps * 2
        self.program.steps.append(Template("depthwise_gradient", (arguments,), (sums,), work, (outputs, outputs)))
        return products.total_of_parts(self, node, sums)

    def tiles(transposed: bool) -> Lazy:
        rows, columns, image = outputs // groups, taps * channels, _image(self, x, window)
        parts = products.part_count(rows, columns, pixels, groups)
        segment = channels if joins or taps == 1 or parts > 1 else _segment(channels, taps, GRADIENT_SEGMENT_DEPTH)
        across, run = (_joined(z, image), channels * width) if joins else (z, segment)
        right = _patches(image, y.image, across.image, groups, run, depth_in_rows=True)
        output = Output(batch_rows=rows, part_rows=outputs)
        product = Product(rows, columns, pixels, groups, parts, False, False, False, slopes(), right, output)
        sums = Buffer(node.meta.like((parts, outputs, channels // segment, height, width, segment)))
        products.launch(self, "product", [products.oriented(product, transposed)], sums, columns)
        return reshaped(viewed(products.total_of_parts(self, node, sums), ops.permute, (0, 1, 4, 2, 3)), shape)

    if _is_depthwise(shape, window):
        return {"depthwise": depthwise}
    return products.both_ways("tiles", outputs // groups, taps * channels, pixels, ["columns"] * 2, tiles)
