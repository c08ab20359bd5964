"""Computes an operand of a product tile by tile as it is read, so that it is never stored."""

from __future__ import annotations

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates.epilogue import FIRST_ROW, FIRST_UNIT, ROWS, STRIDE, UNITS
from pycompile.inductor.cpp.templates.gemm import BLOCK_COLUMNS
from pycompile.inductor.cpp.templates.structs import MAX_CALLBACK_ARGUMENTS, ElementType, Operand
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import TILE, Kernel, Nest, Store, Template, stride_along
from pycompile.inductor.lowering.context import Lowering
from pycompile.prims import ops
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_ELEMENTS = 1 << 16  # elements. A smaller operand stays in the cache anyway.


def is_read_once(is_packed: bool, own: Size, other: Size) -> bool:
    """Whether a GEMM reads each element of an operand about once. `own` and `other` are its m and n, or n and m."""
    return hint(own) >= 4 * BLOCK_COLUMNS if is_packed else hint(other) <= BLOCK_COLUMNS


def computing(ctx: Lowering, node: Node, matrix: Lazy, k_in_rows: bool) -> tuple[Operand, Kernel] | None:
    """The operand and the prologue for the value of `node`, or None if that had better be stored.

    `matrix` is the value, seen as a matrix with contiguous rows.
    """
    is_shared = ctx.usage.uses.get(node) != 1
    if hint(matrix.meta.numel) < MIN_ELEMENTS or matrix.in_memory() or is_shared or node in ctx.frozen:
        return None
    row, column = Symbol("j0", limit=ROWS), Symbol("j1", limit=UNITS)
    value = simplify.apply(ops.convert, torch.float32, matrix.at((FIRST_ROW + row.expr, FIRST_UNIT + column.expr)))
    nest = Nest((row, column), 0, (Store(TILE, row.expr * STRIDE + column.expr, value),), 1, tuple(matrix.origins))
    # What comes from another template's accumulators costs nothing as that one's epilogue.
    acc = {step.results[0] for step in ctx.program.steps[-8:] if isinstance(step, Template)}
    large = [buffer for buffer in nest.reads() if hint(buffer.meta.numel) >= hint(matrix.meta.numel)]
    if not acc.isdisjoint(large) or any(stride_along(address, column) not in (0, 1) for address in nest.addresses()):
        return None
    if len(nest.reads()) + len(value.symbols) >= MAX_CALLBACK_ARGUMENTS // 2:
        return None
    operand = Operand(
        data=0, type=ElementType.COMPUTED, k_in_rows=k_in_rows, image_stride=0, segment=matrix.meta.shape[1]
    )
    return operand, Kernel(None, (nest,), None)
