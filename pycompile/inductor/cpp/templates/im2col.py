"""Implicit im2col: describes a convolution's image and weights as the matrices that the templates read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pycompile.inductor.cpp.templates.structs import (
    FLOAT_DTYPES,
    MAX_DEPTHWISE_TAPS,
    Axis,
    Operand,
    Output,
    address_of,
    type_of,
)
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import padded
from pycompile.prims.decompositions.products import Window
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

CHANNELS_LAST = (0, 2, 3, 1)
FEW_CHANNELS = 16  # below this, a tap's channels are too short a run
MAX_PHASES = 16


class Phase(NamedTuple):
    """Along one axis: the pixels of the result that are `spacing` apart from `first` on, and the taps that they use."""

    first: int
    spacing: int
    image: Axis
    weight: Axis


def phases_along(window: Window, axis: int, size: Size, taps: int, length: Size) -> Iterator[Phase]:
    """The phases along an axis: one, or one for each step of a transposed convolution's stride.

    `size` is the image's and `length` the result's. Strides in memory are still to be filled in.
    """
    stride, padding, dilation = (hint(values[axis]) for values in (window.stride, window.padding, window.dilation))
    if not window.transposed:
        image = Axis(pixels=length, taps=taps, step=stride, dilation=dilation, origin=-padding, size=size)
        yield Phase(first=0, spacing=1, image=image, weight=Axis(taps=taps, size=taps))
        return
    common = math.gcd(stride, dilation)
    for first in range(stride):
        used = [tap for tap in range(taps) if (first + padding - tap * dilation) % stride == 0]
        tap = min(used, default=0)
        image = Axis(
            pixels=expr.ceildiv(length - first, stride),
            taps=len(used),
            dilation=-dilation // common,
            origin=(first + padding - tap * dilation) // stride,
            size=size,
        )
        weight = Axis(taps=len(used), dilation=stride // common, origin=tap, size=taps)
        yield Phase(first=first, spacing=stride, image=image, weight=weight)


def is_supported(x: Lazy, shape: Sequence[Size], window: Window) -> bool:
    numbers = (*shape, *window.stride, *window.padding, *window.dilation, window.groups, x.meta.shape[1])
    if len(shape) != 4 or x.meta.dtype not in FLOAT_DTYPES or not all(isinstance(n, int) for n in numbers):
        return False
    if window.transposed and hint(expr.product(window.stride)) > MAX_PHASES:
        return False
    if is_depthwise(shape, window):
        return hint(expr.product(shape[2:])) <= MAX_DEPTHWISE_TAPS
    return window.groups == 1 or min(hint(shape[1]), hint(shape[0]) // window.groups) >= FEW_CHANNELS


def is_depthwise(shape: Sequence[Size], window: Window) -> bool:
    return window.groups > 1 and tuple(shape[:2]) == (window.groups, 1)


def segment_of(channels: int, taps: int, k: int) -> int:
    """How many channels, with all their taps, make up a block of about `k`. They lie together among the weights."""
    return max((n for n in range(8, max(k // max(taps, 1), 16) + 1, 8) if channels % n == 0), default=channels)


def as_im2col(view: Strided, y: Axis, x: Axis, groups: int, segment: int, k_in_rows: bool = False) -> Operand:
    """An image with channels last, as the matrix of its patches. Under a 1x1 window that may be a plain matrix."""
    images, channels, height, width = view.meta.shape
    image_stride, _, y_stride, x_stride = view.meta.strides
    operand = Operand(
        data=address_of(view),
        type=type_of(view),
        k_in_rows=k_in_rows,
        batch_stride=channels // groups,
        image_stride=image_stride,
        segment=segment,
    )
    if (y, x) == (Axis(pixels=height, size=height), Axis(pixels=width, size=width)):
        steps = [(image_stride, images), (y_stride, height), (x_stride, width)]
        steps = [entry for entry in steps if entry[1] != 1] or steps[:1]
        if all(outer == inner * size for (outer, _), (inner, size) in itertools.pairwise(steps)):
            return replace(operand, image_stride=steps[-1][0], segment=channels // groups)
    return replace(operand, y=replace(y, stride=y_stride), x=replace(x, stride=x_stride))


def as_weights(view: Strided, y: Axis, x: Axis, window: Window, segment: int) -> Operand:
    """A convolution's weights, as a matrix with a row for each output. With one tap that may be a plain matrix."""
    strides = view.meta.strides
    batch_stride = strides[0] * (view.meta.shape[0] // window.groups)
    outputs, inputs = (1, 0) if window.transposed else (0, 1)
    if y.taps * x.taps == 1 and 1 in strides[:2]:
        outer, inner = (outputs, inputs) if strides[inputs] == 1 else (inputs, outputs)
        return Operand(
            data=address_of(view, y.origin * strides[2] + x.origin * strides[3]),
            type=type_of(view),
            k_in_rows=inner == outputs,
            batch_stride=batch_stride,
            image_stride=strides[outer],
            segment=view.meta.shape[inner],
        )
    return Operand(
        data=address_of(view),
        type=type_of(view),
        batch_stride=batch_stride,
        image_stride=strides[outputs],
        channel_stride=strides[inputs],
        segment=segment,
        y=replace(y, stride=strides[2]),
        x=replace(x, stride=strides[3]),
    )


def joins_taps(channels: Size, window: Window) -> bool:
    """Whether a line of taps is read as one run, from an image that is padded in memory, as suits few channels."""
    return hint(channels) < FEW_CHANNELS and window.groups == 1 and window.dilation[1] == 1 and not window.transposed


def stored_image(ctx: Lowering, x: Lazy, window: Window) -> Strided:
    if not joins_taps(x.meta.shape[1], window):
        return ctx.with_unit_stride(x, [1], CHANNELS_LAST)
    margins = [(0, 0)] * 3 + [(window.padding[1], window.padding[1])]
    return ctx.in_order(padded(x, margins, 0), CHANNELS_LAST)


def joined(phase: Phase, image: Strided) -> Phase:
    return phase._replace(image=replace(phase.image, taps=1, origin=0, size=image.meta.shape[3]), weight=Axis())


def as_output(y: Phase, x: Phase, height: Size, width: Size, channels: Size) -> Output:
    if y.spacing == x.spacing == 1:
        return Output(batch_columns=channels)
    return Output(
        first_row=y.first * width + x.first,
        height=y.image.pixels,
        width=x.image.pixels,
        image_rows=height * width,
        y_rows=y.spacing * width,
        x_rows=x.spacing,
        batch_columns=channels,
    )
