"""Matrix products, as launches of the GEMM and GEMV templates."""

from __future__ import annotations

from dataclasses import replace

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm, microkernels, prologue
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.gemm import Access
from pycompile.inductor.cpp.templates.structs import (
    ELEMENT_TYPES,
    FLOAT_DTYPES,
    MAX_GEMV_K,
    MAX_GEMV_ROWS,
    MAX_STREAMED_ROWS,
    ElementType,
    Gemm,
    Operand,
    Output,
    address_of,
    type_of,
)
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Kernel
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import matrix_transpose
from pycompile.records import NamedTuple
from pycompile.symbolic import expr


def _fits_gemv(a: Lazy) -> bool:
    m, k = a.meta.shape[-2:]
    return isinstance(m, int) and m <= MAX_GEMV_ROWS and expr.bounds(k)[1] <= MAX_GEMV_K


def suits_gemv(a: Lazy, b: Lazy) -> bool:
    """Whether the product suits GEMV: one operand has a few rows, and the other already lies in memory."""
    orders = (a, b), (matrix_transpose(b), a)
    return a.meta.dtype in FLOAT_DTYPES and any(_fits_gemv(few) and other.in_memory() for few, other in orders)


def _has_contiguous_k(x: Lazy) -> bool:
    """Whether the last dimension of `x` is contiguous, or will be once it is in memory."""
    view = x.in_memory()
    if view and 1 in view.meta.strides[-2:]:
        return view.meta.strides[-1] == 1
    return natural_order(x)[-1] != x.meta.ndim - 2


class _Factor(NamedTuple):
    """One side of a matrix product."""

    node: Node
    value: Lazy  # with k as its last dimension
    contiguous_k: bool
    unrounded: Lazy | None  # what a GEMM reads in its place

    @classmethod
    def of(cls, ctx: Lowering, node: Node, value: Lazy) -> _Factor:
        return cls(node, value, _has_contiguous_k(value), gemm.before_rounding(ctx, node, value))

    @property
    def access(self) -> Access:
        if not self.contiguous_k:
            return Access.K_STRIDED
        return Access.ROUNDED if self.unrounded else Access.K_CONTIGUOUS

    def stored(self, ctx: Lowering) -> Operand:
        rank = self.value.meta.ndim
        outer, inner = (rank - 2, rank - 1) if self.contiguous_k else (rank - 1, rank - 2)
        view = ctx.with_unit_stride(self.value, (inner,), (*range(rank - 2), outer, inner))
        return Operand(
            data=address_of(view),
            type=type_of(view),
            k_in_rows=not self.contiguous_k,
            batch_stride=view.meta.strides[0],
            image_stride=view.meta.strides[outer],
            segment=view.meta.shape[inner],
        )

    def computed(self, ctx: Lowering) -> tuple[Operand, Kernel] | None:
        matrix = self.value if self.contiguous_k else matrix_transpose(self.value)
        return prologue.computing(ctx, self.node, matrix, k_in_rows=not self.contiguous_k)


class _Matmul:
    """A matrix product, with a public method for each template that can compute it."""

    def __init__(self, ctx: Lowering, node: Node, a: _Factor, b: _Factor, is_swapped: bool) -> None:
        self.ctx = ctx
        self.isa = ctx.target_for(node.tensor).isa
        self.node = node
        self.a = a
        self.b = b
        self.is_swapped = is_swapped  # whether a times b is the transpose of the node's result
        *self.batch, self.m, self.k = a.value.meta.shape
        self.n = b.value.meta.shape[-2]
        self.batches = expr.product(self.batch)
        self.microkernel = microkernels.for_floats(self.isa, b.value.meta.dtype)
        # With a few rows the GEMM runs as a GEMV, but only on operands that lie in memory as they are.
        self.streams = expr.hint(self.m) <= MAX_STREAMED_ROWS and b.contiguous_k
        is_widened = ELEMENT_TYPES[b.value.meta.dtype] != self.microkernel.b_type  # its panels would be twice as large
        self.prepacks = b.node in ctx.frozen and not (self.streams or is_widened)

    def gemv(self) -> Lazy:
        a = self.a._replace(contiguous_k=True)
        return self._launch("gemv", self._problem(a.stored(self.ctx), self.b.stored(self.ctx), split_k=1))

    def gemm(self, transposed: bool) -> Lazy:
        read_once = (
            prologue.is_read_once(is_packed=transposed, own=self.m, other=self.n),
            prologue.is_read_once(is_packed=not transposed, own=self.n, other=self.m),
        )
        operands: list[Operand] = []
        kernel = None
        for factor, is_read_once in zip((self.a, self.b), read_once, strict=True):
            is_stored = self.streams and factor is self.a
            has_prologue = self.node.tensor.ndim == 2 and is_read_once and not kernel and not is_stored
            if factor.unrounded and not is_stored:
                operand = replace(factor._replace(value=factor.unrounded).stored(self.ctx), type=ElementType.ROUNDED)
            elif has_prologue and (computed := factor.computed(self.ctx)):
                operand, kernel = computed
            else:
                operand = factor.stored(self.ctx)
            operands.append(operand)
        problem = self._problem(operands[0], operands[1], gemm.split_k_factor(self.m, self.n, self.k, self.batches))
        problem = gemm.with_microkernel(self.isa, problem, self.microkernel)
        if self.prepacks and not transposed:
            problem = gemm.with_prepacked_b(self.ctx, problem)
        return self._launch("gemm", gemm.oriented(problem, transposed), kernel)

    def _problem(self, a: Operand, b: Operand, split_k: int) -> Gemm:
        output = Output(batch_rows=self.m, split_rows=self.batches * self.m)
        return Gemm(m=self.m, n=self.n, k=self.k, batches=self.batches, split_k=split_k, a=a, b=b, output=output)

    def _launch(self, function: str, problem: Gemm, kernel: Kernel | None = None) -> Lazy:
        acc = Buffer(self.node.tensor.like((problem.split_k, *self.batch, self.m, self.n)))
        self.ctx.program.steps.append(gemm.template(self.isa, function, [problem], acc, self.n, prologue=kernel))
        result = gemm.sum_splits(self.ctx, self.node, acc)
        return matrix_transpose(result) if self.is_swapped else result


def choices(ctx: Lowering, node: Node, left: Lazy, right: Lazy) -> Choices:
    """The templates that can compute a matrix product."""
    if left.meta.dtype not in FLOAT_DTYPES or 0 in (*node.tensor.shape, *left.meta.shape):
        return {}
    right = matrix_transpose(right)
    a = _Factor.of(ctx, node.operand(0), left)
    b = _Factor.of(ctx, node.operand(1), right)
    wants_transpose = list(ctx.wanted.get(node, ()))[-1:] == [node.tensor.ndim - 2]
    is_swapped = not _fits_gemv(left) and (_fits_gemv(right) or wants_transpose)
    if is_swapped:
        a, b = b, a
    matmul = _Matmul(ctx, node, a, b, is_swapped)
    microkernel = matmul.microkernel
    b_access = Access.PREPACKED if matmul.prepacks else b.access
    outline = gemm.Outline(matmul.m, matmul.n, matmul.k, a.access, b_access, microkernel.kr)
    gemms = gemm.both_orientations(matmul.isa, f"gemm in {microkernel.name}", outline, matmul.gemm)
    if _fits_gemv(a.value):
        return {"gemv": TemplateChoice(matmul.gemv, is_memory_bound=True), **gemms}
    return gemms
