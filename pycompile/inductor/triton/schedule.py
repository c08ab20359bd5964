"""Which loop nests share a Triton kernel, and the launch that starts it."""

from __future__ import annotations

import functools

from pycompile.diagnostics import log
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.loops import GridLaunch, Kernel, Nest, digits, extent, points
from pycompile.inductor.passes import tiling
from pycompile.inductor.passes.fusion import Group, Schedule
from pycompile.inductor.triton import blocks
from pycompile.inductor.triton.grid import Grid, arranged, dot_in, scattering
from pycompile.inductor.triton.launch import grid_launch
from pycompile.inductor.triton.printer import print_grid
from pycompile.runtime.gpu.triton_kernels import Blocks
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_PIECE_LENGTH = {False: 8192, True: 128}  # of a split reduction, by whether it reads along the parallel axis


def _normalised(nest: Nest) -> list[Nest]:
    """A long reduction with few results is split, so that every multiprocessor gets a piece."""
    nest = tiling.renumbered(tiling.simplified(nest))
    parallel, reduced = nest.parallel, nest.loops[len(nest.parallel) :]
    grid = arranged([nest]) if reduced else None
    if grid is None:
        return [nest]
    programs = -(-hint(points(parallel)) // blocks.candidates(grid)[0].height)
    length = points(reduced)
    shortest = MIN_PIECE_LENGTH[grid.reads_along_x]
    pieces = min(2 * blocks.MIN_PROGRAMS // programs, hint(length) // shortest)
    if pieces < 4:
        return [nest]
    even = [n for n in range(pieces // 2, pieces + 1) if length % (n * 16) == 0]
    pieces = max(even, default=pieces)
    size = length // pieces if even else expr.ceildiv(length, pieces * 16) * 16
    piece = Symbol("piece", limit=pieces)
    within = Symbol("within", limit=size if even else expr.minimum(length - piece.expr * size, size))
    loops = (piece, *parallel) if grid.reads_along_x else (*parallel, piece)
    index = digits(piece.expr * size + within.expr, [extent(loop) for loop in reduced])
    first, total = tiling.with_partial_results(nest, loops, piece)
    return [first.reindexed((*loops, within), dict(zip(reduced, index, strict=True)), reduced=1), total]


def _join(group: Group, nest: Nest) -> Nest | None:
    has_product = any(dot_in(member) for member in (*group.nests, nest))
    if group.whole or (has_product and any(member.reduced for member in (*group.nests, nest))):
        return None
    grid = arranged([*group.nests, nest])
    if grid is None:
        return None
    group.arrangement = grid
    return nest


def _programs(grid: Grid, block: Blocks) -> Size:
    across = expr.ceildiv(extent(grid.r), block.width) if grid.is_tiled else 1
    return expr.ceildiv(extent(grid.x), block.height) * across


def _finish(tunes: bool, group: Group, private: set[Buffer]) -> GridLaunch:
    if isinstance(group.whole, Kernel):
        grid = scattering(group.whole.nests[0])
    else:
        whole = group.arrangement or arranged(group.nests)
        assert isinstance(whole, Grid)
        grid = whole._replace(stores=tuple(store for store in whole.stores if store.buffer not in private))
    printed = print_grid(grid)
    choices = blocks.candidates(grid)
    origins = Kernel(None, tuple(group.nests), None).origins()
    log.stage("kernels", lambda: f"# {choices[0]}\n{printed.source}", origins, "Triton kernel")
    repeatable = not any(store.accumulates for store in grid.stores)
    choices = choices if tunes and repeatable else choices[:1]
    return grid_launch(printed, [grid], choices, functools.partial(_programs, grid))


def schedule(tunes: bool) -> Schedule:
    return Schedule(_normalised, _join, functools.partial(_finish, tunes))
