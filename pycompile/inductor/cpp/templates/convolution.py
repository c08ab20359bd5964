"""Convolutions with channels last, and their weights' gradients: implicit GEMM, Winograd, depthwise or kn2row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm, microkernels, prologue
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.gemm import Access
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
from pycompile.inductor.cpp.templates.structs import (
    MAX_WINOGRAD_INPUTS,
    MAX_WINOGRAD_OUTPUTS,
    WINOGRAD_WEIGHTS,
    Depthwise,
    ElementType,
    Gemm,
    Operand,
    Output,
    address_of,
    flattened,
    type_of,
)
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Op
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided, Template
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import padded, reduce, reshaped, viewed
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

MAX_KN2ROW_OUTPUTS = 4
WINOGRAD_CHANNELS = range(FEW_CHANNELS, MAX_WINOGRAD_INPUTS + 1)
WINOGRAD_MARGIN = 1.25  # it rounds more, so it must be clearly faster
SEGMENT_K = 576
GRADIENT_SEGMENT_K = 320


def _winograd_cycles(isa: Host, shape: Sequence[Size], inputs: int) -> float:
    """A rough time for a result of this shape, to compare with `gemm.Outline.cycles`."""
    count, outputs, height, width = map(hint, shape)
    lanes = microkernels.lanes(isa)
    tiles = count * math.ceil(height / 4) * math.ceil(width / 4)
    block = max(min(MAX_WINOGRAD_OUTPUTS, WINOGRAD_WEIGHTS // inputs), microkernels.float32(isa).nr)
    products = 36 * tiles * inputs * outputs / (1.8 * lanes)
    image_transforms = tiles * (inputs * math.ceil(outputs / block) + outputs) * 300 / lanes
    weight_transforms = inputs * outputs * (10 + 160 / lanes)
    return products + image_transforms + weight_transforms


def _matrix(view: Strided, columns: Size) -> Operand:
    """A dense view, as a plain matrix of so many columns."""
    return Operand(data=address_of(view), type=type_of(view), image_stride=columns, segment=columns)


class _Convolution:
    """A convolution, with a public method for each algorithm that can compute it."""

    def __init__(self, ctx: Lowering, node: Node, x: Lazy, weight: Lazy, window: Window) -> None:
        self.ctx = ctx
        self.isa = ctx.target_for(x.meta).isa
        self.node = node
        self.x = x
        self.weight = weight
        self.window = window
        self.outputs = node.tensor.shape[1]
        self.channels = hint(x.meta.shape[1]) // window.groups
        self.taps = tuple(map(hint, weight.meta.shape[2:]))
        self.joins = joins_taps(x.meta.shape[1], window)
        axes = [phases_along(window, i, x.meta.shape[2 + i], self.taps[i], node.tensor.shape[2 + i]) for i in range(2)]
        self.phases = list(itertools.product(*axes))
        self.rows = node.tensor.numel // self.outputs // len(self.phases)
        self.acc = Buffer(node.tensor.like(node.tensor.shape, order=CHANNELS_LAST))
        self.prepacks = node.operand(1) in ctx.frozen
        self.microkernel = microkernels.for_floats(self.isa, x.meta.dtype)
        self.unrounded = None if self.joins else gemm.before_rounding(ctx, node.operand(1), weight)

    def depthwise(self) -> Lazy:
        count, outputs, height, width = self.node.tensor.shape
        groups = self.window.groups
        image = stored_image(self.ctx, self.x, self.window)
        taps = self.ctx.in_order(self.weight, (1, 2, 3, 0))
        jobs = [
            Depthwise(
                rows=count * y.image.pixels * z.image.pixels,
                channels=outputs,
                image=as_im2col(image, y.image, z.image, groups=1, segment=groups),
                other=as_weights(taps, y.weight, z.weight, self.window, segment=groups),
                output=as_output(y, z, height, width, channels=0),
            )
            for y, z in self.phases
        ]
        work = self.node.tensor.numel * math.prod(self.taps) * 2
        step = Template("depthwise", tuple(map(flattened, jobs)), (self.acc,), work, columns=(outputs, outputs))
        self.ctx.program.steps.append(step)
        return Lazy.of(self.acc)

    def _gemms(self, computed: Operand | None = None) -> Iterator[Gemm]:
        """A GEMM for each phase. `computed` stands for the image if a prologue computes that."""
        count, outputs, height, width = self.node.tensor.shape
        groups = self.window.groups
        image = computed or stored_image(self.ctx, self.x, self.window)
        if self.joins:
            weights = self.ctx.in_order(self.weight, CHANNELS_LAST)
            weights = weights._replace(meta=weights.meta._replace(strides=ops.replaced(weights.meta.strides, 1, 1)))
        else:
            weights = self.ctx.strided(self.unrounded or self.weight)
        for y, z in self.phases:
            taps = hint(y.image.taps * z.image.taps)
            segment = segment_of(self.channels, taps, SEGMENT_K) if taps > 1 else self.channels
            if isinstance(image, Operand):
                a = image
            else:
                if self.joins:
                    z = joined(z, image)
                    segment = self.channels * self.taps[1]
                a = as_im2col(image, y.image, z.image, groups, segment)
            b = as_weights(weights, y.weight, z.weight, self.window, segment)
            problem = Gemm(
                m=count * y.image.pixels * z.image.pixels,
                n=outputs // groups,
                k=taps * self.channels,
                batches=groups,
                a=a,
                b=replace(b, type=ElementType.ROUNDED) if self.unrounded else b,
                output=as_output(y, z, height, width, outputs // groups),
            )
            yield gemm.with_microkernel(self.isa, problem, self.microkernel)

    def im2col(self, transposed: bool) -> Lazy:
        """Implicit GEMM: the matrix of patches is read in blocks, and never stored whole."""
        window = self.window
        is_matrix = {*self.taps, *window.stride, window.groups} == {1} and not (any(window.padding) or self.joins)
        computed = None
        if is_matrix and prologue.is_read_once(is_packed=transposed, own=self.rows, other=self.outputs):
            matrix = reshaped(viewed(self.x, ops.permute, CHANNELS_LAST), (self.rows, self.channels))
            computed = prologue.computing(self.ctx, self.node.operand(0), matrix, k_in_rows=False)
        operand, kernel = computed or (None, None)
        problems = list(self._gemms(operand))
        if self.prepacks and not transposed:
            problems = [gemm.with_prepacked_b(self.ctx, problem) for problem in problems]
        problems = [gemm.oriented(problem, transposed) for problem in problems]
        self.ctx.program.steps.append(
            gemm.template(self.isa, "gemm", problems, self.acc, self.outputs, prologue=kernel)
        )
        return Lazy.of(self.acc)

    def winograd(self) -> Lazy:
        step = gemm.template(self.isa, "winograd", list(self._gemms()), self.acc, self.outputs)
        self.ctx.program.steps.append(step._replace(largest_unit=1))
        return Lazy.of(self.acc)

    def kn2row(self) -> Lazy:
        """For too few outputs to fill a vector: multiplies each pixel by every tap, and sums what lands on a result."""
        count, channels, *size = self.x.meta.shape
        window = self.window
        weights = self.ctx.in_order(self.weight, (1, 2, 3, 0) if window.transposed else CHANNELS_LAST)
        image = self.ctx.in_order(self.x, CHANNELS_LAST)
        acc = Buffer(self.node.tensor.like((self.outputs, *self.taps, count, *size)))
        problem = Gemm(
            m=self.outputs * math.prod(self.taps),
            n=count * expr.product(size),
            k=channels,
            a=_matrix(weights, channels),
            b=_matrix(image, channels),
            output=Output(),
        )
        problem = gemm.with_microkernel(self.isa, problem, self.microkernel)
        self.ctx.program.steps.append(gemm.template(self.isa, "gemm", [problem], acc, problem.n))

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
        each = Lazy(self.node.tensor.like((*self.node.tensor.shape, *turns)), term, [terms])
        return self.ctx.program.realize(reduce(self.ctx, self.node, ops.sum, each, [4, 5]), range(4))


def choices(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Choices:
    """The templates that can compute a convolution. `options` are the fields of a `Window`."""
    window = Window._make(options)
    if not is_supported(x, weight.meta.shape, window):
        return {}
    convolution = _Convolution(ctx, node, x, weight, window)
    if is_depthwise(weight.meta.shape, window):
        return {"depthwise": TemplateChoice(convolution.depthwise, is_memory_bound=True)}
    taps = math.prod(convolution.taps)
    inputs, outputs = convolution.channels, hint(convolution.outputs) // window.groups
    if convolution.prepacks:
        weight_access = Access.PREPACKED
    elif taps > 1:
        weight_access = Access.FILTERS
    elif window.transposed:
        weight_access = Access.K_STRIDED
    else:
        weight_access = Access.ROUNDED if convolution.unrounded else Access.K_CONTIGUOUS
    outline = gemm.Outline(
        m=convolution.rows,
        n=outputs,
        k=inputs * taps // len(convolution.phases),
        a=Access.K_CONTIGUOUS if {taps, *window.stride} == {1} else Access.IM2COL,
        b=weight_access,
        kr=convolution.microkernel.kr,
    )
    isa = convolution.isa
    direct = gemm.both_orientations(isa, "im2col", outline, convolution.im2col)

    is_plain = {*window.stride, *window.dilation, window.groups} == {1}
    uses_every_tap = is_plain or (window.transposed and {*window.dilation, window.groups} == {1})
    if uses_every_tap and taps > 1 and outputs <= MAX_KN2ROW_OUTPUTS and outputs * taps <= 2 * inputs:
        return {"kn2row": TemplateChoice(convolution.kn2row), **direct}

    fits_winograd = convolution.taps == (3, 3) and inputs in WINOGRAD_CHANNELS and outputs >= FEW_CHANNELS
    if not (is_plain and fits_winograd):
        return direct
    winograd: Choices = {"winograd": TemplateChoice(convolution.winograd)}
    direct_cycles = min(outline.cycles(isa, transposed) for transposed in (False, True))
    if _winograd_cycles(isa, node.tensor.shape, inputs) * WINOGRAD_MARGIN < direct_cycles:
        return winograd | direct
    return direct | winograd


def gradient_choices(
    ctx: Lowering,
    node: Node,
    grad: Lazy,
    x: Lazy,
    shape: Sequence[Size],
    stride: tuple[Size, ...],
    padding: tuple[Size, ...],
    dilation: tuple[Size, ...],
    groups: int,
    eager_channels_last: bool,
) -> Choices:
    """The templates that can compute the gradient of a convolution's weights, which have that shape."""
    window = Window(stride, padding, dilation, transposed=False, output_padding=(0, 0), groups=groups)
    if not is_supported(x, shape, window):
        return {}
    outputs, channels, height, width = map(hint, shape)
    pixels = grad.meta.numel // outputs
    taps = height * width
    joins = joins_taps(x.meta.shape[1], window)
    [y] = phases_along(window, 0, x.meta.shape[2], height, grad.meta.shape[2])
    [z] = phases_along(window, 1, x.meta.shape[3], width, grad.meta.shape[3])

    def grads() -> Operand:
        matrix = _matrix(ctx.in_order(grad, CHANNELS_LAST), outputs)
        return replace(matrix, k_in_rows=True, batch_stride=outputs // groups)

    def depthwise() -> Lazy:
        split_k = max(1, min(hint(pixels) // 64, gemm.MAX_SPLIT_K))
        acc = Buffer(node.tensor.like((split_k, outputs, 1, height, width), order=(0, 2, 3, 4, 1)))
        job = Depthwise(
            rows=pixels,
            channels=outputs,
            split_k=split_k,
            image=as_im2col(stored_image(ctx, x, window), y.image, z.image, groups=1, segment=groups),
            other=grads(),
            output=Output(split_rows=taps),
        )
        work = pixels * outputs * taps * 2
        step = Template("depthwise_weight_gradient", (flattened(job),), (acc,), work, columns=(outputs, outputs))
        ctx.program.steps.append(step)
        return gemm.sum_splits(ctx, node, acc)

    m, n = outputs // groups, taps * channels
    isa = ctx.target_for(x.meta).isa
    microkernel = microkernels.for_floats(isa, x.meta.dtype)

    def im2col(transposed: bool) -> Lazy:
        image = stored_image(ctx, x, window)
        split_k = gemm.split_k_factor(m, n, pixels, groups)
        segment = channels if joins or taps == 1 or split_k > 1 else segment_of(channels, taps, GRADIENT_SEGMENT_K)
        across, run = (joined(z, image), channels * width) if joins else (z, segment)
        problem = Gemm(
            m=m,
            n=n,
            k=pixels,
            batches=groups,
            split_k=split_k,
            a=grads(),
            b=as_im2col(image, y.image, across.image, groups, run, k_in_rows=True),
            output=Output(batch_rows=m, split_rows=outputs),
        )
        acc = Buffer(node.tensor.like((split_k, outputs, channels // segment, height, width, segment)))
        problem = gemm.with_microkernel(isa, gemm.oriented(problem, transposed), microkernel)
        ctx.program.steps.append(gemm.template(isa, "gemm", [problem], acc, n))
        return reshaped(viewed(gemm.sum_splits(ctx, node, acc), ops.permute, (0, 1, 4, 2, 3)), shape)

    if is_depthwise(shape, window):
        return {"depthwise": TemplateChoice(depthwise, is_memory_bound=True)}
    outline = gemm.Outline(m, n, pixels, a=Access.K_STRIDED, b=Access.K_STRIDED, kr=microkernel.kr)
    return gemm.both_orientations(isa, "im2col", outline, im2col)
