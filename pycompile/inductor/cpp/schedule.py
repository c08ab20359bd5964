"""Which loop nests share a C++ kernel.

The nests of a kernel are cut into the same number of rows, and run one after another within each row. That is allowed
when a nest reads only its own row of what the others write; the row is then still in the cache, and a buffer that
nothing else needs shrinks to one row of scratch. Elementwise nests that read a template's sums become its epilogue.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Load, Op, with_loads_replaced
from pycompile.inductor.ir.loops import Epilogue, Kernel, Nest, Step, Store, Template, extent, points
from pycompile.inductor.passes import tiling
from pycompile.inductor.passes.fusion import Group, Schedule
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

SMALL_NEST = 4096  # iterations: too few for threads or the cache to matter
PARALLEL_THRESHOLD = 32  # rows, for threads to get nearly equal parts


class Rows(NamedTuple):
    """How a group is arranged, unless its nests have the same loops and so can become one."""

    row: Symbol
    nests: list[Nest]  # cut to one row


def _rows_of(group: Group) -> Rows | None:
    return group.arrangement if isinstance(group.arrangement, Rows) else None


def _join(isa: Host, group: Group, nest: Nest) -> Nest | None:
    if isinstance(group.whole, Template):
        from pycompile.inductor.cpp.templates import epilogue  # late, like all of the templates

        cut = epilogue.as_matrix(isa, nest, group.whole, group.nests)
        return cut[0] if cut else None
    if group.whole:
        return None
    cut_so_far = _rows_of(group)
    if cut_so_far is None and _can_merge(group.nests, nest):
        return nest
    for count in _row_counts(group, nest):
        row = Symbol("row", limit=count)
        is_cut = cut_so_far and cut_so_far.row == row
        earlier = cut_so_far.nests if cut_so_far and is_cut else [tiling.in_rows(other, row) for other in group.nests]
        rows = [part for part in (*earlier, tiling.in_rows(nest, row)) if part is not None]
        if len(rows) > len(group.nests) and _stays_within_rows(rows, row):
            group.arrangement = Rows(row, rows)
            return nest
    return None


def _finish(isa: Host, groups: Sequence[Group]) -> Step:
    [group] = groups
    private = group.private
    if not isinstance(group.whole, Template) or not group.nests:
        return group.whole or _kernel(group, private)
    from pycompile.inductor.cpp.templates import epilogue

    nests, unit = epilogue.on_tile(isa, group.nests, group.whole)
    kernel = Kernel(None, _merged(nests, private), None)
    return group.whole._replace(epilogue=Epilogue(kernel, unit, group.whole.results[0] in private))


def _natural_rows(nest: Nest) -> Size | None:
    """None for a single run of elements, which can be cut anywhere."""
    leading = tiling.leading_loops(nest)
    return points(leading) if leading or nest.reduced or not nest.loops else None


def _row_counts(group: Group, nest: Nest) -> Iterator[Size]:
    """The numbers of rows worth trying, finest first."""
    nests = [*group.nests, nest]
    naturals = [_natural_rows(member) for member in nests]
    rows = _rows_of(group)
    finest: Size = 0
    for count in (*naturals, extent(rows.row) if rows else None):
        finest = finest if count is None else count if finest == 0 else expr.gcd(finest, count)
    lengths = [points(member.loops) for member, count in zip(nests, naturals, strict=True) if count is None]
    if finest == 0:  # runs of different lengths, such as a vector and the parts of it
        finest = 1
    for length in lengths:
        finest = expr.gcd(finest, length)
    leading = tiling.leading_loops(nest)
    coarser = [expr.gcd(finest, points(leading[:stop])) for stop in reversed(range(len(leading)))]
    large = [count for member, count in zip(nests, naturals, strict=True) if hint(points(member.loops)) > SMALL_NEST]
    needed = max((min(hint(count or tiling.MIN_PARALLEL_ROWS), tiling.MIN_PARALLEL_ROWS) for count in large), default=1)
    return (count for count in dict.fromkeys([finest, *coarser]) if hint(count) >= needed)


@functools.lru_cache(maxsize=4096)  # a group asks again about all its addresses whenever a nest joins
def _within_row(numel: Size, address: Size, row: Symbol) -> Size | None:
    """The address in a buffer of `numel` elements, counted from the start of the row, if it lies in that row."""
    if extent(row) == 1:
        return address
    length = expr.exact_quotient(numel, extent(row))
    if length is None:
        return None
    inner = address - row.expr * length
    return inner if expr.known_le(0, inner) and expr.known_le(inner + 1, length) else None


def _stays_within_rows(nests: Sequence[Nest], row: Symbol) -> bool:
    written = {store.buffer for nest in nests for store in nest.stores}
    reads = [(buffer, address) for nest in nests for buffer, address in nest.loads() if buffer in written]
    passed = {buffer for buffer, _ in reads}
    writes = [(store.buffer, store.address) for nest in nests for store in nest.stores if store.buffer in passed]
    return all(_within_row(buffer.meta.numel, address, row) is not None for buffer, address in (*reads, *writes))


def _can_merge(earlier: Sequence[Nest], nest: Nest) -> bool:
    """Whether one pass over the loops can do it all, with values handed on in registers."""
    stores = [store for other in earlier for store in other.stores]
    times_written = Counter(store.buffer for store in stores)
    forwarded = {(s.buffer, s.address) for s in stores if not s.reduction and times_written[s.buffer] == 1}
    return (
        all((other.loops, other.vector) == (nest.loops, nest.vector) for other in earlier)
        and len({member.reduced for member in (*earlier, nest)} - {0}) <= 1
        and all(load in forwarded for load in nest.loads() if load[0] in times_written)
    )


def _merge(first: Nest, second: Nest) -> Nest:
    known = {(store.buffer, store.address): store.value for store in first.stores}
    values = with_loads_replaced([store.value for store in second.stores], lambda *place: known.get(place))
    stores = [store._replace(value=value) for store, value in zip(second.stores, values, strict=True)]
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return first._replace(reduced=max(first.reduced, second.reduced), stores=(*first.stores, *stores), origins=origins)


def _merged(members: Sequence[Nest], private: set[Buffer]) -> tuple[Nest, ...]:
    nests: list[Nest] = []
    for nest in members:
        if nests and _can_merge(nests[-1:], nest):
            nest = _merge(nests.pop(), nest)
        nests.append(nest)
    read = {buffer for nest in nests for buffer in nest.reads()}
    return tuple(
        nest._replace(stores=tuple(s for s in nest.stores if s.buffer in read or s.buffer not in private))
        for nest in nests
    )


def _kernel(group: Group, private: set[Buffer]) -> Kernel:
    rows = _rows_of(group)
    if rows is None:
        return _alone(_merged(group.nests, private)[0])
    row = rows.row
    nests = _merged(rows.nests, private)
    scratch = {
        buffer: Buffer(buffer.meta.like([buffer.meta.numel // extent(row)]))
        for buffer in dict.fromkeys(store.buffer for nest in nests for store in nest.stores)
        if buffer in private
    }

    def place(buffer: Buffer, address: Size) -> tuple[Buffer, Size]:
        inner = _within_row(buffer.meta.numel, address, row) if buffer in scratch else None
        return (buffer, address) if inner is None else (scratch[buffer], inner)

    def load(buffer: Buffer, address: Size) -> Op | None:
        return Load.of(*place(buffer, address)) if buffer in scratch else None

    def localised(nest: Nest) -> Nest:
        values = with_loads_replaced([store.value for store in nest.stores], load)
        stores = [Store(*place(s.buffer, s.address), v, s.reduction) for s, v in zip(nest.stores, values, strict=True)]
        return nest._replace(stores=tuple(stores))

    return Kernel(row, tuple(localised(nest) for nest in nests if nest.stores), row, tuple(scratch.values()))


def _alone(nest: Nest) -> Kernel:
    """Threads share the outermost loops that give enough pieces, or else the longest parallel one."""
    leading = tiling.leading_loops(nest)
    for stop in range(2, len(leading) + 1):
        row = Symbol("row", limit=points(leading[:stop]))
        if hint(points(leading[:1])) < PARALLEL_THRESHOLD <= hint(extent(row)) and (part := tiling.in_rows(nest, row)):
            return Kernel(row, (part,), row)
    if leading and hint(points(leading[:1])) >= PARALLEL_THRESHOLD:
        return Kernel(None, (nest,), leading[0])
    pieces = {loop: hint(extent(loop)) // (1 if loop in leading else 64) for loop in nest.parallel}
    return Kernel(None, (nest,), max(pieces, key=pieces.__getitem__, default=None))


def schedule(isa: Host) -> Schedule:
    return Schedule(
        lambda nest, _: tiling.normalised(nest), functools.partial(_join, isa), functools.partial(_finish, isa)
    )
