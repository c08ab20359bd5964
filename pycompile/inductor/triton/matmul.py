"""Matrix products inside a Triton kernel, where elementwise producers and consumers fuse with them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pycompile.graph import Node
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.triton.blocks import PRODUCT_TILES
from pycompile.symbolic.expr import Symbol, hint


def ways(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> dict[str, Callable[[], Lazy]]:
    """The kernels that can compute a matrix product, one for each size of tile."""
    if node.tensor.ndim != 2 or node.tensor.dtype != torch.float32 or {0, 1} & {*node.tensor.shape, *a.meta.shape}:
        return {}
    across, down = (Symbol(name, limit=a.meta.shape[1]) for name in ("k", "l"))

    def build(tile: str) -> Lazy:
        left, right = (_varying(ctx, ctx.for_rereading(node, position)) for position in range(2))

        def element(index: Index) -> Op:
            row, column = index
            return Dot(torch.float32, left.at((row, across.expr)), right.at((down.expr, column)), across, down, tile)

        product = Lazy(node.tensor, element, [left, right])
        return Lazy.of(ctx.program.store(product, node.tensor.strides))

    tiles = [name for name, (height, *_) in PRODUCT_TILES.items() if height < max(2 * hint(a.meta.shape[0]), 32)]
    return {f"tiles of {name}": functools.partial(build, name) for name in tiles}


def _varying(ctx: Lowering, x: Lazy) -> Lazy:
    """The operand, stored if it does not vary along both its axes, as a tile must."""
    index = [Symbol(f"i{dim}", limit=size) for dim, size in enumerate(x.meta.shape)]
    is_plain = x.at([symbol.expr for symbol in index]).symbols.issuperset(index)
    return x if is_plain else Lazy.of(ctx.program.store(x, x.meta.like(x.meta.shape).strides))
