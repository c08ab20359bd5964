"""Products of a few rows with a large matrix that is computed from narrower memory, such as quantized weights.

Their time goes into reading that matrix, so the kernel computes its elements as it reads, and it is never stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Op, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.contractions import SMALL_MATRIX
from pycompile.inductor.lowering.rules import converted, reduce, viewed
from pycompile.inductor.triton import matmul
from pycompile.inductor.triton.storage import elements_read
from pycompile.prims import ops
from pycompile.symbolic.expr import hint

FEW_ROWS = 32  # with many more, the library's faster arithmetic repays a widened copy
MOST_PACKED = 8  # elements that come from one in memory
SHALLOW_TILE = Tile(16, 32, 32, 4)  # leaves registers for computing an operand's elements


def _packing(matrix: Lazy) -> int | None:
    """How many of its elements come from each in memory, if it is large, and reads fewer bytes than it has."""
    count, reads = hint(matrix.meta.numel), elements_read(matrix)
    read = sum(elements * buffer.meta.dtype.itemsize for buffer, elements in reads.items())
    if count < SMALL_MATRIX or not 0 < read < count * matrix.meta.dtype.itemsize:
        return None
    main = max(reads, key=reads.__getitem__)
    packing = max(count // reads[main], 1)
    return packing if main.meta.dtype.itemsize < matrix.meta.dtype.itemsize and packing <= MOST_PACKED else None


def _as_sums(ctx: Lowering, node: Node, position: int, packing: int) -> Lazy:
    """For a single row. A term takes all the elements that are packed together, so their loads are consecutive."""
    dtype = node.tensor.dtype
    a, b = (converted(x, dtype) for x in matmul.operands(ctx, node, inlined=position))
    b = viewed(b, ops.permute, (1, 0))
    depth = a.meta.shape[1]
    packing = packing if depth % packing == 0 else 1

    def term(index: Index) -> Op:
        row, column, step = index
        places = [step * packing + part for part in range(packing)]
        products = [simplify.apply(ops.mul, dtype, a.at((row, k)), b.at((column, k))) for k in places]
        return functools.reduce(functools.partial(simplify.apply, ops.add, dtype), products)

    terms = Lazy(node.tensor.like((*node.tensor.shape, depth // packing)), term, [a, b], packing)
    return reduce(ctx, node, ops.sum, terms, [2])


def ways(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> dict[str, Callable[[], Lazy]]:
    """The kernel for such a product, if this is one. The few rows may also be columns on the right."""
    if node.tensor.ndim != 2 or 0 in node.tensor.shape:
        return {}
    for position, matrix in ((1, b), (0, a)):
        rows = node.tensor.shape[1 - position]
        if hint(rows) > FEW_ROWS or not (packing := _packing(matrix)):
            continue
        if rows == 1:
            return {"narrow sums": functools.partial(_as_sums, ctx, node, position, packing)}
        if matmul.can_tile(node):
            return {"narrow tiles": functools.partial(matmul.in_tiles, ctx, node, SHALLOW_TILE, inlined=position)}
    return {}
