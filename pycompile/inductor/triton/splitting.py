"""Split reductions: a long one with few results is cut into pieces, so that every multiprocessor gets some."""

from __future__ import annotations

import functools

import torch

from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.expressions import Load, Op, inputs_of
from pycompile.inductor.ir.loops import Nest, digits, extent, points
from pycompile.inductor.passes import tiling
from pycompile.inductor.triton import blocks
from pycompile.inductor.triton.grid import arranged
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_PIECE_LENGTH = {False: 8192, True: 128}  # by whether the reduction reads along the parallel axis


def split_reduction(nest: Nest) -> list[Nest]:
    """The nest itself, or else those that reduce its pieces and one that combines their results."""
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
