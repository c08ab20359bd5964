"""The form of a Triton kernel: stores whose values are expressions over two axes, `x` and `r`.

Programs divide `x` among them. `r` is the axis that reductions run over or, in a tiled kernel, a second parallel one.
What one nest stores and another loads is handed on inside the expressions, where a reduction is a `Reduce`.

A kernel that reduces rows may also sum their columns. Each program then loops over a *band* of rows, and stores a
partial sum of each column.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Dot, Op, UpdateOp, UpdateSize, with_loads_replaced
from pycompile.inductor.ir.loops import (
    Nest,
    Store,
    digits,
    extent,
    is_ragged,
    longest,
    points,
    stride_along,
    typical_stride,
)
from pycompile.inductor.passes.tiling import main_read
from pycompile.prims import ops
from pycompile.prims.core import Prim
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_TILE_SIDE = 16
MIN_BANDS = 128  # about one for each multiprocessor
MAX_RUN_LENGTH = 256  # terms that one float32 accumulator may add up

Placement = dict[Symbol, Size]  # the values of a nest's loops, in terms of `x` and `r`


@dataclasses.dataclass(eq=False, repr=False)
class Reduce(Op):
    """A reduction of `term` along `r`."""

    label = "reduce"
    prim: Prim
    term: Op

    def parts(self) -> Sequence[Op | Size]:
        return (self.term,)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return Reduce(self.dtype, self.prim, op(self.term))


@dataclasses.dataclass(eq=False, repr=False)
class BandSum(Op):
    """A sum of `term` along `x`, over the rows of a band."""

    label = "band sum"
    term: Op

    def parts(self) -> Sequence[Op | Size]:
        return (self.term,)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return BandSum(self.dtype, op(self.term))


class Grid(NamedTuple):
    """The axes and the stores of one kernel."""

    x: Symbol
    r: Symbol  # its limit may depend on `x`
    stores: tuple[Store, ...]
    is_tiled: bool
    reads_along_x: bool = False  # whether a reduction's neighbours in memory belong to different results
    band: int = 0  # the rows of each program, if there is a `BandSum`

    def as_nest(self) -> Nest:
        return Nest((self.x, self.r), 0, self.stores)


def dot_in(nest: Nest) -> Dot | None:
    """The matrix product that the nest computes, if any."""
    return next((op for op in nest.ops() if isinstance(op, Dot)), None)


def _values(loops: Sequence[Symbol], flat: Size) -> Placement:
    return dict(zip(loops, digits(flat, [extent(loop) for loop in loops]), strict=True))


def _position(axis: Symbol) -> Size:
    return 0 if extent(axis) == 1 else axis.expr


def _flat(loops: Sequence[Symbol], values: Placement) -> Size:
    return expr.recombine(expr.total(values[loop] * points(loops[at + 1 :]) for at, loop in enumerate(loops)))


def _order_along(nest: Nest, address: Size) -> tuple[Symbol, ...]:
    return tuple(sorted(nest.loops, key=lambda loop: -typical_stride(address, loop)))


def _tile_axes(nest: Nest) -> tuple[list[Symbol], list[Symbol]] | None:
    """The loops that make up `x` and `r`, for a nest that multiplies matrices or reads across what it writes."""
    if dot := dot_in(nest):
        rows = [loop for loop in nest.loops if loop not in dot.right.symbols]
        columns = [loop for loop in nest.loops if loop in dot.right.symbols]
        return rows, columns
    if len(nest.loops) < 2 or hint(extent(nest.loops[-1])) < MIN_TILE_SIDE:
        return None
    *outer, last = nest.loops
    for _, address in nest.loads():
        across = [loop for loop in outer if stride_along(address, loop) == 1 and hint(extent(loop)) >= MIN_TILE_SIDE]
        if across and typical_stride(address, last) > 1:
            return [*[loop for loop in outer if loop != across[0]], across[0]], [last]
    return None


def _axes(nests: Sequence[Nest]) -> tuple[Nest, Sequence[Symbol], Sequence[Symbol]]:
    """The nest that sets the axes, and its loops along each."""
    for nest in sorted(nests, key=_reads_along_x):
        if nest.reduced:
            return nest, nest.parallel, nest.loops[len(nest.parallel) :]
    for nest in nests:
        if tiles := _tile_axes(nest):
            return nest, *tiles
    return nests[0], nests[0].loops, ()


def _reads_along_x(nest: Nest) -> bool:
    if not nest.reduced:
        return False
    read = main_read(nest)
    moving = [loop for loop in _order_along(nest, read) if typical_stride(read, loop)]
    # Where results share what they read, as grouped heads do, only their last loop makes neighbours in a block.
    along = nest.parallel if len(moving) == len(nest.loops) else nest.parallel[-1:]
    return not set(moving).issubset(nest.parallel) and moving[-1] in along


def _are_crosswise(a: Nest, b: Nest) -> bool:
    """Whether one reduces a matrix's rows and the other a matrix's columns. In one kernel, one would not coalesce."""
    read_matrices = all(expr.symbols(main_read(nest)).issuperset(nest.loops) for nest in (a, b))
    return read_matrices and _reads_along_x(a) != _reads_along_x(b)


def piece_length(length: Size, size: Size, piece: Symbol) -> Size:
    """Of one of the pieces of that size into which a length is cut. The last may be shorter."""
    return size if extent(piece) * size == length else expr.minimum(length - piece.expr * size, size)


def _band_of(nest: Nest, x: Symbol, r: Symbol) -> int:
    """If the nest sums the columns of each band of the grid, the rows of a band. Otherwise 0."""
    [store] = nest.stores
    is_sum = store.reduction is ops.sum and store.value.dtype in (torch.float32, torch.float64)
    if not is_sum or nest.reduced != 1 or len(nest.loops) < 3 or not _reads_along_x(nest):
        return 0
    piece, *columns, within = nest.loops
    band = longest(within)
    if not isinstance(band, int) or band > MAX_RUN_LENGTH or hint(extent(piece)) < MIN_BANDS:
        return 0
    wanted = expr.ceildiv(extent(x), band), extent(r), piece_length(extent(x), band, piece)
    return band if (extent(piece), points(columns), extent(within)) == wanted else 0


def _accesses(nest: Nest) -> dict[Buffer, Size]:
    """The buffers that have an element for each of the nest's points, with an address of each."""
    accesses = [*nest.loads(), *[(store.buffer, store.address) for store in nest.stores]]
    return {buffer: address for buffer, address in reversed(accesses) if buffer.meta.numel == points(nest.loops)}


def _in_step(nest: Nest, other: Nest, values: Placement, is_tiled: bool) -> Iterator[Placement]:
    """Placements in which the nest walks a buffer in the order that the other does, which is placed by `values`."""
    theirs = _accesses(other)
    for buffer, address in _accesses(nest).items():
        order = _order_along(nest, address)
        stores_coalesce = is_tiled or order[-1:] == nest.loops[-1:]
        if buffer in theirs and stores_coalesce:
            yield _values(order, _flat(_order_along(other, theirs[buffer]), values))


def _placed_for_consumers(nests: Sequence[Nest], leader: Nest, lead: Placement) -> dict[Nest, Placement]:
    """The leader, and the elementwise nests that lead up to it: each computes an element where the next needs it."""
    placed = {leader: lead}
    for nest in reversed(nests[: nests.index(leader)]):
        consumers = [other for other in placed if nest.writes()[0] in _accesses(other)]
        found = (values for other in consumers for values in _in_step(nest, other, placed[other], is_tiled=False))
        if not nest.reduced and not dot_in(nest) and (placement := next(found, None)):
            placed[nest] = placement
    return placed


def arranged(nests: Sequence[Nest]) -> Grid | None:
    """The nests as one kernel, if each element that one needs from another is computed at the same place."""
    leader, across, along = _axes(nests)
    x = Symbol("x", limit=points(across))
    lead = _values(across, _position(x))
    is_split = any(is_ragged(extent(loop)) for loop in along)
    is_tiled = bool(along) and not leader.reduced
    r = Symbol("r", limit=expr.substitute(extent(along[0]), lead) if is_split else points(along))
    lead |= {along[0]: r.expr} if is_split else _values(along, _position(r))
    in_memory = _order_along(leader, main_read(leader))
    chosen = {leader: lead} if is_split else _placed_for_consumers(nests, leader, lead)

    reads_along_x = _reads_along_x(leader)
    has_rows = leader.reduced and not is_split and not reads_along_x
    bands = {nest: band for nest in nests if has_rows and (band := _band_of(nest, x, r))}
    if len(set(bands.values())) > 1:
        return None

    def placements(nest: Nest) -> Iterator[Placement]:
        reduced, count = nest.loops[len(nest.parallel) :], points(nest.loops)
        if nest in chosen:
            yield chosen[nest]
        if is_split and (nest.loops, nest.reduced) == (leader.loops, leader.reduced):
            yield lead
        elif band := bands.get(nest):
            piece, *columns, within = nest.loops
            yield {piece: x.expr // band, within: x.expr % band} | _values(columns, _position(r))
        elif nest is leader or is_split or dot_in(nest) or any(is_ragged(extent(loop)) for loop in reduced):
            return
        elif reduced and (points(nest.parallel), points(reduced)) == (extent(x), extent(r)):
            if not _are_crosswise(nest, leader):
                yield _values(nest.parallel, _position(x)) | _values(reduced, _position(r))
        elif not reduced and count == extent(x) * extent(r):
            for other, values in chosen.items():
                yield from _in_step(nest, other, values, is_tiled)
            if is_tiled or not _tile_axes(nest):  # a transpose needs tiles, or its loads would not coalesce
                orders = (in_memory, leader.loops) if leader.reduced else (leader.loops, in_memory)
                yield from (_values(nest.loops, _flat(order, lead)) for order in orders)
        elif not reduced and leader.reduced and count == extent(x):
            yield _values(nest.loops, _position(x))

    known: dict[tuple[Buffer, Size], Op] = {}
    for nest in nests:
        written = {buffer for buffer, _ in known}
        for values in placements(nest):
            placed = nest.reindexed((x, r), values)
            handed_on = [known.get(load) for load in placed.loads() if load[0] in written]
            if all(value is not None and not isinstance(value, BandSum) for value in handed_on):
                break
        else:
            return None
        chosen[nest] = values
        [store] = placed.stores
        [value] = with_loads_replaced([store.value], lambda *place: known.get(place))
        if store.reduction:
            value = BandSum(value.dtype, value) if nest in bands else Reduce(value.dtype, store.reduction, value)
        known[store.buffer, store.address] = value
    stores = tuple(Store(buffer, address, value) for (buffer, address), value in known.items())
    return Grid(x, r, stores, is_tiled, reads_along_x, max(bands.values(), default=0))


def scattering(nest: Nest) -> Grid:
    """The grid of a nest whose addresses come from data."""
    x = Symbol("x", limit=points(nest.loops))
    return Grid(x, Symbol("r", limit=1), nest.reindexed((x,), _values(nest.loops, _position(x))).stores, False)
