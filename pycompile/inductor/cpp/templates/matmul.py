"""Matrix products."""

from __future__ import annotations

import functools

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import gemm as products
from pycompile.inductor.cpp.templates import prologue
from pycompile.inductor.cpp.templates.abi import (
    ELEMENT_TYPES,
    WORKSPACE_FLOATS,
    Choices,
    Operand,
    Output,
    Product,
    located,
)
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Buffer, Strided
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import viewed
from pycompile.prims import ops
from pycompile.runtime.cpu.isa import host
from pycompile.symbolic import expr

FEW_ROWS = 4
MAX_GEMV_DEPTH = WORKSPACE_FLOATS // 8


def _has_few_rows(a: Lazy) -> bool:
    rows, depth = a.meta.shape[-2:]
    return isinstance(rows, int) and rows <= FEW_ROWS and expr.bounds(depth)[1] <= MAX_GEMV_DEPTH


def _transposed(x: Lazy) -> Lazy:
    rank = x.meta.ndim
    return viewed(x, ops.permute, (*range(rank - 2), rank - 1, rank - 2))


def suits_few_rows(a: Lazy, b: Lazy) -> bool:
    pairs = (a, b), (_transposed(b), a)
    return a.meta.dtype in ELEMENT_TYPES and any(_has_few_rows(few) and other.in_memory() for few, other in pairs)


def _has_contiguous_depth(x: Lazy) -> bool:
    """Whether it has, or will have once it is in memory."""
    view, rank = x.in_memory(), x.meta.ndim
    if view and 1 in view.meta.strides[-2:]:
        return view.meta.strides[-1] == 1
    return natural_order(x)[-1] != rank - 2


def _in_memory(self: Lowering, x: Lazy, contiguous_depth: bool) -> Strided:
    rank = x.meta.ndim
    order = (*range(rank - 2), *((rank - 2, rank - 1) if contiguous_depth else (rank - 1, rank - 2)))
    return self.with_unit_stride(x, order[-1:], order)


def _operand(view: Strided, contiguous_depth: bool) -> Operand:
    """The view's last dimension is the depth."""
    shape, strides = view.meta.shape, view.meta.strides
    outer, inner = (-2, -1) if contiguous_depth else (-1, -2)
    return Operand(*located(view), not contiguous_depth, strides[0], strides[outer], 1, shape[inner])


def _in_pairs(product: Product) -> Product:
    """Two bfloat16 numbers count as one element, if the depth and every stride is even."""
    operands = product.left, product.right
    sizes = [product.depth, *[size for x in operands for size in (x.batch_stride, x.image_stride)]]
    if any(size % 2 != 0 for size in sizes):
        return product
    left, right = (
        x._replace(type=0, batch_stride=x.batch_stride // 2, image_stride=x.image_stride // 2) for x in operands
    )
    return product._replace(depth=product.depth // 2, left=left, right=right, pairs=True)


def ways(self: Lowering, node: Node, a: Lazy, b: Lazy) -> Choices:
    if a.meta.dtype not in ELEMENT_TYPES or 0 in (*node.meta.shape, *a.meta.shape):
        return {}
    rank, operands, frozen = node.meta.ndim, [a, _transposed(b)], [x in self.frozen for x in node.args]
    wants_transpose = list(self.wanted.get(node, ()))[-1:] == [rank - 2]
    swaps = not _has_few_rows(a) and (_has_few_rows(operands[1]) or wants_transpose)
    if swaps:
        operands, frozen = operands[::-1], frozen[::-1]
    (*batch, rows, depth), columns = operands[0].meta.shape, operands[1].meta.shape[-2]
    batches, contiguous = expr.product(batch), [_has_contiguous_depth(x) for x in operands]
    uses_pairs = a.meta.dtype == torch.bfloat16 and host().multiplies_bfloat and all(contiguous) and depth % 2 == 0
    packs = frozen[1] and a.meta.dtype == torch.float32

    def build(function: str, contiguous: list[bool], transposed: bool) -> Lazy:
        parts = products.part_count(rows, columns, depth, batches) if function == "product" else 1
        sums = Buffer(node.meta.like((parts, *batch, rows, columns)))
        sides, computed = [], None
        for side, (x, is_contiguous) in enumerate(zip(operands, contiguous, strict=True)):
            sizes = (columns, rows) if side else (rows, columns)
            found = None
            if function == "product" and rank == 2 and not (uses_pairs or computed):
                matrix = x if is_contiguous else _transposed(x)
                if prologue.is_read_once(bool(side) != transposed, *sizes):
                    found = prologue.computing(self, node.args[bool(side) != swaps], matrix, not is_contiguous)
            computed = found[1] if found else computed
            sides.append(found[0] if found else _operand(_in_memory(self, x, is_contiguous), is_contiguous))
        output = Output(batch_rows=rows, part_rows=batches * rows)
        product = Product(rows, columns, depth, batches, parts, False, False, False, sides[0], sides[1], output)
        if function == "product" and packs and not transposed:
            product = products.with_packed_right(self, product)
        if function == "product" and uses_pairs:
            product = _in_pairs(product)
        products.launch(self, function, [products.oriented(product, transposed)], sums, columns, prologue=computed)
        result = products.total_of_parts(self, node, sums)
        return _transposed(result) if swaps else result

    kinds = ["rows" if is_contiguous else "columns" for is_contiguous in contiguous]
    kinds[1] = "frozen" if packs else kinds[1]
    name = "pairs" if uses_pairs else "tiles"
    found = products.both_ways(name, rows, columns, depth, kinds, functools.partial(build, "product", contiguous))
    if _has_few_rows(operands[0]):
        return {"few rows": functools.partial(build, "few_rows", [True, contiguous[1]], False)} | found
    return found
