"""Products and convolutions of quantized operands, as launches of the `quantized_gemm` template.

If both operands are integers times scales, an integer micro-kernel multiplies them. If only one is, the float32
micro-kernel does, and the integers are widened as they are read. Either way they are read where they lie.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm, microkernels
from pycompile.inductor.cpp.templates.convolution import MAX_KN2ROW_OUTPUTS
from pycompile.inductor.cpp.templates.gemm import Access
from pycompile.inductor.cpp.templates.im2col import (
    CHANNELS_LAST,
    as_im2col,
    as_output,
    as_weights,
    is_supported,
    phases_along,
)
from pycompile.inductor.cpp.templates.structs import (
    FLOAT_DTYPES,
    MAX_GEMV_ROWS,
    MAX_QUANTIZED_K,
    MIN_GROUP,
    Axis,
    ElementType,
    MicrokernelDescriptor,
    Operand,
    Output,
    PerGroup,
    Quantization,
    QuantizedGemm,
    address_of,
    flattened,
    type_of,
)
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Constant, Op
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Address, Strided, Template, new_axes
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.contractions import SMALL_MATRIX
from pycompile.inductor.lowering.quantized import Quantized, find_quantized, find_quantized_image, narrowest
from pycompile.inductor.lowering.rules import converted, matrix_transpose, reshaped, viewed
from pycompile.prims import ops
from pycompile.prims.decompositions.products import Window
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

NIBBLE_OFFSET = 8  # the zero point that the templates' int4 has of itself
WHOLE_ROW = Quantization().group_bits


def _stored(ctx: Lowering, value: Lazy, order: Sequence[int], is_dense: bool = False) -> Strided:
    """The tensor in memory, contiguous along `order[-1]`. Products that have an operand in common share its copy."""
    key = value.any_element(), tuple(value.meta.shape), tuple(order), is_dense
    if key not in ctx.copies:
        ctx.copies[key] = ctx.in_order(value, order) if is_dense else ctx.with_unit_stride(value, order[-1:], order)
    return ctx.copies[key]


def _is_constant_along(x: Lazy, dims: Sequence[int]) -> bool:
    index = new_axes(x.meta.shape, "i")[1]
    return all(x.at(index).symbols.isdisjoint(expr.symbols(index[dim])) for dim in dims)


def _in_groups(x: Lazy, group: int) -> Lazy:
    *rest, k = x.meta.shape
    return reshaped(x, (*rest, k // group, group))


def _first_along(x: Lazy, dims: Sequence[int]) -> Lazy:
    """One element of each of these dimensions, which stay."""
    return Lazy(x.meta.like([1 if dim in dims else size for dim, size in enumerate(x.meta.shape)]), x.at, [x])


def _per_group(ctx: Lowering, x: Lazy | None, group: int, dtypes: tuple[torch.dtype, ...]) -> PerGroup:
    if x is None:
        return PerGroup()
    numbers = viewed(_in_groups(x, group), ops.select, x.meta.ndim, 0)
    repeated = [dim for dim in range(numbers.meta.ndim - 1) if _is_constant_along(numbers, [dim])]
    view = _stored(ctx, narrowest(_first_along(numbers, repeated), dtypes), range(numbers.meta.ndim))
    strides = [0 if dim in repeated else stride for dim, stride in enumerate(view.meta.strides)]
    return PerGroup(data=address_of(view), type=type_of(view), batch_stride=strides[0], image_stride=strides[-2])


class _Factor(NamedTuple):
    """A quantized side of a matrix product, with k as its last dimension, that the template can read."""

    value: Quantized
    group: int

    @property
    def type(self) -> ElementType:
        return ElementType.INT4 if self.value.are_nibbles else ElementType.INT8

    @property
    def has_contiguous_k(self) -> bool:
        view = self.value.integers.in_memory()
        return view is not None and view.meta.strides[-1] == 1

    def operand(self, ctx: Lowering) -> Operand:
        integers = self.value.integers
        view = _stored(ctx, integers, range(integers.meta.ndim))
        start = Address(view.buffer, view.meta.offset // 2) if self.value.are_nibbles else address_of(view)
        return replace(_matrix(view, self.type), data=start)

    def quantization(self, ctx: Lowering) -> Quantization:
        return Quantization(
            group_bits=WHOLE_ROW if self.group == self.value.integers.meta.shape[-1] else self.group.bit_length() - 1,
            scales=_per_group(ctx, self.value.scales, self.group, FLOAT_DTYPES),
            zero_points=_per_group(ctx, self.value.zero_points, self.group, (*FLOAT_DTYPES, torch.int8)),
        )


def _matrix(view: Strided, element_type: ElementType) -> Operand:
    strides = view.meta.strides
    return Operand(
        data=address_of(view),
        type=element_type,
        batch_stride=strides[0],
        image_stride=strides[-2],
        segment=view.meta.shape[-1],
    )


def _without_own_offset(value: Quantized) -> Quantized:
    """With the zero points that are left once the template has subtracted its own, and none if those are zeros."""
    offset, points = NIBBLE_OFFSET if value.are_nibbles else 0, value.zero_points
    point = points.any_element() if points else simplify.constant(0, torch.float32)
    if isinstance(point, Constant) and point.value == offset:
        return value._replace(zero_points=None)
    if not offset:
        return value

    def less_offset(index: Index) -> Op:
        own = converted(points, torch.float32).at(index) if points else point
        return simplify.apply(ops.sub, torch.float32, own, simplify.constant(offset, torch.float32))

    return value._replace(zero_points=Lazy(value.integers.meta._replace(dtype=torch.float32), less_offset))


def _as_factor(value: Quantized | None) -> _Factor | None:
    if value is None:
        return None
    k = value.integers.meta.shape[-1]
    if not isinstance(k, int) or k > MAX_QUANTIZED_K:
        return None
    if value.are_nibbles:
        view = value.integers.in_memory()
        if (
            not view
            or view.meta.strides[-1] != 1
            or any(x % 2 != 0 for x in (k, view.meta.offset, *view.meta.strides[:-1]))
        ):
            return None
    value = _without_own_offset(value)
    numbers = [x for x in (value.scales, value.zero_points) if x]
    powers_of_two = [1 << bits for bits in reversed(range(k.bit_length())) if k % (1 << bits) == 0]
    for group in (k, *[size for size in powers_of_two if size >= MIN_GROUP]):
        if all(_is_constant_along(_in_groups(x, group), [x.meta.ndim]) for x in numbers):
            return _Factor(value, group)
    return None


def _oriented(isa: Host, problem: QuantizedGemm, microkernel: MicrokernelDescriptor, transposed: bool) -> QuantizedGemm:
    problem = replace(problem, microkernel=microkernels.table(isa).index(microkernel))
    if not transposed:
        return problem
    problem = replace(problem, a_quantization=problem.b_quantization, b_quantization=problem.a_quantization)
    return gemm.oriented(problem, transposed)


def _is_transpose_faster(isa: Host, problem: QuantizedGemm, microkernel: MicrokernelDescriptor) -> bool:
    a = Access.K_CONTIGUOUS if problem.a.type not in (ElementType.INT8, ElementType.INT4) else Access.STAGED
    b = Access.K_CONTIGUOUS if problem.b.type not in (ElementType.INT8, ElementType.INT4) else Access.STAGED
    outline = gemm.Outline(problem.m, problem.n, problem.k // microkernel.kr, a, b)
    return outline.cycles(isa, transposed=True) < outline.cycles(isa, transposed=False)


def _launch(ctx: Lowering, node: Node, problems: Sequence[QuantizedGemm], acc: Buffer, columns: Size) -> Lazy:
    work = expr.total(x.batches * (x.m + 8) * (x.n + 8) * (x.k // 2 + 8) for x in problems)
    launches = tuple(map(flattened, problems))
    step = Template("quantized_gemm", launches, (acc,), work, columns=(columns, columns), origin=node.origin)
    ctx.program.steps.append(step)
    return Lazy.of(acc)


def matrix_product(ctx: Lowering, node: Node, left: Lazy, right: Lazy) -> Lazy | None:
    """The product by the template, if an operand is quantized and the template is the best way."""
    *batch, m, n = node.tensor.shape
    k = left.meta.shape[-1]
    is_exact = node.target is ops.integer_matmul
    if not (is_exact or left.meta.dtype in FLOAT_DTYPES) or hint(m * n * k) < SMALL_MATRIX or 0 in batch:
        return None
    found = [find_quantized(ctx, node.operand(position)) for position in range(2)]
    a, b = _as_factor(found[0]), _as_factor(found[1] and found[1].through(matrix_transpose))
    if a is None and b is None:
        return None
    isa = ctx.target_for(node.tensor).isa
    has_few_rows = hint(m) <= MAX_GEMV_ROWS
    if isa.prefers_library and not has_few_rows and not is_exact:
        return None  # the library is faster, even on floats

    row = None
    if a and b and not (a.value.zero_points or b.value.zero_points):
        narrow, other = (b, a) if b.value.are_nibbles else (a, b)
        row = microkernels.find(isa, narrow.type, other.type, ElementType.INT32)
    if is_exact and not (row and row.a_type == ElementType.INT8):
        return None
    if not row and a and b:  # one is widened as it is read, and the smaller is stored in floats
        a, b = (None, b) if hint(m) <= hint(n) else (a, None)
    # A transposing copy of the larger operand would take longer than a product with few rows.
    for factor, position, other_size in ((a, 0, n), (b, 1, m)):
        is_copied = factor and factor.value.integers.in_memory() and not factor.has_contiguous_k
        if is_copied and hint(other_size) <= MAX_GEMV_ROWS and node.operand(position) not in ctx.frozen:
            return None

    def operand(factor: _Factor | None, floats: Lazy) -> Operand:
        if factor:
            return factor.operand(ctx)
        view = ctx.with_unit_stride(floats, [floats.meta.ndim - 1], range(floats.meta.ndim))
        return _matrix(view, type_of(view))

    problem = QuantizedGemm(
        m=m,
        n=n,
        k=k,
        batches=expr.product(batch),
        a=operand(a, left),
        b=operand(b, matrix_transpose(right)),
        a_quantization=a.quantization(ctx) if a else Quantization(),
        b_quantization=b.quantization(ctx) if b else Quantization(),
        is_exact=is_exact,
        output=Output(batch_rows=m),
    )
    microkernel = row or microkernels.float32(isa)
    if microkernel.a_type == ElementType.INT4:
        transposed = problem.b.type == ElementType.INT4
    else:
        transposed = _is_transpose_faster(isa, problem, microkernel)
    acc = Buffer(node.tensor.like(node.tensor.shape))
    return _launch(ctx, node, [_oriented(isa, problem, microkernel, transposed)], acc, n)


def convolution(ctx: Lowering, node: Node, x: Lazy, weight: Lazy, *options: object) -> Lazy | None:
    """An implicit GEMM in integers, if the image has at most a scale for each pixel and the weights for each output."""
    window = Window._make(options)
    isa = ctx.target_for(node.tensor).isa
    if window.groups != 1 or isa.prefers_library or not is_supported(x, weight.meta.shape, window):
        return None
    if hint(node.tensor.shape[1]) <= MAX_KN2ROW_OUTPUTS:  # staging the image would take longer than the products
        return None
    image = find_quantized_image(ctx, node.operand(0))
    filters = image and find_quantized(ctx, node.operand(1))
    if not image or not filters or any(it.zero_points or it.are_nibbles for it in (image, filters)):
        return None
    outputs_dim, inputs_dim = (1, 0) if window.transposed else (0, 1)
    shared = [(image.scales, [1]), (filters.scales, [inputs_dim, 2, 3])]
    if any(scales and not _is_constant_along(scales, dims) for scales, dims in shared):
        return None
    count, outputs, height, width = node.tensor.shape
    channels, taps = hint(x.meta.shape[1]), weight.meta.shape[2:]
    axes = [phases_along(window, i, x.meta.shape[2 + i], hint(taps[i]), node.tensor.shape[2 + i]) for i in range(2)]
    phases = list(itertools.product(*axes))
    if any(y.image.taps * z.image.taps == 0 for y, z in phases) or channels > MAX_QUANTIZED_K:
        return None

    def scales_of(scales: Lazy | None, dims: Sequence[int]) -> PerGroup:
        if scales is None:
            return PerGroup()
        view = _stored(ctx, narrowest(_first_along(scales, dims), FLOAT_DTYPES), range(4), is_dense=True)
        return PerGroup(data=address_of(view), type=type_of(view), image_stride=1)

    pixels = _stored(ctx, image.integers, CHANNELS_LAST)
    weights = _stored(ctx, filters.integers, (outputs_dim, 2, 3, inputs_dim))
    weights = weights._replace(meta=weights.meta._replace(strides=ops.replaced(weights.meta.strides, inputs_dim, 1)))
    of_pixels, of_outputs = (scales_of(*each) for each in shared)
    of_image = replace(of_pixels, image_stride=expr.product(x.meta.shape[2:]), y_stride=x.meta.shape[3], x_stride=1)
    microkernel = microkernels.find(isa, ElementType.INT8, ElementType.INT8, ElementType.INT32)
    assert microkernel
    problems = []
    for y, z in phases:
        a = as_im2col(pixels, y.image, z.image, groups=1, segment=channels)
        problem = QuantizedGemm(
            m=count * y.image.pixels * z.image.pixels,
            n=outputs,
            k=y.image.taps * z.image.taps * channels,
            a=a,
            b=as_weights(weights, y.weight, z.weight, window, segment=channels),
            a_quantization=Quantization(scales=of_pixels if a.y == a.x == Axis() else of_image),
            b_quantization=Quantization(scales=of_outputs),
            output=as_output(y, z, height, width, outputs),
        )
        problems.append(_oriented(isa, problem, microkernel, _is_transpose_faster(isa, problem, microkernel)))
    return _launch(ctx, node, problems, Buffer(node.tensor.like(node.tensor.shape, order=CHANNELS_LAST)), outputs)


RULES: dict[object, Callable[..., Lazy | None]] = {
    ops.matmul: matrix_product,
    ops.integer_matmul: matrix_product,
    ops.convolution: convolution,
}
