"""Products of a few rows with a matrix, as in decoding. Their time goes into reading that matrix.

So a kernel of ours keeps up with the library, and takes the operators that follow. A matrix that is computed from
narrower memory, as quantized weights are, is computed as it is read, and never stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from pycompile.graph import Node
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Op, Tile
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.contractions import SMALL_MATRIX, as_loops
from pycompile.inductor.lowering.rules import converted, reduce, viewed
from pycompile.inductor.triton import matmul, split_k
from pycompile.inductor.triton.storage import elements_read
from pycompile.prims import ops
from pycompile.runtime.gpu import cuda
from pycompile.symbolic import expr
from pycompile.symbolic.expr import hint

FEW_ROWS = 32  # with many more, the library's faster arithmetic repays a widened copy
MOST_SHARING = 8  # products of a batch that read one matrix, each from the cache
MOST_PACKED = 8  # elements that come from one in memory
# For 16-bit operands. The widest is the fastest, if there are enough. Deep steps keep many bytes on their way.
TILES = (Tile(16, 64, 128, 4, stages=4), Tile(16, 32, 256, 4, stages=4), Tile(16, 16, 256, 4, stages=4))
MIN_TILES = 72
MANY_COLUMNS = 2048  # enough for the narrowest tiles to occupy every multiprocessor
MAX_IDLE_DEPTH = 4096  # with fewer columns. Beyond it the library is faster, which splits the depth among programs.


def _packing(matrix: Lazy) -> int | None:
    """How many of its elements come from each in memory, if it is large, and reads fewer bytes than it has."""
    count, reads = hint(matrix.meta.numel), elements_read(matrix)
    read = sum(elements * buffer.meta.dtype.itemsize for buffer, elements in reads.items())
    if count < SMALL_MATRIX or not 0 < read < count * matrix.meta.dtype.itemsize:
        return None
    main = max(reads, key=reads.__getitem__)
    packing = max(count // reads[main], 1)
    return packing if main.meta.dtype.itemsize < matrix.meta.dtype.itemsize and packing <= MOST_PACKED else None


def _store_rows(ctx: Lowering, node: Node, position: int) -> None:
    """Every program reads all of the operand that is not at that position."""
    rows = node.operand(1 - position)
    ctx.values[rows] = ctx.program.realize(ctx.tensor(rows))


def _as_sums(ctx: Lowering, node: Node, position: int, packing: int) -> Lazy:
    """For a single row. A term takes all the elements that are packed together, so their loads are consecutive."""
    dtype = node.tensor.dtype
    _store_rows(ctx, node, position)
    a, b = (converted(ctx.tensor(node.operand(at)), dtype) for at in range(2))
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


def _in_tiles(ctx: Lowering, node: Node, position: int, tile: Tile) -> Lazy:
    _store_rows(ctx, node, position)
    return matmul.in_tiles(ctx, node, tile, inlined=position)


def _split(ctx: Lowering, node: Node) -> dict[str, Callable[[], Lazy]]:
    rows, columns = map(hint, node.tensor.shape)
    tile = TILES[0]._replace(height=16 if rows <= 16 else FEW_ROWS, width=64 if columns >= MANY_COLUMNS else 32)
    pieces = split_k.piece_count(ctx, node, tile)

    def build() -> Lazy:
        _store_rows(ctx, node, 1)
        return split_k.product(ctx, node, tile, pieces)

    return {"split depth": build} if pieces > 1 and columns < MIN_TILES * TILES[0].width else {}


def _tiles(node: Node, position: int, is_computed: bool) -> list[Tile]:
    """The rule's choice, and others that are worth timing."""
    rows, columns = (hint(node.tensor.shape[dim]) for dim in (1 - position, position))
    left = node.operand(0).tensor
    tiles = []
    for tile in sorted(TILES, key=lambda tile: columns < MIN_TILES * tile.width and tile is not TILES[-1]):
        depth = tile.depth * 2 // left.dtype.itemsize // (2 if is_computed else 1)  # computing takes registers
        while depth > 16 and expr.known_le(left.shape[1], depth // 2):
            depth //= 2
        sides = tile.height if rows <= tile.height else FEW_ROWS, tile.width
        tiles.append(Tile(*(sides if position else sides[::-1]), depth, tile.warps, tile.stages))
    return tiles


def _suits_tiles(ctx: Lowering, node: Node) -> bool:
    """For a matrix that is not narrow. Rows of a symbolic number may become many, and are left to the library."""
    (rows, columns), depth = node.tensor.shape, node.operand(0).tensor.shape[1]
    if 1 in (columns, depth) or not expr.known_le(rows, FEW_ROWS) or node.operand(0).tensor.dtype.itemsize != 2:
        return False
    device = node.tensor.device
    return (
        (device.type == "cpu" or cuda.architecture(device) >= 80)  # whose tensor cores Triton can use
        and (expr.known_le(MANY_COLUMNS, columns) or expr.known_le(depth, MAX_IDLE_DEPTH))
        and matmul.is_aligned(ctx, node)
    )


def _is_matrix_vector_batch(node: Node, a: Lazy, b: Lazy) -> bool:
    """With matrices that the library would need a copy of, such as repeated keys where attention is written out."""
    rows, columns = node.tensor.shape[-2:]
    matrix = b if rows == 1 else a
    if 1 not in (rows, columns) or matrix.in_memory():
        return False
    return MOST_SHARING * sum(elements_read(matrix).values()) >= hint(matrix.meta.numel)


def ways(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> dict[str, Callable[[], Lazy]]:
    """The kernels for such a product, if this is one. The few rows may also be columns on the right."""
    if 0 in (*a.meta.shape, *b.meta.shape) or node.tensor.dtype.is_complex:
        return {}
    if node.tensor.ndim != 2:
        return {"sums": functools.partial(as_loops, ctx, node)} if _is_matrix_vector_batch(node, a, b) else {}
    for position, matrix in ((1, b), (0, a)):
        rows = node.tensor.shape[1 - position]
        if hint(rows) > FEW_ROWS:
            continue
        packing = _packing(matrix)
        is_plain = not packing and position == 1 and _suits_tiles(ctx, node)
        # Sums down the columns of a matrix would be split, and take a second launch.
        if rows == 1 and not (is_plain and natural_order(matrix)[-1] == 1):
            return {"sums": functools.partial(_as_sums, ctx, node, position, packing or 1)}
        if is_plain or (packing and matmul.can_tile(node)):
            return (_split(ctx, node) if is_plain else {}) | {
                f"tiles of {tile.height}x{tile.width}": functools.partial(_in_tiles, ctx, node, position, tile)
                for tile in _tiles(node, position, is_computed=bool(packing))
            }
    return {}
