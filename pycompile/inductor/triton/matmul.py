"""Matrix products inside a Triton kernel, where elementwise producers and consumers fuse with them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pycompile.graph import Node
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.lowering.context import Lowering
from pycompile.symbolic.expr import Symbol, hint

# For 16-bit operands. Wider ones take as many bytes in a step.
TILES = (Tile(128, 128, 64, 8), Tile(128, 64, 64, 4), Tile(64, 64, 64, 4), Tile(32, 64, 128, 4), Tile(16, 32, 256, 4))


def can_tile(node: Node) -> bool:
    sizes = {*node.tensor.shape, *node.operand(0).tensor.shape}
    return node.tensor.ndim == 2 and node.tensor.dtype == torch.float32 and sizes.isdisjoint({0, 1})


def operands(ctx: Lowering, node: Node, inlined: int | None) -> list[Lazy]:
    """Both factors, stored if they are costly to compute again. That at position `inlined` never is."""
    return [ctx.tensor(node.operand(at)) if at == inlined else ctx.for_rereading(node, at) for at in range(2)]


def in_tiles(ctx: Lowering, node: Node, tile: Tile, inlined: int | None = None) -> Lazy:
    left, right = (_varying(ctx, x) for x in operands(ctx, node, inlined))
    across, down = (Symbol(name, limit=left.meta.shape[1]) for name in ("k", "l"))

    def element(index: Index) -> Op:
        row, column = index
        return Dot(torch.float32, left.at((row, across.expr)), right.at((down.expr, column)), across, down, tile)

    product = Lazy(node.tensor, element, [left, right])
    return Lazy.of(ctx.program.store(product, node.tensor.strides))


def ways(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> dict[str, Callable[[], Lazy]]:
    """The kernels that can compute a matrix product, one for each size of tile."""
    if not can_tile(node):
        return {}
    tiles = [tile._replace(depth=2 * tile.depth // a.meta.dtype.itemsize) for tile in TILES]
    tiles = [tile for tile in tiles if tile.height < max(2 * hint(a.meta.shape[0]), 32)]
    return {f"tiles of {tile.height}x{tile.width}": functools.partial(in_tiles, ctx, node, tile) for tile in tiles}


def _varying(ctx: Lowering, x: Lazy) -> Lazy:
    """The operand, stored if it does not vary along both its axes, as a tile must."""
    index = [Symbol(f"i{dim}", limit=size) for dim, size in enumerate(x.meta.shape)]
    is_plain = x.at([symbol.expr for symbol in index]).symbols.issuperset(index)
    return x if is_plain else Lazy.of(ctx.program.store(x, x.meta.like(x.meta.shape).strides))
