"""When a product is faster as a kernel of ours than as a call of the library, and in which tiles.

The library's arithmetic is faster. A kernel of ours saves a pass over the result if elementwise operators follow, and
most of the host's time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.expressions import Tile
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted
from pycompile.inductor.triton.storage import REARRANGEMENTS
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.runtime.gpu import cuda
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

# For 16-bit operands, from the largest down. Wider ones take as many bytes in a step.
TILES = (
    Tile(128, 128, 64, 8, registers=128),  # so that two programs fit a multiprocessor
    Tile(64, 128, 64, 4),
    Tile(64, 64, 128, 4),
    Tile(64, 32, 128, 4, stages=4),
    Tile(64, 16, 128, 4, stages=5),
    Tile(32, 32, 128, 4, stages=4),
    Tile(16, 32, 256, 4),
)
WARP_GROUP_ROWS = 64  # that Hopper's fast instructions take
SMALL_TILE = 8192  # elements, for four warps. Such programs share a multiprocessor, and hide each other's waits.
CACHED_BYTES = 4 << 20  # of the right operand, that stay in the L2 cache while the left one passes through
BAND = 16  # rows of tiles, for a right operand that does not
MIN_SIDE = 16  # that tensor cores take
MIN_PROGRAMS = 96  # for most multiprocessors to have one
MAX_FUSED_DEPTH = 512  # beyond this, the library's arithmetic saves more time than a pass over the result takes
# Multiplications, and their depth, that take the GPU less time than a call of the library takes the host.
MAX_SMALL_WORK = 1 << 29
MAX_SMALL_DEPTH = 5120
# Turing's tensor cores are out of Triton's reach, and those of Blackwell's largest chips out of a plain loop's.
LIBRARY_ARCHITECTURES = (75, *range(100, 120))

Build = Callable[[], Lazy]


class Problem(NamedTuple):
    """The sizes of a matrix product. A convolution is a sum of one for each tap of its window."""

    rows: Size
    columns: Size
    depth: Size
    taps: int = 1


def is_aligned(meta: TensorMeta) -> bool:
    """Whether it consists of whole vectors, as it must for its loads to be pipelined."""
    steps = [meta.offset, *[size if step == 1 else step for size, step in zip(meta.shape, meta.strides, strict=True)]]
    return 1 in meta.strides and all(expr.exact_quotient(step, GPU_VECTOR_LENGTH) is not None for step in steps)


def _is_reduced(usage: Usage, node: Node) -> bool:
    users = usage.users[node]
    shown = [user for user in users if user.kind is Kind.VIEW or user.target is ops.convert]
    return any(user.kind is Kind.REDUCTION for user in users) or any(_is_reduced(usage, user) for user in shown)


def _epilogue(usage: Usage, product: Node, is_padded: bool) -> set[Node]:
    """What is stored, if the product leads only to elementwise operators, which would be a kernel of their own.

    If the library's result `is_padded`, it takes such a kernel just to store it.
    """
    pending, seen, results = [(product, is_padded)], set(), set()
    while pending:
        node, is_computed = visit = pending.pop()
        if visit in seen:
            continue
        seen.add(visit)
        if usage.ends_up_stored(node):
            if not is_computed or _is_reduced(usage, node):
                return set()
            results.add(node)
            continue
        for user in usage.users[node]:
            if user.kind is not Kind.ELEMENTWISE and user.target not in REARRANGEMENTS:
                return set()
            pending.append((user, is_computed or user.target not in (ops.convert, *REARRANGEMENTS)))
    return results


def reaches_tensor_cores(product: Node) -> bool:
    """Whether a kernel of ours would compute it at nearly the library's rate."""
    x = product.operand(0).tensor
    return x.dtype in (torch.float16, torch.bfloat16) and (
        x.device.type != "cuda" or cuda.architecture(x.device) not in LIBRARY_ARCHITECTURES
    )


def beats_library(ctx: Lowering, node: Node, problem: Problem) -> bool:
    """If the operands are aligned. The product then claims its epilogue."""
    rows, columns, depth, taps = problem
    if not reaches_tensor_cores(node) or not isinstance(depth, int) or not isinstance(columns, int):
        return False
    depth *= taps
    is_small = isinstance(rows, int) and rows * columns * depth <= MAX_SMALL_WORK and depth <= MAX_SMALL_DEPTH
    is_padded = columns % GPU_VECTOR_LENGTH != 0
    if is_small or depth > MAX_FUSED_DEPTH * (1 + is_padded):
        return is_small
    results = _epilogue(ctx.usage, node, is_padded) - ctx.epilogues  # only one of the products that meet can take it
    ctx.epilogues |= results
    return bool(results)


def shortened(side: int, size: Size) -> int:
    """The side of a tile, halved for as long as that saves enough padding."""
    sides = [side >> halvings for halvings in range((side // MIN_SIDE).bit_length())]
    return min(sides, key=lambda side: -(-size // side) * (side + MIN_SIDE)) if isinstance(size, int) else side


def _fitted(tile: Tile, problem: Problem, dtype: torch.dtype) -> Tile:
    width, depth = shortened(tile.width, problem.columns), shortened(2 * tile.depth // dtype.itemsize, problem.depth)
    is_cached = hint(problem.columns * problem.depth) * problem.taps * dtype.itemsize <= CACHED_BYTES
    tile = tile if tile.height * width > SMALL_TILE else tile._replace(warps=4, registers=None)
    return tile._replace(width=width, depth=depth, band=1 if is_cached else BAND)


def _merit(problem: Problem, tile: Tile) -> tuple[int, bool]:
    """A tile should leave no multiprocessor idle. With few steps there is no pipeline, so it should also be small."""
    rows, columns, depth, taps = map(hint, problem)
    programs = -(-rows // tile.height) * -(-columns // tile.width) if isinstance(problem.rows, int) else MIN_PROGRAMS
    return min(programs, MIN_PROGRAMS), depth * taps > 2 * tile.depth or tile.height * tile.width <= SMALL_TILE


def ways(node: Node, problem: Problem, in_tiles: Callable[[Tile], Lazy]) -> dict[str, Build]:
    """A kernel for each size of tile. The first is the rule's choice, and the others are worth timing."""
    low = [tile.height for tile in TILES if expr.known_le(problem.rows, tile.height)]
    heights = [min(low)] if low and min(low) <= WARP_GROUP_ROWS else [WARP_GROUP_ROWS, 2 * WARP_GROUP_ROWS]
    names: dict[Tile, str] = {}
    for tile in TILES:
        if tile.height in heights:
            fitted = _fitted(tile, problem, node.operand(0).tensor.dtype)
            names.setdefault(fitted, f"tiles of {tile.height}x{tile.width}")
    ranked = sorted(names, key=functools.partial(_merit, problem), reverse=True)
    return {names[tile]: functools.partial(in_tiles, tile) for tile in ranked}


def stored(ctx: Lowering, node: Node, product: Lazy, order: Sequence[int]) -> Lazy:
    """The product in memory, where it stays only if its users cannot join its kernel. It is rounded if they do that."""
    users, narrow = ctx.usage.users[node], node.operand(0).tensor.dtype
    is_rounded = all(user.target is ops.convert and user.tensor.dtype == narrow for user in users)
    if is_rounded and node not in ctx.usage.outputs and node.target is not ops.biased_matmul:
        product = converted(product, narrow)
    strides = product.meta.like(product.meta.shape, order=order).strides
    return converted(Lazy.of(ctx.program.store(product, strides)), node.tensor.dtype)
