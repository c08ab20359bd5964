"""Describes a convolution's image and weights as the matrices that the templates read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pycompile.inductor.cpp.templates.abi import ELEMENT_TYPES, Axis, Operand, Output, located
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import padded
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

CHANNELS_LAST = (0, 2, 3, 1)
FEW_CHANNELS = 16  # below this, a tap's channels are too short a run
MAX_PHASES, MAX_DEPTHWISE_TAPS = 16, 1024


class Phase(NamedTuple):
    """Along one axis: the pixels of the result that are `spacing` apart from `first` on, and the taps that they use."""

    first: int
    spacing: int
    image: Axis
    weight: Axis


def phases_along(window: Any, axis: int, size: Size, taps: int, length: Size) -> Iterator[Phase]:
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


def is_supported(x: Lazy, shape: Sequence[Size], window: Window) -> bool:
    numbers = (*shape, *window.stride, *window.padding, *window.dilation, window.groups, x.meta.shape[1])
    if len(shape) != 4 or x.meta.dtype not in ELEMENT_TYPES or not all(isinstance(n, int) for n in numbers):
        return False
    if window.transposed and hint(expr.product(window.stride)) > MAX_PHASES:
        return False
    if is_depthwise(shape, window):
        return hint(expr.product(shape[2:])) <= MAX_DEPTHWISE_TAPS
    return window.groups == 1 or min(hint(shape[1]), hint(shape[0]) // window.groups) >= FEW_CHANNELS


def is_depthwise(shape: Sequence[Size], window: Window) -> bool:
    return window.groups > 1 and tuple(shape[:2]) == (window.groups, 1)


def segment_of(channels: int, taps: int, k: int) -> int:
    """So many channels, with all their taps, lie together among the weights and make up a block of the depth."""
    return max((n for n in range(8, max(k // max(taps, 1), 16) + 1, 8) if channels % n == 0), default=channels)


def as_im2col(view: Strided, y: Axis, x: Axis, groups: int, segment: int, k_in_rows: bool = False) -> Operand:
    (_, channels, height, width), (image_stride, _, y_stride, x_stride) = view.meta.shape, view.meta.strides
    if (y, x) == (Axis(height, size=height), Axis(width, size=width)):
        steps = [(image_stride, view.meta.shape[0]), (y_stride, height), (x_stride, width)]
        steps = [entry for entry in steps if entry[1] != 1] or steps[:1]
        if all(outer == inner * size for (outer, _), (inner, size) in itertools.pairwise(steps)):
            return Operand(*located(view), k_in_rows, channels // groups, steps[-1][0], 1, channels // groups)
    y, x = y._replace(stride=y_stride), x._replace(stride=x_stride)
    return Operand(*located(view), k_in_rows, channels // groups, image_stride, 1, segment, y, x)


def as_weights(view: Strided, y: Axis, x: Axis, window: Window, segment: int) -> Operand:
    strides, batch_stride = view.meta.strides, view.meta.strides[0] * (view.meta.shape[0] // window.groups)
    outputs, inputs = (1, 0) if window.transposed else (0, 1)
    y, x = y._replace(stride=strides[2]), x._replace(stride=strides[3])
    if y.taps * x.taps == 1 and 1 in strides[:2]:
        start = located(view, y.origin * y.stride + x.origin * x.stride)
        outer, inner = (outputs, inputs) if strides[inputs] == 1 else (inputs, outputs)
        return Operand(*start, inner == outputs, batch_stride, strides[outer], 1, view.meta.shape[inner])
    return Operand(*located(view), False, batch_stride, strides[outputs], strides[inputs], segment, y, x)


def joins_taps(channels: Size, window: Window) -> bool:
    """With few channels, a whole line of taps is read as one run, from an image that is padded in memory."""
    return hint(channels) < FEW_CHANNELS and window.groups == 1 and window.dilation[1] == 1 and not window.transposed


def stored_image(self: Lowering, x: Lazy, window: Window) -> Strided:
    if not joins_taps(x.meta.shape[1], window):
        return self.with_unit_stride(x, [1], CHANNELS_LAST)
    margins = [(0, 0)] * 3 + [(window.padding[1], window.padding[1])]
    return self.in_order(padded(x, margins, 0), CHANNELS_LAST)


def joined(phase: Phase, image: Strided) -> Phase:
    return phase._replace(image=phase.image._replace(taps=1, origin=0, size=image.meta.shape[3]), weight=Axis())


def as_output(y: Phase, x: Phase, height: Size, width: Size, channels: Size) -> Output:
    if y.spacing == x.spacing == 1:
        return Output(batch_columns=channels)
    place = y.first * width + x.first, y.image.pixels, x.image.pixels, height * width, y.spacing * width, x.spacing
    return Output(*place, batch_columns=channels)
