"""Puts the loops of one nest into a good shape: split, ordered, merged, with one of them chosen for vector lanes."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Load
from pycompile.inductor.ir.loops import Nest, Store, digits, extent, is_ragged, points, stride_along, typical_stride
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Size, Symbol, hint

MIN_VECTOR_LOOP = 8
# Reductions longer than these are done in blocks, for the cache and to give every thread something to do. That goes
# by the example's sizes, so accuracy does not rest on it: the printers keep a sum of any length accurate.
MAX_ROW_LENGTH, ROW_BLOCK = 65536, 4096
MAX_COLUMN_LENGTH, COLUMN_BLOCK = 64, 32
MIN_PARALLEL_ROWS = 8


def renumbered(nest: Nest) -> Nest:
    """Names the loops by position, so that nests with equal loops have equal symbols."""
    values: dict[Symbol, Size] = {}
    loops = []
    for position, loop in enumerate(nest.loops):
        loops.append(Symbol(f"j{position}", limit=expr.substitute(extent(loop), values)))
        values[loop] = loops[-1].expr
    return nest if tuple(loops) == nest.loops else nest.reindexed(loops, values)


def simplified(nest: Nest) -> Nest:
    return _merged(_ordered(_without_divisions(nest)))


def normalised(nest: Nest) -> list[Nest]:
    """One nest, or several where a long reduction is done in blocks."""
    nest = _with_vector_loop(simplified(nest))
    blocks = _in_blocks(nest)
    return [renumbered(nest)] if blocks is None else [renumbered(blocks[0]), *normalised(blocks[1])]


def split(nest: Nest, loop: Symbol, inner: Size) -> Nest:
    position = nest.loops.index(loop)
    high, low = Symbol(f"{loop.name}h", limit=extent(loop) // inner), Symbol(f"{loop.name}l", limit=inner)
    loops = (*nest.loops[:position], high, low, *nest.loops[position + 1 :])
    reduced = nest.reduced + (loop not in nest.parallel)
    return nest.reindexed(loops, {loop: high.expr * inner + low.expr}, reduced=reduced)


def _without_divisions(nest: Nest) -> Nest:
    """A loop whose index is divided by a factor of its extent is really two loops."""
    for address in nest.addresses():
        for atom in expr.atoms_in(address):
            if isinstance(atom, Apply) and atom.function in ("floordiv", "mod"):
                for loop in nest.loops:
                    step = stride_along(atom.left, loop)
                    inner = expr.exact_quotient(atom.right, step) if step else None
                    if inner and hint(inner) > 1 and expr.exact_quotient(extent(loop), inner) not in (None, 1):
                        return _without_divisions(split(nest, loop, inner))
    return nest


def main_read(nest: Nest) -> Size:
    def reach(address: Size) -> int:
        return hint(points(loop for loop in nest.loops if loop in expr.symbols(address)))

    return max((address for _, address in nest.loads()), key=reach, default=0)


def _ordered(nest: Nest) -> Nest:
    """Parallel loops follow what is written, and reduced ones what is read."""
    written, read = nest.stores[0].address, main_read(nest)
    parallel = sorted(nest.parallel, key=lambda loop: -typical_stride(written, loop))
    reduced = sorted(nest.loops[len(parallel) :], key=lambda loop: -(typical_stride(read, loop) or float("inf")))
    return nest._replace(loops=(*parallel, *reduced))


def _merged(nest: Nest) -> Nest:
    addresses = nest.addresses()
    for position, (outer, inner) in enumerate(zip(nest.loops, nest.loops[1:], strict=False)):
        steps = [(stride_along(address, outer), stride_along(address, inner)) for address in addresses]
        if position + 1 != len(nest.parallel) and all(b is not None and a == b * extent(inner) for a, b in steps):
            both = Symbol(outer.name, limit=extent(outer) * extent(inner))
            loops = (*nest.loops[:position], both, *nest.loops[position + 2 :])
            reduced = nest.reduced - (outer not in nest.parallel)
            return _merged(nest.reindexed(loops, {outer: 0, inner: both.expr}, reduced=reduced))
    return nest


def _with_vector_loop(nest: Nest) -> Nest:
    """The innermost parallel loop or the innermost reduced one, whichever reads more nearly in sequence."""
    read, last = main_read(nest), len(nest.loops) - 1

    def awkwardness(position: int) -> tuple[bool, int, float, bool]:
        loop = nest.loops[position]
        gathers = sum(typical_stride(address, loop) > 1 for _, address in nest.loads())
        length = hint(extent(loop))
        return length < 4, gathers, typical_stride(read, loop) or float("inf"), length < MIN_VECTOR_LOOP

    candidates = [position for position in (last, len(nest.parallel) - 1) if position >= 0]
    vector = min(candidates, key=awkwardness, default=None)
    if not nest.reduced and last > 0 and hint(extent(nest.loops[last])) < 4 <= hint(extent(nest.loops[last - 1])) // 4:
        # Lanes that are mostly idle are worse than lanes that store apart.
        return nest._replace(loops=(*nest.loops[:-2], nest.loops[-1], nest.loops[-2]), vector=last)
    return nest._replace(vector=vector)


def _block_length(length: Size, wanted: int) -> int:
    """A divisor of the length near `wanted` if there is one, because equal blocks can fuse with their producers."""
    if isinstance(length, int):
        divisors = [n for n in range(wanted // 4, 2 * wanted + 1) if n and length % n == 0 and n < length]
        return min(divisors, key=lambda n: (wanted >= ROW_BLOCK and n % 16 != 0, abs(n - wanted)), default=wanted)
    return wanted


def _in_blocks(nest: Nest) -> tuple[Nest, Nest] | None:
    """Splits a long reduction into partial results and their total."""
    parallel, reduced = nest.parallel, nest.loops[len(nest.parallel) :]
    if not reduced or nest.vector is None:
        return None
    length, along_rows = hint(points(reduced)), nest.vector >= len(parallel)
    few_rows = hint(points(parallel)) < MIN_PARALLEL_ROWS
    if length <= (MAX_COLUMN_LENGTH if not along_rows else 4 * ROW_BLOCK if few_rows else MAX_ROW_LENGTH):
        return None
    outer, within = reduced[0], hint(points(reduced[1:]))
    wanted = (ROW_BLOCK if along_rows else COLUMN_BLOCK) // within
    size = _block_length(extent(outer), wanted) if wanted > 1 else 1
    count = expr.ceildiv(extent(outer), size)
    block = Symbol("block", limit=count)
    rest = size if count * size == extent(outer) else expr.minimum(extent(outer) - block.expr * size, size)
    inner = [Symbol("within", limit=rest)] if size > 1 else []
    place = len(parallel) if along_rows else nest.vector
    outer_loops = (*parallel[:place], block, *parallel[place:])

    loops = (*outer_loops, *inner, *reduced[1:])
    first, total = with_partial_results(nest, outer_loops, block)
    place_in_block = {outer: block.expr * size + (inner[0].expr if inner else 0)}
    vector = len(loops) - 1 if along_rows else place + 1
    return first.reindexed(loops, place_in_block, reduced=len(loops) - len(outer_loops), vector=vector), total


def with_partial_results(nest: Nest, loops: Sequence[Symbol], piece: Symbol) -> tuple[Nest, Nest]:
    """The reduction, stored by `loops` but yet to be reindexed to them, and the nest that combines its pieces."""
    [store] = nest.stores
    partial = Buffer(store.buffer.meta.like(map(extent, loops), store.value.dtype))
    address = partial.address([loop.expr for loop in loops])
    total = store._replace(value=Load.of(partial, address))
    first = nest._replace(stores=(Store(partial, address, store.value, store.reduction),))
    return first, Nest((*nest.parallel, piece), 1, (total,), origins=nest.origins)


def leading_loops(nest: Nest) -> Sequence[Symbol]:
    """The parallel loops outside the vector loop."""
    return nest.parallel[: nest.vector]


def in_rows(nest: Nest, row: Symbol) -> Nest | None:
    """The part of the nest that belongs to one of `row`'s equal shares, if it divides into them."""
    remaining, taken = extent(row), 0
    parallel = nest.parallel
    while taken < len(parallel) and expr.exact_quotient(points(parallel[:taken]), remaining) is None:
        taken += 1
    inner = expr.exact_quotient(points(parallel[:taken]), remaining)
    if inner is None or any(is_ragged(extent(loop)) for loop in parallel[:taken]):
        return None
    takes_vector = nest.vector is not None and nest.vector < taken
    if (
        takes_vector
        and inner != 1
        and (hint(inner) < MIN_VECTOR_LOOP or expr.exact_quotient(extent(parallel[taken - 1]), inner) is None)
    ):
        return None
    if takes_vector and inner == 1 and nest.reduced:
        return None
    within = [Symbol("within", limit=inner)] if inner != 1 else []
    flat = (row.expr if remaining != 1 else 0) * inner + (within[0].expr if within else 0)
    values = dict(zip(parallel, digits(flat, [extent(loop) for loop in parallel[:taken]]), strict=False))
    kept = [Symbol(loop.name, limit=expr.substitute(extent(loop), values)) for loop in nest.loops[taken:]]
    values |= {old: new.expr for old, new in zip(nest.loops[taken:], kept, strict=True)}
    vector = None if nest.vector is None else 0 if takes_vector else nest.vector - taken + len(within)
    return renumbered(nest.reindexed([*within, *kept], values, vector=vector if within or kept else None))
