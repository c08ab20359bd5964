"""The step that launches a printed kernel, with what its machine code may assume and what it may overwrite."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from pycompile.graph import TensorMeta
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.expressions import Load, Op, loads_in, lookups_in
from pycompile.inductor.ir.loops import GridLaunch, Store, extent, points
from pycompile.inductor.triton import blocks
from pycompile.inductor.triton.grid import Grid, dot_in
from pycompile.inductor.triton.module import Printed
from pycompile.runtime.gpu import triton_kernels
from pycompile.runtime.gpu.triton_kernels import MAX_ARGUMENTS, WARP_SIZE, Blocks, TritonKernel, Variant
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

VECTOR_BYTES = 16  # of the widest load
INTERPRETED_BLOCK = 1 << 16  # elements


def grid_launch(
    printed: Printed, grids: Sequence[Grid], choices: Sequence[Blocks], programs: Callable[[Blocks], Size]
) -> GridLaunch:
    """The launch of a kernel that computes the grids side by side. `programs` gives their number for any blocks."""
    coarser = tuple(_coarser(choices[0])) if printed.buffers[0].meta.device.type == "cpu" else ()
    areas = [points([grid.x]) * points([grid.r]) for grid in grids]
    return kernel_launch(
        printed._replace(magnitudes=[*areas, *printed.magnitudes]),
        choices,
        counts=tuple(map(programs, (*choices, *coarser))),
        ops=[op for grid in grids for op in grid.as_nest().ops()],
        stores=[store for grid in grids for store in grid.stores],
        coarser=coarser,
        pairs=[pair for grid in grids for pair in _in_place_pairs(grid, choices)],
    )


def kernel_launch(
    printed: Printed,
    choices: Sequence[Blocks],
    counts: tuple[Size, ...],
    ops: Sequence[Op],
    stores: Sequence[Store],
    coarser: tuple[Blocks, ...] = (),
    pairs: Sequence[tuple[Buffer, Buffer]] = (),
) -> GridLaunch:
    """The launch of a kernel that evaluates those expressions and stores, with a count of programs for each block."""
    buffers = tuple(printed.buffers)
    assert len(buffers) + len(printed.sizes) <= MAX_ARGUMENTS
    for buffer in buffers:
        if buffer.kind is BufferKind.TEMPORARY:
            buffer.kind = BufferKind.FRESH  # torch's allocator knows about streams
    reaches = [layout.last_offset(x.meta) * (2 if x.meta.dtype.is_complex else 1) for x in buffers]
    largest_index = functools.reduce(expr.maximum, [*reaches, *printed.magnitudes])

    [device] = {buffer.meta.device for buffer in buffers}  # the driver would not notice an address on another
    multiples = _size_multiples(buffers, printed.sizes)
    is_aligned = all(size.hint % multiple == 0 for size, multiple in multiples.items())
    kernel = TritonKernel(
        printed.source,
        dtypes=tuple(buffer.meta.dtype.to_real() for buffer in buffers),
        multiples=(*map(_address_multiple, buffers), *multiples.values()),
        choices=tuple(choices),
        device=device,
        likely=Variant(is_aligned, hint(largest_index) >= triton_kernels.NARROW_INDICES),
        example=tuple(map(hint, counts)),
        coarser=coarser,
    )

    loads = [op for op in ops if isinstance(op, Load)]
    accesses = Counter([load.buffer for load in loads] + [store.buffer for store in stores])
    return GridLaunch(
        kernel,
        buffers,
        sizes=tuple(size.expr for size in printed.sizes),
        programs=counts,
        largest_index=largest_index,
        loaded=tuple(dict.fromkeys([*[x.buffer for x in loads], *[x.buffer for x in stores if x.accumulates]])),
        stored=tuple(dict.fromkeys(store.buffer for store in stores)),
        in_place=frozenset(pair for pair in pairs if accesses[pair[0]] == accesses[pair[1]] == 1),
        may_fail=device.type == "cpu" and any(op.may_fail for op in ops),
    )


def _coarser(first: Blocks) -> Iterator[Blocks]:
    while first.height * first.width < INTERPRETED_BLOCK:
        first = first._replace(height=min(4 * first.height, INTERPRETED_BLOCK // first.width))
        yield first


def _address_multiple(buffer: Buffer) -> int:
    """A tensor that is smaller than a vector gains nothing from alignment, and is often a slice that lacks it."""
    is_tiny = expr.known_le(buffer.meta.numel * buffer.meta.dtype.itemsize, VECTOR_BYTES - 1)
    return 1 if is_tiny else VECTOR_BYTES


def _size_multiples(buffers: Sequence[Buffer], sizes: Sequence[Symbol]) -> dict[Symbol, int]:
    """What each size must be a multiple of, for the rows of the largest buffers to consist of whole vectors.

    Nothing is asked of other sizes, such as that of a batch, so they never cost a kernel its vectors.
    """
    multiples = dict.fromkeys(sizes, 1)
    most = max(hint(buffer.meta.numel) for buffer in buffers)
    rows = [_row_of(buffer.meta) for buffer in buffers if sizes and 2 * hint(buffer.meta.numel) > most]
    for pitch, length in sorted(rows, key=lambda row: len(expr.symbols(row[0]))):
        symbols = [size for size in sizes if size in expr.symbols(pitch)]
        symbols.sort(key=lambda size: (multiples[size] == 1, size.hint % length != 0, -size.hint))
        for chosen in ([], *[[symbol] for symbol in symbols], symbols):
            if expr.exact_quotient(expr.substitute(pitch, {x: x.expr * length for x in chosen}), length) is not None:
                multiples |= {symbol: max(multiples[symbol], length) for symbol in chosen}
                break
    return multiples


def _row_of(meta: TensorMeta) -> tuple[Size, int]:
    """The shortest distance between rows that may consist of whole vectors, and the length of a vector."""
    length = min(VECTOR_BYTES // meta.dtype.itemsize, GPU_VECTOR_LENGTH)
    steps = sorted(
        (step for size, step in zip(meta.shape, meta.strides, strict=True) if size != 1 and step != 0), key=hint
    )
    return next((step for step in steps if not isinstance(step, int) or step % length == 0), meta.numel), length


def _in_place_pairs(grid: Grid, choices: Sequence[Blocks]) -> Iterator[tuple[Buffer, Buffer]]:
    """Each stored buffer, with each that it is computed from element by element and may share its memory with.

    A load that also feeds other stores must not run again after this one: in a later loop over the row, or in another
    warp, as it does where a block has fewer elements than threads.
    """
    if dot_in(grid.as_nest()):
        return
    fed = [set(loads_in([store.value, *lookups_in(store.address)])) for store in grid.stores]
    consumers = Counter(load for loads in fed for load in loads)
    has_no_twins = all(x.warps == 1 or x.height * x.width >= x.warps * WARP_SIZE for x in choices)
    loads_once = has_no_twins and (grid.is_tiled or blocks.is_persistent(grid))

    def fills_block(store: Store) -> bool:
        return all(extent(axis) == 1 or axis in expr.symbols(store.address) for axis in (grid.x, grid.r))

    for store, loads in zip(grid.stores, fed, strict=True):
        if not store.accumulates and not lookups_in(store.address):
            for load in loads:
                if load.address == store.address and (consumers[load] == 1 or (loads_once and fills_block(store))):
                    yield store.buffer, load.buffer
