"""Matrix products in float64, as launches of their own GEMM template."""

from __future__ import annotations

import functools

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.structs import DoubleGemm, Output, StridedMatrix, address_of, flattened
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Template
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.contractions import for_blas
from pycompile.inductor.lowering.rules import matrix_transpose
from pycompile.symbolic import expr
from pycompile.symbolic.expr import hint

FEW_ROWS = 32  # that do not repay the packing of a much larger B


def _matrix(ctx: Lowering, x: Lazy) -> StridedMatrix:
    view = for_blas(ctx, x).view
    strides = view.meta.strides
    return StridedMatrix(data=address_of(view), batch_stride=strides[0], stride=strides[-2], step=strides[-1])


def _gemm(ctx: Lowering, node: Node, a: Lazy, b: Lazy, transposed: bool) -> Lazy:
    """Both operands have k as their last dimension."""
    a, b = (b, a) if transposed else (a, b)
    *batch, m, k = a.meta.shape
    n, batches = b.meta.shape[-2], expr.product(batch)
    split_k = gemm.split_k_factor(m, n, k, batches)
    job = DoubleGemm(
        m=m, n=n, k=k, batches=batches, split_k=split_k, a=_matrix(ctx, a), b=_matrix(ctx, b), output=Output()
    )
    acc = Buffer(node.tensor.like((split_k, *batch, m, n)))
    work = 2 * batches * (m + 8) * (n + 8) * (k + 8)
    ctx.program.steps.append(Template("double_gemm", (flattened(job),), (acc,), work, columns=(n, n), largest_unit=1))
    result = gemm.sum_splits(ctx, node, acc)
    return matrix_transpose(result) if transposed else result


def choices(ctx: Lowering, node: Node, left: Lazy, right: Lazy) -> Choices:
    """The product and its transpose. The first is the one that packs little, or else the one in the wanted layout."""
    if 0 in (*node.tensor.shape, *left.meta.shape):
        return {}
    m, n = map(hint, node.tensor.shape[-2:])
    wants_transpose = list(ctx.wanted.get(node, ()))[-1:] == [node.tensor.ndim - 2]
    is_lopsided = min(m, n) <= FEW_ROWS and max(m, n) >= 4 * min(m, n) and hint(left.meta.shape[-1]) > FEW_ROWS
    first = m < n if is_lopsided else wants_transpose
    build = functools.partial(_gemm, ctx, node, left, matrix_transpose(right))
    return {
        "gemm in float64" + ", transposed" * transposed: TemplateChoice(functools.partial(build, transposed))
        for transposed in (first, not first)
    }
