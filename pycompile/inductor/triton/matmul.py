"""Matrix products inside a Triton kernel, where elementwise producers and consumers fuse with them."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Dot, Op, Tile
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import new_axes
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.triton import tiles
from pycompile.symbolic.expr import Symbol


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
        return Dot(
            torch.float32, left.at((row, across.expr)), right.at((down.expr, column)), across, down, tile, None, None
        )

    return tiles.stored(ctx, node, Lazy(node.tensor, element, [left, right]), range(2))


def ways(
    ctx: Lowering, node: Node, library: tiles.Build, finish: Callable[[Lazy], Lazy] = lambda x: x
) -> dict[str, tiles.Build]:
    """The ways to compute a matrix product, the rule's choice first. A kernel's result goes through `finish`."""
    if not can_tile(node):
        return {"library": library}
    rows, columns = node.tensor.shape
    problem = tiles.Problem(rows, columns, node.operand(0).tensor.shape[1])
    is_better = is_aligned(ctx, node) and tiles.beats_library(ctx, node, problem)

    def build(tile: Tile) -> Lazy:
        for operand in node.operands[:2] if is_better else ():
            ctx.values[operand] = ctx.program.realize(ctx.tensor(operand))
        return finish(in_tiles(ctx, node, tile))

    # Timing the product alone would not show what the library loses.
    return {**({} if is_better else {"library": library}), **tiles.ways(node, problem, build)}


def is_aligned(ctx: Lowering, node: Node) -> bool:
    return all(tiles.is_aligned(_laid_out(ctx.tensor(node.operand(at)))) for at in range(2))


def _laid_out(x: Lazy) -> TensorMeta:
    view = x.in_memory()
    return view.meta if view else x.meta.like(x.meta.shape, order=natural_order(x))


def _varying(ctx: Lowering, x: Lazy) -> Lazy:
    """The operand, stored if it does not vary along both its axes, as a tile must."""
    loops, index = new_axes(x.meta.shape, "i")
    is_plain = x.at(index).symbols.issuperset(loops)
    return x if is_plain else Lazy.of(ctx.program.store(x, x.meta.like(x.meta.shape).strides))
