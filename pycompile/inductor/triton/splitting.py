"""Split reductions: a long one with few results is cut into pieces, so that every multiprocessor gets some."""

from __future__ import annotations

import functools

import torch

from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.expressions import Load, Op, inputs_of
from pycompile.inductor.ir.loops import Nest, digits, extent, points
from pycompile.inductor.passes import tiling
from pycompile.inductor.passes.fusion import ReductionShapes
from pycompile.inductor.triton import blocks
from pycompile.inductor.triton.grid import MAX_RUN_LENGTH, MIN_BANDS, Grid, arranged, piece_length
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_PIECE_LENGTH = {False: 8192, True: 128}  # by whether the reduction reads along the parallel axis
MANY_ROWS = 8192  # from here on, the partial sums of twice as many bands are few beside the rows themselves


def _band_for(nest: Nest, grid: Grid, shapes: ReductionShapes) -> int:
    """For a sum over columns whose rows the program reduces too: the rows of a piece with which it can join those.

    Otherwise 0. The gradients of a layer norm's input and of its weight then come from one pass.
    """
    width, rows = extent(grid.x), extent(grid.r)
    is_plain_sum = nest.stores[0].reduction is ops.sum and not inputs_of(nest.stores[0].value, ops.squared_deviation)
    if not is_plain_sum or not grid.reads_along_x or (rows, width) not in shapes or not blocks.suits_bands(width):
        return 0
    factors = inputs_of(nest.stores[0].value, ops.mul)
    if any(x.symbols and nest.parallel[-1] not in x.symbols for x in factors):
        return 0  # a vector times a matrix, whose shape another product has only by chance
    step = max(blocks.band_height(hint(width)), 4)
    bands = blocks.MIN_PROGRAMS * (1 if hint(rows) < MANY_ROWS else 2)
    band = min(-(-hint(rows) // (bands * step)) * step, MAX_RUN_LENGTH)
    return band if hint(rows) // band >= MIN_BANDS else 0


def _even_pieces(nest: Nest, grid: Grid) -> tuple[Size, Size]:
    """How many pieces keep the GPU busy, and the length of each but perhaps the last."""
    block, length = blocks.candidates(grid)[0], extent(grid.r)
    programs = -(-hint(points(nest.parallel)) // block.height)
    pieces = min(2 * blocks.MIN_PROGRAMS // programs, hint(length) // MIN_PIECE_LENGTH[grid.reads_along_x])
    runs = -(-hint(length) // (MAX_RUN_LENGTH * block.width))
    if runs > 1:  # one piece would be summed in float64, which most GPUs are slow at
        pieces = max(pieces, 2 * runs)
    if pieces < 4:
        return 1, length
    even = [n for n in range(pieces // 2, pieces + 1) if length % (n * 16) == 0]
    return (max(even), length // max(even)) if even else (pieces, expr.ceildiv(length, pieces * 16) * 16)


def split_reduction(nest: Nest, shapes: ReductionShapes) -> list[Nest]:
    """The nest itself, or else those that reduce its pieces and one that combines their results."""
    parallel, reduced = nest.parallel, nest.loops[len(nest.parallel) :]
    grid = arranged([nest]) if reduced else None
    if grid is None:
        return [nest]
    length = points(reduced)
    band = _band_for(nest, grid, shapes)
    pieces, size = (expr.ceildiv(length, band), band) if band else _even_pieces(nest, grid)
    if pieces == 1:
        return [nest]
    piece = Symbol("piece", limit=pieces)
    within = Symbol("within", limit=piece_length(length, size, piece))
    loops = (piece, *parallel) if grid.reads_along_x else (*parallel, piece)
    index = digits(piece.expr * size + within.expr, [extent(loop) for loop in reduced])

    def in_pieces(term: Op) -> tuple[Nest, Nest]:
        first, total = tiling.with_partial_results(_with_term(nest, term), loops, piece)
        return first.reindexed((*loops, within), dict(zip(reduced, index, strict=True)), reduced=1), total

    [store] = nest.stores
    sides = inputs_of(store.value, ops.squared_deviation) if store.reduction is ops.sum else ()
    if not sides or not sides[1].symbols.isdisjoint(reduced):
        return list(in_pieces(store.value))
    values, centre = sides
    return _deviations_in_pieces(in_pieces(values)[0], *in_pieces(store.value), centre, extent(within))


def _with_term(nest: Nest, term: Op) -> Nest:
    return nest._replace(stores=(nest.stores[0]._replace(value=term),))


def _deviations_in_pieces(sums: Nest, squares: Nest, total: Nest, centre: Op, length: Size) -> list[Nest]:
    """A sum of squared deviations that need not wait for its centre, so one pass gives a mean and a variance.

    Each piece is taken about its own mean, and the total adds how far that is from the centre (Chan's formula).
    """
    dtype = centre.dtype
    [piece_sum] = sums.stores
    square = functools.partial(simplify.apply, ops.squared_deviation, dtype)
    count = simplify.constant(length, dtype)
    mean = simplify.apply(ops.div, dtype, Load.of(piece_sum.buffer, piece_sum.address), count)
    is_empty = simplify.apply(ops.le, torch.bool, simplify.index(length), simplify.index(0))  # as the last may be
    between = simplify.apply(ops.mul, dtype, count, square(mean, centre))
    between = simplify.apply(ops.where, dtype, is_empty, simplify.constant(0, dtype), between)
    corrected = simplify.apply(ops.add, dtype, total.stores[0].value, between)
    return [sums, _with_term(squares, square(piece_sum.value, mean)), _with_term(total, corrected)]
