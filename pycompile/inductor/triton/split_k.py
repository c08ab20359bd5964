"""Split-K: a product of a few rows with few columns has too few tiles, so programs also divide its depth among them.

The pieces are added up by whatever reads the product. That takes no launch if a reduction, such as a norm, follows.
"""

from __future__ import annotations

import torch

from pycompile.diagnostics import log
from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Dot, Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Store
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import reduce
from pycompile.inductor.triton.dots import DotPrinter
from pycompile.inductor.triton.grid import Grid
from pycompile.inductor.triton.launch import kernel_launch
from pycompile.inductor.triton.module import print_module
from pycompile.inductor.triton.storage import REARRANGEMENTS
from pycompile.prims import ops
from pycompile.runtime.gpu.triton_kernels import Blocks
from pycompile.symbolic.expr import Symbol, ceildiv

MAX_PIECES = 8
MAX_PROGRAMS = 264  # two for each multiprocessor
PIECE_MULTIPLE = 64  # of its depth
MAX_DISTANCE = 12  # nodes from a product to the reduction that adds its pieces


def _leads_to_reduction(usage: Usage, node: Node) -> bool:
    nodes = {node}
    for _ in range(MAX_DISTANCE):
        users = {user for node in nodes for user in usage.users[node]}
        if any(user.kind is Kind.REDUCTION for user in users):
            return True
        nodes = {user for user in users if user.kind is Kind.ELEMENTWISE or user.target in REARRANGEMENTS}
    return False


def piece_count(ctx: Lowering, node: Node, tile: Tile) -> int:
    """How many equal pieces are best, each of at least one step."""
    columns, depth = node.tensor.shape[1], node.operand(0).tensor.shape[1]
    if not isinstance(columns, int) or not isinstance(depth, int) or not _leads_to_reduction(ctx.usage, node):
        return 1
    most = min(MAX_PIECES, MAX_PROGRAMS // -(-columns // tile.width), depth // tile.depth)
    return next((pieces for pieces in range(most, 1, -1) if depth % (pieces * PIECE_MULTIPLE) == 0), 1)


def product(ctx: Lowering, node: Node, tile: Tile, pieces: int) -> Lazy:
    """All the rows must fit one tile."""
    left, right = (ctx.tensor(node.operand(at)) for at in range(2))
    (rows, columns), depth = node.tensor.shape, left.meta.shape[1] // pieces
    limits = {"piece": pieces, "x": rows, "r": columns, "k": depth, "l": depth}
    piece, x, r, across, down = (Symbol(name, limit=limit) for name, limit in limits.items())
    row, start = 0 if rows == 1 else x.expr, piece.expr * depth
    factors = left.at((row, start + across.expr)), right.at((start + down.expr, r.expr))
    partial = Buffer(node.tensor.like((pieces, rows, columns)))
    dot = Dot(torch.float32, *factors, across, down, tile, None, None)
    grid = Grid(x, r, (Store(partial, partial.address((piece.expr, row, r.expr)), dot),), is_tiled=True)

    printed = print_module([_Printer(grid).body()])
    blocks = Blocks(tile.height, tile.width, tile.warps, tile.stages)
    log.stage("kernels", lambda: f"# {blocks}\n{printed.source}", [node.origin] if node.origin else [], "Triton kernel")
    programs = pieces * ceildiv(columns, tile.width)
    ctx.program.steps.append(kernel_launch(printed, [blocks], (programs,), grid.as_nest().ops(), grid.stores))
    return reduce(ctx, node, ops.sum, Lazy.of(partial), [0])


class _Printer(DotPrinter):
    def tile_position(self) -> tuple[str, str]:
        """What would be the row of a tile is its piece."""
        piece, column = super().tile_position()
        self.emit(f"piece = {piece}")
        self.emit(f"piece_mask = tl.full({self.one}, 1, tl.int1)")
        return "0 * piece", column
