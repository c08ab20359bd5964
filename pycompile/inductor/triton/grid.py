"""The form of a Triton kernel: stores whose values are expressions over two axes, `x` and `r`.

Programs divide `x` among them. `r` is the axis that reductions run over or, in a tiled kernel, a second parallel one.
What one nest stores and another loads is handed on inside the expressions, where a reduction is the operation
"reduce" (name, value), and a matrix product the operation "dot" (left, right, left's depth, right's depth, tile).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pycompile.inductor.ir.loops import (
    Buffer,
    Nest,
    Op,
    Store,
    digits,
    extent,
    is_ragged,
    points,
    rewritten,
    stride_along,
    typical_stride,
)
from pycompile.inductor.passes.tiling import main_read
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

MIN_TILE_SIDE = 16


class Grid(NamedTuple):
    x: Symbol
    r: Symbol  # its limit may depend on `x`
    stores: tuple[Store, ...]
    is_tiled: bool
    reads_along_x: bool = False  # whether a reduction's neighbours in memory belong to different results

    def as_nest(self) -> Nest:
        return Nest((self.x, self.r), 0, self.stores)


def _values(loops: Sequence[Symbol], flat: Size) -> dict[Symbol, Size]:
    return dict(zip(loops, digits(flat, [extent(loop) for loop in loops]), strict=True))


def _position(axis: Symbol) -> Size:
    return 0 if extent(axis) == 1 else axis.expr


def _flat(loops: Sequence[Symbol], values: dict[Symbol, Size]) -> Size:
    return expr.recombine(expr.total(values[loop] * points(loops[at + 1 :]) for at, loop in enumerate(loops)))


def _tile_axes(nest: Nest) -> tuple[list[Symbol], list[Symbol]] | None:
    """The loops that make up `x` and `r`, for a nest that multiplies matrices or reads across what it writes."""
    for dot in (op for op in nest.ops() if op.name == "dot"):
        return tuple([loop for loop in nest.loops if loop in side.symbols] for side in dot.args[:2])  # type: ignore[return-value]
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
    for nest in nests:
        if nest.reduced:
            return nest, nest.parallel, nest.loops[len(nest.parallel) :]
    for nest in nests:
        if tiles := _tile_axes(nest):
            return nest, *tiles
    return nests[0], nests[0].loops, ()


def arranged(nests: Sequence[Nest]) -> Grid | None:
    """None unless each element that a nest needs from another is computed at the same place of the grid."""
    leader, across, along = _axes(nests)
    x = Symbol("x", limit=points(across))
    lead = _values(across, _position(x))
    is_split = any(is_ragged(extent(loop)) for loop in along)
    r = Symbol("r", limit=expr.substitute(extent(along[0]), lead) if is_split else points(along))
    lead |= {along[0]: r.expr} if is_split else _values(along, _position(r))
    read = main_read(leader)
    in_memory = sorted(leader.loops, key=lambda loop: -typical_stride(read, loop))

    def placements(nest: Nest) -> Iterator[dict[Symbol, Size]]:
        reduced, count = nest.loops[len(nest.parallel) :], points(nest.loops)
        if nest is leader:
            yield lead
        elif is_split or any(op.name == "dot" for op in nest.ops()) or any(is_ragged(extent(loop)) for loop in reduced):
            return
        elif reduced and (points(nest.parallel), points(reduced)) == (extent(x), extent(r)):
            yield _values(nest.parallel, _position(x)) | _values(reduced, _position(r))
        elif not reduced and count == extent(x) * extent(r):
            orders = (in_memory, leader.loops) if leader.reduced else (leader.loops, in_memory)
            yield from (_values(nest.loops, _flat(order, lead)) for order in orders)
        elif not reduced and leader.reduced and count == extent(x):
            yield _values(nest.loops, _position(x))

    known: dict[tuple[Buffer, Size], Op] = {}
    for nest in nests:
        written = {buffer for buffer, _ in known}
        for values in placements(nest):
            placed = nest.reindexed((x, r), values)
            if all(load in known for load in placed.loads() if load[0] in written):
                break
        else:
            return None
        [store] = placed.stores
        [value] = rewritten([store.value], lambda op: known.get(op.args) if op.name == "load" else None)
        known[store.buffer, store.address] = (
            Op("reduce", value.dtype, store.reduction, value) if store.reduction else value
        )
    stores = tuple(Store(buffer, address, value) for (buffer, address), value in known.items())
    reads_along_x = bool(leader.reduced and across and in_memory[-1] in across and typical_stride(read, in_memory[-1]))
    return Grid(x, r, stores, bool(along) and not leader.reduced, reads_along_x)


def scattering(nest: Nest) -> Grid:
    """For a nest whose addresses come from data."""
    x = Symbol("x", limit=points(nest.loops))
    return Grid(x, Symbol("r", limit=1), nest.reindexed((x,), _values(nest.loops, _position(x))).stores, False)
