"""Recasts elementwise nests that read a template's accumulators as its epilogue, which runs on one tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from pycompile.inductor.cpp.templates import microkernels
from pycompile.inductor.cpp.templates.structs import MAX_CALLBACK_ARGUMENTS, MAX_COLUMNS, Stream
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Load, Op, with_loads_replaced
from pycompile.inductor.ir.loops import TILE_PLACE, TILES, Address, Nest, Template, digits, extent, stride_along
from pycompile.inductor.passes import tiling
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint

STRIDE, FIRST_ROW, ROW_STEP, ROWS, FIRST_UNIT, UNITS = (symbol.expr for symbol in TILE_PLACE)


def as_matrix(isa: Host, nest: Nest, template: Template, earlier: Sequence[Nest]) -> tuple[Nest, int] | None:
    """The nest with its loops in the order of the accumulators, and how many of them run over rows.

    None unless it reads just one accumulator, or one element of what `earlier` nests have stored in the same order.
    """
    if template.columns is None or nest.reduced or not nest.loops:
        return None
    acc, (columns, of_batch) = template.results[0], template.columns
    stores = [(store, other) for other in earlier for store in other.stores]
    written = {acc, *[store.buffer for store, _ in stores]}
    scrambled = {store.buffer for store, other in stores if store.address != _position(other.loops)}
    loads = [(buffer, address) for buffer, address in nest.loads() if buffer in written]
    if len({address for _, address in loads}) != 1 or any(buffer in scrambled for buffer, _ in loads):
        return None
    address = loads[0][1]
    loops = sorted(nest.loops, key=lambda loop: -hint(stride_along(address, loop) or 0))
    if address != _position(loops) or expr.product(map(extent, loops)) != acc.meta.numel:
        return None
    if not (cut := _cut_at(nest._replace(loops=tuple(loops)), columns)):
        return None
    unit = math.lcm(_unit(*cut), *[_unit(*_cut_at(other, columns) or cut) for other in earlier])
    panel = math.lcm(*[row.nr for row in microkernels.table(isa)])
    fits = unit and of_batch % unit == 0 and unit <= template.largest_unit and math.lcm(unit, panel) <= MAX_COLUMNS
    arguments = {x for n in (*earlier, nest) for op in n.ops() for x in (*op.symbols, *n.reads(), *n.writes())}
    return cut if fits and len(arguments) < MAX_CALLBACK_ARGUMENTS // 2 else None


def _position(loops: Sequence[Symbol]) -> Size:
    return expr.total(loop.expr * expr.product(map(extent, loops[at + 1 :])) for at, loop in enumerate(loops))


def _cut_at(nest: Nest, columns: Size) -> tuple[Nest, int] | None:
    inner: Size = 1
    for position in reversed(range(len(nest.loops))):
        loop = nest.loops[position]
        if inner * extent(loop) == columns:
            return nest, position
        rest = expr.exact_quotient(columns, inner)
        if rest not in (None, 1) and expr.exact_quotient(extent(loop), rest) is not None:
            return tiling.split(nest, loop, rest), position + 1
        inner = inner * extent(loop)
    return None


def _unit(nest: Nest, row_loops: int) -> int:
    """The columns in one turn of the outermost loop over columns, the only one that tiles divide. 0 if symbolic."""
    unit = expr.product(map(extent, nest.loops[row_loops + 1 :]))
    return unit if isinstance(unit, int) else 0


def _reading_instead(nest: Nest, acc: Buffer, replacement: Op) -> list[Op]:
    """The values that the nest stores, with `replacement` for each load of `acc`."""
    values = [store.value for store in nest.stores]
    return with_loads_replaced(values, lambda buffer, address: replacement if buffer is acc else None)


def on_tile(isa: Host, nests: Sequence[Nest], template: Template) -> tuple[list[Nest], int]:
    """Nests that `as_matrix` gave, over one tile, and the unit of its columns."""
    assert template.columns
    acc, (columns, of_batch) = template.results[0], template.columns
    cuts = [cut for nest in nests if (cut := _cut_at(nest, columns))]
    unit = math.lcm(*[_unit(*cut) for cut in cuts])
    if unit == 1 and of_batch % microkernels.lanes(isa) == 0:
        unit = microkernels.lanes(isa)  # which spares the code for a last, partial vector
    result = []
    for nest, row_loops in cuts:
        inner = nest.loops[row_loops + 1 :]
        per_unit = unit // _unit(nest, row_loops)
        row, column = Symbol("r", limit=ROWS), Symbol("c", limit=UNITS * per_unit)
        in_tile = Load.of(TILES[acc.meta.dtype], row.expr * STRIDE + _position([column, *inner]))
        values = _reading_instead(nest, acc, in_tile)
        stores = tuple(store._replace(value=value) for store, value in zip(nest.stores, values, strict=True))
        index = digits(FIRST_ROW + row.expr * ROW_STEP, [extent(loop) for loop in nest.loops[:row_loops]])
        places = dict(zip(nest.loops, [*index, FIRST_UNIT * per_unit + column.expr], strict=False))
        nest = nest._replace(stores=stores).reindexed([row, column, *inner], places, vector=len(inner) + 1)
        result.append(tiling.renumbered(nest))
    return result, unit


def streams(template: Template) -> tuple[Stream, Stream]:
    """What a template may prefetch: the first tensor that it stores row by row, and the first that it loads so."""
    assert template.columns
    epilogue = template.epilogue
    nests, unit = (epilogue.kernel.nests, epilogue.unit) if epilogue else ((), 1)
    stores = [(store.buffer, store.address) for nest in nests for store in nest.stores]
    if not (epilogue and epilogue.replaces_accumulators):
        stores.append((template.results[0], FIRST_ROW * template.columns[0] + FIRST_UNIT * unit))
    written = {buffer for buffer, _ in stores}
    loads = [(buffer, address) for nest in nests for buffer, address in nest.loads() if buffer not in written]
    return _first_stream(stores, unit), _first_stream(loads, unit)


def _first_stream(accesses: Iterable[tuple[Buffer, Size]], unit: int) -> Stream:
    _, first_row, _, _, first_unit, _ = TILE_PLACE
    for buffer, address in accesses:
        parts = expr.split(address, lambda atom: expr.is_index(atom) or not atom.symbols.isdisjoint(TILE_PLACE))
        if parts.get((first_unit,)) == unit and (first_row,) in parts:
            itemsize = buffer.meta.dtype.itemsize
            start = Address(buffer, parts.get((), 0))
            return Stream(data=start, row_bytes=parts[first_row,] * itemsize, element_bytes=itemsize)
    return Stream()
