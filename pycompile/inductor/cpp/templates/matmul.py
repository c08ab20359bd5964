"""Matrix gemm."""

from __future__ import annotations

import functools

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm, prologue
from pycompile.inductor.cpp.templates.abi import (
    ELEMENT_TYPES,
    WORKSPACE_FLOATS,
    Choices,
    Gemm,
    Operand,
    Output,
    located,
)
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Buffer, Strided
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import viewed
from pycompile.prims import ops
from pycompile.runtime.cpu.isa import host
from pycompile.symbolic import expr

MAX_GEMV_ROWS = 4
MAX_GEMV_K = WORKSPACE_FLOATS // 8


def _is_gemv(a: Lazy) -> bool:
    rows, k = a.meta.shape[-2:]
    return isinstance(rows, int) and rows <= MAX_GEMV_ROWS and expr.bounds(k)[1] <= MAX_GEMV_K


def _transposed(x: Lazy) -> Lazy:
    rank = x.meta.ndim
    return viewed(x, ops.permute, (*range(rank - 2), rank - 1, rank - 2))


def suits_few_rows(a: Lazy, b: Lazy) -> bool:
    orders = (a, b), (_transposed(b), a)
    return a.meta.dtype in ELEMENT_TYPES and any(_is_gemv(few) and other.in_memory() for few, other in orders)


def _has_contiguous_k(x: Lazy) -> bool:
    """Whether it has, or will have once it is in memory."""
    view, rank = x.in_memory(), x.meta.ndim
    if view and 1 in view.meta.strides[-2:]:
        return view.meta.strides[-1] == 1
    return natural_order(x)[-1] != rank - 2


def _in_memory(self: Lowering, x: Lazy, contiguous_k: bool) -> Strided:
    rank = x.meta.ndim
    order = (*range(rank - 2), *((rank - 2, rank - 1) if contiguous_k else (rank - 1, rank - 2)))
    return self.with_unit_stride(x, order[-1:], order)


def _operand(view: Strided, contiguous_k: bool) -> Operand:
    """The view's last dimension is k."""
    shape, strides = view.meta.shape, view.meta.strides
    outer, inner = (-2, -1) if contiguous_k else (-1, -2)
    return Operand(*located(view), not contiguous_k, strides[0], strides[outer], 1, shape[inner])


def _for_bf16_dot(product: Gemm) -> Gemm:
    """Two bfloat16 numbers count as one element, if k and every stride is even."""
    operands = product.a, product.b
    sizes = [product.k, *[size for x in operands for size in (x.batch_stride, x.image_stride)]]
    if any(size % 2 != 0 for size in sizes):
        return product
    left, right = (
        x._replace(type=0, batch_stride=x.batch_stride // 2, image_stride=x.image_stride // 2) for x in operands
    )
    return product._replace(k=product.k // 2, a=left, b=right, bf16_dot=True)


def ways(self: Lowering, node: Node, a: Lazy, b: Lazy) -> Choices:
    if a.meta.dtype not in ELEMENT_TYPES or 0 in (*node.meta.shape, *a.meta.shape):
        return {}
    rank, operands, frozen = node.meta.ndim, [a, _transposed(b)], [x in self.frozen for x in node.args]
    wants_transpose = list(self.wanted.get(node, ()))[-1:] == [rank - 2]
    swaps = not _is_gemv(a) and (_is_gemv(operands[1]) or wants_transpose)
    if swaps:
        operands, frozen = operands[::-1], frozen[::-1]
    (*batch, rows, k), columns = operands[0].meta.shape, operands[1].meta.shape[-2]
    batches, contiguous = expr.product(batch), [_has_contiguous_k(x) for x in operands]
    uses_bf16_dot = a.meta.dtype == torch.bfloat16 and host().has_bf16_dot and all(contiguous) and k % 2 == 0
    packs = frozen[1] and a.meta.dtype == torch.float32

    def build(function: str, contiguous: list[bool], transposed: bool) -> Lazy:
        split_k = gemm.split_k_factor(rows, columns, k, batches) if function == "gemm" else 1
        acc = Buffer(node.meta.like((split_k, *batch, rows, columns)))
        sides, computed = [], None
        for side, (x, is_contiguous) in enumerate(zip(operands, contiguous, strict=True)):
            sizes = (columns, rows) if side else (rows, columns)
            found = None
            if function == "gemm" and rank == 2 and not (uses_bf16_dot or computed):
                matrix = x if is_contiguous else _transposed(x)
                if prologue.is_read_once(bool(side) != transposed, *sizes):
                    found = prologue.computing(self, node.args[bool(side) != swaps], matrix, not is_contiguous)
            computed = found[1] if found else computed
            sides.append(found[0] if found else _operand(_in_memory(self, x, is_contiguous), is_contiguous))
        output = Output(batch_rows=rows, split_rows=batches * rows)
        product = Gemm(rows, columns, k, batches, split_k, False, False, False, sides[0], sides[1], output)
        if function == "gemm" and packs and not transposed:
            product = gemm.with_prepacked_b(self, product)
        if function == "gemm" and uses_bf16_dot:
            product = _for_bf16_dot(product)
        gemm.launch(self, function, [gemm.oriented(product, transposed)], acc, columns, prologue=computed)
        result = gemm.sum_splits(self, node, acc)
        return _transposed(result) if swaps else result

    kinds = ["rows" if is_contiguous else "columns" for is_contiguous in contiguous]
    kinds[1] = "frozen" if packs else kinds[1]
    name = "bf16 dot" if uses_bf16_dot else "gemm"
    found = gemm.both_orientations(name, rows, columns, k, kinds, functools.partial(build, "gemm", contiguous))
    if _is_gemv(operands[0]):
        return {"gemv": functools.partial(build, "gemv", [True, contiguous[1]], False)} | found
    return found
