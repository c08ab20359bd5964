"""Convolutions with pixels in lanes, for what suits no GEMM: few channels, or float64. Stencils are plain loops."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.im2col import Phase, phases_along
from pycompile.inductor.cpp.templates.planar import Shapes
from pycompile.inductor.cpp.templates.structs import DirectAxis, DirectConvolution, address_of, flattened
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Op
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Address, Strided, Template
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, padded
from pycompile.prims import ops
from pycompile.prims.core import compute_dtype
from pycompile.prims.decompositions.products import Window
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

MAX_STENCIL_TERMS = 27
MAX_STENCIL_OUTPUTS = 2  # of a group. Each reads the image anew.
MIN_WIDTH, MIN_PADDED_WIDTH = 4, 32  # of a stencil. Its borders are slow.
GRADIENT_TASKS = 16


def _phases(window: Window, x: Index, taps: Index, result: Index) -> list[tuple[Phase, ...]]:
    """The ordinary convolutions that make up one, each with its taps in the order of the pixels that they meet."""

    def rising(phase: Phase) -> Phase:
        image, weight, last = phase.image, phase.weight, hint(phase.image.taps) - 1
        if not window.transposed:
            return phase
        image = replace(image, origin=image.origin + max(last, 0) * image.dilation, dilation=-image.dilation)
        weight = replace(weight, origin=weight.origin + last * weight.dilation, dilation=-weight.dilation)
        return phase._replace(image=image, weight=weight)

    axes = [phases_along(window, i, x[i], hint(taps[i]), result[i]) for i in range(len(taps))]
    return list(itertools.product(*[map(rising, axis) for axis in axes]))


def _filters(weight: Lazy, window: Window, phase: Sequence[Phase]) -> Lazy:
    """The weights of a phase, as those of an ordinary convolution."""
    if not window.transposed:
        return weight
    inputs, outputs = weight.meta.shape[0] // window.groups, weight.meta.shape[1]

    def element(index: Index) -> Op:
        output, channel, *taps = index
        places = [axis.weight.origin + tap * axis.weight.dilation for axis, tap in zip(phase, taps, strict=True)]
        return weight.at((output // outputs * inputs + channel, output % outputs, *places))

    shape = (window.groups * outputs, inputs, *[axis.image.taps for axis in phase])
    return Lazy(weight.meta.like(shape), element, [weight])


def _with_margins(x: Lazy, starts: Index, lengths: Index) -> Lazy:
    """So many pixels of an image from `starts` on, with zeros outside it."""
    sizes = x.meta.shape[2:]
    margins = [(-start, start + length - size) for start, length, size in zip(starts, lengths, sizes, strict=True)]
    return padded(converted(x, compute_dtype(x.meta.dtype)), [(0, 0), (0, 0), *margins], 0)


class _Image:
    """An image in memory as the template reads it: padded for all phases, and split by the steps of the window."""

    def __init__(self, ctx: Lowering, x: Lazy, phases: Sequence[Sequence[Phase]]) -> None:
        by_axis = [[phase.image for phase in axis] for axis in zip(*phases, strict=True)]
        self.starts = [min(hint(each.origin) for each in axis) for axis in by_axis]
        steps = [axis[0].step for axis in by_axis]
        lengths = [
            functools.reduce(
                expr.maximum,
                [x.pixels + (x.origin - start + max(hint(x.taps) - 1, 0) * x.dilation) // x.step for x in axis],
            )
            for axis, start in zip(by_axis, self.starts, strict=True)
        ]
        whole = _with_margins(x, self.starts, [length * step for length, step in zip(lengths, steps, strict=True)])
        self.rank = rank = len(steps)

        def element(index: Index) -> Op:
            parts = zip(index[2 : 2 + rank], index[2 + rank :], steps, strict=True)
            return whole.at((*index[:2], *[pixel * step + within for within, pixel, step in parts]))

        split = Lazy(whole.meta.like((*x.meta.shape[:2], *steps, *lengths)), element, [whole])
        self.view = ctx.in_order(split, range(split.meta.ndim))

    def job(self, phase: Sequence[Phase], groups: int, weights: Address, result: Strided) -> DirectConvolution:
        images, channels = self.view.meta.shape[:2]
        strides, result_strides = self.view.meta.strides, result.meta.strides
        axes = [DirectAxis()] * (3 - self.rank)
        image_offset: Size = 0
        result_offset: Size = 0
        for dim, (axis, start) in enumerate(zip(phase, self.starts, strict=True), 2):
            image_offset += (axis.image.origin - start) * strides[dim + self.rank]
            result_offset += axis.first * result_strides[dim]
            axes.append(
                DirectAxis(
                    pixels=axis.image.pixels,
                    taps=axis.image.taps,
                    step=axis.image.step,
                    dilation=axis.image.dilation,
                    stride=strides[dim + self.rank],
                    phase_stride=strides[dim],
                    result_stride=axis.spacing * result_strides[dim],
                )
            )
        return DirectConvolution(
            is_double=self.view.meta.dtype == torch.float64,
            images=images,
            groups=groups,
            inputs=channels // groups,
            outputs=result.meta.shape[1] // groups,
            image=address_of(self.view, image_offset),
            image_stride=strides[0],
            channel_stride=strides[1],
            weights=weights,
            result=address_of(result, result_offset),
            result_image_stride=result_strides[0],
            result_channel_stride=result_strides[1],
            z=axes[0],
            y=axes[1],
            x=axes[2],
        )


def _direct(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window) -> Lazy:
    result = Buffer(node.tensor.like(node.tensor.shape))
    phases = _phases(window, x.meta.shape[2:], weight.meta.shape[2:], node.tensor.shape[2:])
    image = _Image(ctx, x, phases)
    jobs = []
    for phase in phases:
        filters = _filters(converted(weight, node.tensor.dtype), window, phase)
        stored = ctx.in_order(filters, range(filters.meta.ndim)) if filters.meta.numel else image.view
        jobs.append(image.job(phase, window.groups, address_of(stored), Strided(result, result.meta)))
    work = node.tensor.numel * (weight.meta.numel // node.tensor.shape[1] // len(phases) + 8)
    ctx.program.steps.append(Template("direct_convolution", tuple(map(flattened, jobs)), (result,), work))
    return Lazy.of(result)


def _stencil(ctx: Lowering, node: Node, window: Window) -> Lazy:
    """A sum of shifted images, which fuses with its neighbours."""
    x, weight = (ctx.for_rereading(node, position) for position in range(2))
    dtype = node.tensor.dtype
    [phase] = _phases(window, x.meta.shape[2:], weight.meta.shape[2:], node.tensor.shape[2:])
    axes = [axis.image for axis in phase]
    lengths = [axis.pixels + (axis.taps - 1) * axis.dilation for axis in axes]
    image = _with_margins(x, [axis.origin for axis in axes], lengths)
    filters = _filters(converted(weight, dtype), window, phase)
    outputs, inputs = filters.meta.shape[0] // window.groups, filters.meta.shape[1]
    terms = list(itertools.product(*[range(hint(size)) for size in filters.meta.shape[1:]]))

    def term(index: Index, channel: int, *taps: int) -> Op:
        batch, output, *pixel = index
        place = [at + tap * axis.dilation for at, tap, axis in zip(pixel, taps, axes, strict=True)]
        value = image.at((batch, output // outputs * inputs + channel, *place))
        return simplify.apply(ops.mul, dtype, value, filters.at((output, channel, *taps)))

    def element(index: Index) -> Op:
        return functools.reduce(functools.partial(simplify.apply, ops.add, dtype), [term(index, *at) for at in terms])

    result = Lazy(node.tensor, element, [image, filters], cost=2 * len(terms))
    result.length += 2 * len(terms)
    return result if ctx.usage.uses[node] == 1 else ctx.program.realize(result)


def choices(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Choices:
    """`options` are the fields of a `Window`."""
    shapes, window = Shapes.of(node), Window._make(options)
    if not shapes.fits_direct:
        return {}
    direct: Choices = {"direct": TemplateChoice(functools.partial(_direct, ctx, node, x, weight, window))}
    if set(window.stride) != {1} or shapes.inputs * shapes.taps > MAX_STENCIL_TERMS:
        return direct
    stencil: Choices = {"stencil": TemplateChoice(functools.partial(_stencil, ctx, node, window), is_memory_bound=True)}
    has_borders = window.transposed or window.padding[-1] != 0
    width = hint(node.tensor.shape[-1])
    suits = shapes.outputs <= MAX_STENCIL_OUTPUTS and width >= (MIN_PADDED_WIDTH if has_borders else MIN_WIDTH)
    return stencil | direct if suits else direct | stencil


def gradient_choices(ctx: Lowering, node: Node, grad: Lazy, x: Lazy, shape: Index, *options: object) -> Choices:
    """For the gradient of a convolution's weights, which have that shape."""
    stride, padding, dilation, groups, _ = options
    window = Window._make((stride, padding, dilation, False, (), groups, False, False))

    def direct() -> Lazy:
        [phase] = _phases(window, x.meta.shape[2:], shape[2:], grad.meta.shape[2:])
        pixels = grad.meta.numel // shape[0]
        split_k = max(1, min(hint(pixels) // 1024, math.ceil(GRADIENT_TASKS * 4 / hint(shape[0]))))
        acc = Buffer(node.tensor.like((split_k, *shape)))
        grads = ctx.in_order(converted(grad, node.tensor.dtype), range(len(shape)))
        job = replace(_Image(ctx, x, [phase]).job(phase, window.groups, Address(acc), grads), split_k=split_k)
        work = pixels * node.tensor.numel
        ctx.program.steps.append(Template("direct_weight_gradient", (flattened(job),), (acc,), work))
        return gemm.sum_splits(ctx, node, acc)

    return {"direct": TemplateChoice(direct)} if Shapes.of(node).fits_direct else {}
