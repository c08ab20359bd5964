"""Block sizes and warps, by rule."""

from __future__ import annotations

from pycompile.inductor.ir.loops import extent, is_ragged, points
from pycompile.inductor.triton.grid import Grid, dot_in
from pycompile.runtime.gpu.triton_kernels import WARP_SIZE, Blocks
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

MIN_PROGRAMS = 256  # about two for each multiprocessor
MAX_PERSISTENT_LENGTH = 8192
MAX_TINY_SIZE = 16384  # elements, of a kernel that takes as long as one of its threads. So each gets only one.
MIN_VECTOR_ROW = 512  # in a matrix-vector product. Shorter ones share a block anyway.
BAND_BLOCK = 2048  # elements that a program takes from its band at a time
BAND_WIDTHS = range(128, 4096 + 1)  # wider rows leave no registers for the sums of their columns
FEW_COLUMNS, SHORT_COLUMN = 4096, 512  # a sum of such columns waits on latency, and so wants many programs
MIN_LONG_ROW = 16384  # elements. If there are few such rows, each gets more warps.


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def is_persistent(grid: Grid) -> bool:
    """Whether a whole row stays in registers, so that each element is read once."""
    length = extent(grid.r)
    return isinstance(length, int) and length <= (64 if grid.reads_along_x else MAX_PERSISTENT_LENGTH)


def suits_bands(width: Size) -> bool:
    return isinstance(width, int) and width in BAND_WIDTHS


def band_height(width: int) -> int:
    return max(BAND_BLOCK // power_of_two(width), 1)


def is_matrix_vector(grid: Grid) -> bool:
    """Whether it reduces long rows to one result each, and every row needs the same vector for that."""
    if grid.is_tiled or grid.reads_along_x or extent(grid.x) == 1 or hint(points([grid.r])) < MIN_VECTOR_ROW:
        return False
    uses = [expr.symbols(address) for _, address in grid.as_nest().loads()]
    has_vector = any(grid.r in used and grid.x not in used for used in uses)
    return has_vector and not any(grid.r in expr.symbols(store.address) for store in grid.stores)


def _for_matrix_vector(rows: int, width: int) -> Blocks:
    """Rows share each load of the vector, and each thread has several loads under way."""
    height = max(min(4096 // width, power_of_two(rows // MIN_PROGRAMS)), 1)
    return Blocks(height, width, min(max(width // 256, 1), 8))


def _with_warps(height: int, width: int) -> Blocks:
    """A block and its warps. A thread takes 8 elements, or more in a long row: at least 16 bytes in any float type."""
    return Blocks(height, width, min(max(height * width // 256, 1), 8 if height * width <= 4096 else 16))


def _for_tensor_cores(grid: Grid) -> list[Blocks]:
    dot = dot_in(grid.as_nest())
    return [Blocks(dot.tile.height, dot.tile.width, dot.tile.warps, dot.tile.stages, dot.tile.registers)] if dot else []


def _for_tiles(grid: Grid) -> list[Blocks]:
    return [_with_warps(*sides) for sides in ((32, 64), (64, 64), (32, 32), (16, 128))] if grid.is_tiled else []


def _for_bands(grid: Grid) -> list[Blocks]:
    if not grid.band:
        return []
    length = hint(points([grid.r]))
    first = _with_warps(band_height(length), power_of_two(length))
    return [first._replace(warps=max(first.warps, first.width // 256))]


def _for_tiny(grid: Grid) -> list[Blocks]:
    if extent(grid.r) != 1 or not expr.known_le(extent(grid.x), MAX_TINY_SIZE):
        return []
    height = min(power_of_two(hint(extent(grid.x))), 4 * WARP_SIZE)
    return [Blocks(height, 1, max(height // WARP_SIZE, 1))]


def _for_any(grid: Grid) -> list[Blocks]:
    rows, length = hint(extent(grid.x)), hint(points([grid.r]))
    # Sizes that are symbolic may well grow, so their example does not make a block small.
    rows = rows if isinstance(extent(grid.x), int) else max(rows, MIN_PROGRAMS)
    length = length if isinstance(extent(grid.r), int) or is_ragged(extent(grid.r)) else max(length, 128)
    if grid.reads_along_x:
        height = min(power_of_two(rows), 16 if rows <= FEW_COLUMNS and length <= SHORT_COLUMN else 64)
        width = power_of_two(length) if is_persistent(grid) else min(2048 // height, power_of_two(length))
    else:
        width = power_of_two(length) if is_persistent(grid) else min(power_of_two(length), 2048)
        height = max(min(1024 // width, max(power_of_two(rows // MIN_PROGRAMS), 256 // width), power_of_two(rows)), 1)
    first = _for_matrix_vector(rows, width) if is_matrix_vector(grid) else _with_warps(height, width)
    if not grid.reads_along_x and rows <= MIN_PROGRAMS and length >= MIN_LONG_ROW and not is_matrix_vector(grid):
        first = Blocks(1, 4096, 16)
    others = [_with_warps(height * 2, width), _with_warps(max(height // 2, 1), width)]
    return list(dict.fromkeys([first, *others, first._replace(warps=min(first.warps * 2, 16))]))


RULES = (_for_tensor_cores, _for_tiles, _for_bands, _for_tiny, _for_any)  # each gives nothing where it does not apply


def candidates(grid: Grid) -> list[Blocks]:
    """Block sizes for a kernel. The first is the rule's choice, and the others are worth timing."""
    return next(found for rule in RULES if (found := rule(grid)))
