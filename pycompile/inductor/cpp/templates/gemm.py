"""What matrix products and convolutions share: which operand is packed, and how a long sum is cut."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.cpp.templates.abi import Choices, Gemm, Operand, flattened, lanes, panel_width
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Address, Buffer, Index, Op, Template, digits
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import reduce
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

MAX_SPLIT_K = 8
# Cycles for each element of an operand, by how it lies in memory: when it is on the left, and when it is packed.
COSTS = {"rows": (0.02, 0.7), "columns": (0.5, 0.45), "im2col": (0.2, 0.8), "weights": (1.0, 1.5), "frozen": (9, 0.1)}
TRANSPOSING_COST = 0.45
BLOCK_COLUMNS = 160  # about how many are packed at a time


def cycles(rows: Size, columns: Size, k: Size, kinds: Sequence[str], transposed: bool) -> float:
    """A rough time, to choose between a product and its transpose."""
    m, n, k = map(hint, (columns, rows, k) if transposed else (rows, columns, k))
    left, right = kinds[::-1] if transposed else kinds
    vectors = max(-(-n // lanes()), 1.4)  # a lone one waits for its own sums
    moving = m * -(-n // BLOCK_COLUMNS) * COSTS[left][0] + n * COSTS[right][1]
    return k * (m * vectors / 2 + moving) + transposed * m * n * TRANSPOSING_COST


def both_orientations(
    name: str, rows: Size, columns: Size, k: Size, kinds: Sequence[str], build: Callable[[bool], Lazy]
) -> Choices:
    """`build` takes whether to compute the transpose."""
    order = sorted((False, True), key=functools.partial(cycles, rows, columns, k, kinds))
    return {name + ", transposed" * transposed: functools.partial(build, transposed) for transposed in order}


def oriented(product: Gemm, transposed: bool) -> Gemm:
    if not transposed:
        return product
    rows, columns, left, right = product.n, product.m, product.b, product.a
    return product._replace(m=rows, n=columns, a=left, b=right, transposed=True)


def split_k_factor(rows: Size, columns: Size, k: Size, batches: Size) -> int:
    """Threads divide a long sum with a small result, where otherwise each would have to read both operands whole."""
    return max(1, min(hint(k) // (4 * max(hint(rows), hint(columns), 128)), MAX_SPLIT_K // hint(batches)))


def launch(self: Lowering, function: str, products: Sequence[Gemm], acc: Buffer, columns: Size, **more: Any) -> None:
    work = expr.total(x.batches * (x.m + 8) * (x.n + 8) * (x.k + 8) for x in products)
    first, launches = products[0], tuple(map(flattened, products))
    of_batch = first.m if first.transposed else first.n
    self.program.steps.append(Template(function, launches, (acc,), work, (columns, of_batch), **more))


def sum_splits(self: Lowering, node: Node, acc: Buffer) -> Lazy:
    """The first dimension of `acc` holds the results of split-k."""
    return reduce(self, node, "sum", Lazy.of(acc), [0])


def with_prepacked_b(self: Lowering, product: Gemm) -> Gemm:
    """For a right operand of weights that never change, which are then packed only once."""
    right, width = product.b, panel_width()
    y, x, buffer = right.y, right.x, right.data.buffer
    shape = (product.batches, expr.ceildiv(product.n, width), product.k, width)

    def element(index: Index) -> Op:
        batch, panel, k, lane = index
        row, column = expr.minimum(panel * width + lane, product.n - 1), k
        row, column = (column, row) if right.k_in_rows else (row, column)
        address = right.data.offset + batch * right.batch_stride + row * right.image_stride
        if right.is_plain:
            address += column * right.channel_stride
        else:
            taps = (y.taps, x.taps, right.segment)
            segment, u, v, channel = digits(column, (product.k // expr.product(taps), *taps))
            address += (segment * right.segment + channel) * right.channel_stride
            address += (u * y.dilation + y.origin) * y.stride + (v * x.dilation + x.origin) * x.stride
        return simplify.apply("convert", torch.float32, Op("load", buffer.meta.dtype, buffer, address))

    if 0 in shape:
        return product
    meta = TensorMeta((), torch.float32, buffer.meta.device, ()).like(shape)
    panels = self.program.store(Lazy(meta, element), meta.strides)
    return product._replace(b=Operand(Address(panels), 0, True, meta.strides[0], width, 1, width), packed=True)
