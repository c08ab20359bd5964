"""Loops as data: what each element of a buffer is, as an expression of the loop indices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict, Unpack

import torch

from pycompile.graph import Origin, TensorMeta, map_leaves
from pycompile.graph.assumptions import check_size, symbols_in
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.expressions import IndexValue, Load, Op, loads_in, lookups_in, position_of, substituted, walk
from pycompile.prims.core import Prim
from pycompile.records import NamedTuple, Record
from pycompile.runtime.gpu.triton_kernels import TritonKernel
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Atom, Size, Symbol
from pycompile.symbolic.scope import depends_on_data


class Store(NamedTuple):
    """An assignment to an element of a buffer."""

    buffer: Buffer
    address: Size
    value: Op
    reduction: Prim | None = None  # over the reduced loops
    accumulates: bool = False  # whether it adds to what is there


class LoopRoles(TypedDict, total=False):
    """The fields of a `Nest` that refer to its loops by position."""

    reduced: int
    vector: int | None


class Nest(NamedTuple):
    """Nested loops, outermost first. The last `reduced` of them are those that the reductions run over."""

    loops: tuple[Symbol, ...]
    reduced: int
    stores: tuple[Store, ...]
    vector: int | None = None  # which loop runs in vector lanes
    origins: tuple[Origin, ...] = ()

    @property
    def parallel(self) -> tuple[Symbol, ...]:
        return self.loops[: len(self.loops) - self.reduced]

    def ops(self) -> Sequence[Op]:
        return _ops_of(tuple([(store.address, store.value) for store in self.stores]))

    def loads(self) -> list[tuple[Buffer, Size]]:
        return [(op.buffer, op.address) for op in self.ops() if isinstance(op, Load)]

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for buffer, _ in self.loads()))

    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    def addresses(self) -> list[Size]:
        """Every expression of the loop indices."""
        read = [position_of(op) for op in self.ops() if isinstance(op, (Load, IndexValue))]
        return read + [store.address for store in self.stores]

    def reindexed(self, loops: Sequence[Symbol], values: Mapping[Symbol, Size], **changes: Unpack[LoopRoles]) -> Nest:
        new_values = substituted([store.value for store in self.stores], values)
        stores = tuple(
            store._replace(address=expr.recombine(expr.substitute(store.address, values)), value=value)
            for store, value in zip(self.stores, new_values, strict=True)
        )
        return self._replace(loops=tuple(loops), stores=stores, **changes)


@functools.lru_cache(maxsize=64)  # fusion asks about the same few nests again and again
def _ops_of(assignments: tuple[tuple[Size, Op], ...]) -> Sequence[Op]:
    return walk(op for address, value in assignments for op in (*lookups_in(address), value))


def extent(loop: Symbol) -> Size:
    assert loop.limit is not None
    return loop.limit


def points(loops: Iterable[Symbol]) -> Size:
    """How many iterations there are, at most: a last block may be shorter than the others."""
    return expr.product(map(longest, loops))


def longest(loop: Symbol) -> Size:
    """A ragged extent is the minimum of what is left and of a whole block."""
    atom = expr.as_atom(limit := extent(loop))
    if not is_ragged(limit):
        return limit
    return atom.right if isinstance(atom, expr.Apply) and atom.function == "min" else int(expr.bounds(limit)[1])


def is_ragged(size: Size) -> bool:
    return any(symbol.limit is not None for symbol in expr.symbols(size))


def new_axes(shape: Iterable[Size], prefix: str) -> tuple[list[Symbol], list[Size]]:
    """The loops over a shape, and the index that they make. A dimension of size 1 needs no loop."""
    axes = [None if size == 1 else _axis(prefix, dim, size) for dim, size in enumerate(shape)]
    return [axis for axis in axes if axis], [axis.expr if axis else 0 for axis in axes]


@functools.lru_cache(maxsize=256)
def _axis(prefix: str, dim: int, size: Size) -> Symbol:
    return Symbol(f"{prefix}{dim}", limit=size)


def digits(flat: Size, shape: Sequence[Size]) -> list[Size]:
    """The index of the `flat`-th element in row-major order."""
    index: list[Size] = []
    for dim, size in enumerate(shape):
        above = flat // expr.product(shape[dim + 1 :])
        index.append(0 if size == 1 else above % size if expr.product(shape[:dim]) != 1 else above)
    return index


@functools.lru_cache(maxsize=256)
def stride_along(address: Size, loop: Symbol) -> Size | None:
    """How far one step of the loop moves the address, if that is always the same."""
    parts = expr.split(address, lambda atom: loop in atom.symbols)
    return parts.get((loop,), 0) if parts.keys() <= {(), (loop,)} else None


@functools.lru_cache(maxsize=256)
def typical_stride(address: Size, loop: Symbol) -> float:
    """A guess that looks through divisions and bounds. 0 if the loop does not move the address."""
    steps = [
        abs(expr.hint(step)) * (1 if atoms == (loop,) else _slope(atoms[0], loop))
        for atoms, step in expr.split(address, lambda atom: loop in atom.symbols).items()
        if atoms and not lookups_in(step)
    ]
    return min(steps, default=0)


@functools.lru_cache(maxsize=256)  # a lookup's walk meets those nested in it, which each walk theirs
def _slope(atom: Atom, loop: Symbol) -> float:
    if isinstance(atom, expr.Apply):
        return max(typical_stride(atom.left, loop), 1)
    return min((typical_stride(load.address, loop) for load in loads_in(lookups_in(atom.expr))), default=1)


class Kernel(NamedTuple):
    """Nests that run one after another within each row, or a single nest. Threads divide up the loop `shared`."""

    row: Symbol | None
    nests: tuple[Nest, ...]
    shared: Symbol | None
    scratch: tuple[Buffer, ...] = ()  # each thread has its own, one row long

    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for nest in self.nests for origin in nest.origins))

    def kernels(self) -> list[Kernel]:
        return [self]

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer, _ in nest.loads()))

    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for nest in self.nests for store in nest.stores))


class Strided(NamedTuple):
    """A tensor that lies in a buffer."""

    buffer: Buffer
    meta: TensorMeta


class Call(NamedTuple):
    """A call outside generated code. `args` and `kwargs` hold `Strided` tensors, and `results` holds buffers."""

    function: object  # a callable, or a `Repetition`
    args: Sequence[object]
    kwargs: Mapping[str, object]
    results: object  # nested as the function's result is
    operands: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    may_alias: bool = False  # whether the program is prepared for results that share their operands' memory

    def revealed(self) -> list[tuple[Symbol, tuple[int, ...], int | None]]:
        return list(symbols_in(map_leaves(lambda x: x.meta if isinstance(x, Buffer) else x, self.results)))

    @property
    def concerns_sizes(self) -> bool:
        return self.function is check_size or any(depends_on_data(symbol.expr) for symbol, _, _ in self.revealed())

    def reads(self) -> list[Buffer]:
        return list(self.operands)

    def writes(self) -> list[Buffer]:
        return list(self.outputs)


class Address(Record):
    """Of an element of a buffer, as an argument."""

    buffer: Buffer
    offset: Size = 0


# What a template passes to its prologue and its epilogue, in this order. Columns are counted in units.
TILE = Buffer(TensorMeta((), torch.float32, torch.device("cpu"), ()), BufferKind.INPUT)
TILES = {torch.float32: TILE} | {
    dtype: Buffer(TILE.meta._replace(dtype=dtype), BufferKind.INPUT) for dtype in (torch.int32, torch.float64)
}
TILE_PLACE = tuple(Symbol(name, hint=64) for name in ("stride", "first_row", "row_step", "rows", "first_unit", "units"))


class Epilogue(NamedTuple):
    """A kernel that a template calls on each tile of its sums, while that is in the cache."""

    kernel: Kernel
    unit: int  # tiles begin and end at multiples of so many columns
    replaces_accumulators: bool  # whether nothing else reads them


class Template(NamedTuple):
    """Launches of a function of `csrc/templates`, each given by its arguments. None waits for another."""

    function: str
    launches: tuple[tuple[Size | Address, ...], ...]
    results: tuple[Buffer, ...]
    work: Size
    # If the one result is a matrix that is computed tile by tile: its number of columns, and that of each batch.
    columns: tuple[Size, Size] | None = None
    largest_unit: int = 320  # of columns, that its tiles can be kept to multiples of
    prologue: Kernel | None = None  # it computes tiles of an operand
    epilogue: Epilogue | None = None
    origin: Origin | None = None

    def kernels(self) -> list[Kernel]:
        return list(filter(None, (self.prologue, self.epilogue and self.epilogue.kernel)))

    def origins(self) -> list[Origin]:
        """The product's own comes last."""
        fused = [origin for kernel in self.kernels() for origin in kernel.origins()]
        return [*dict.fromkeys([self.origin, *fused] if self.origin else fused)][::-1]

    def reads(self) -> list[Buffer]:
        operands = [x.buffer for arguments in self.launches for x in arguments if isinstance(x, Address)]
        others = [buffer for kernel in self.kernels() for buffer in kernel.reads() if buffer not in TILES.values()]
        return [buffer for buffer in dict.fromkeys((*operands, *others)) if buffer not in self.results]

    def writes(self) -> list[Buffer]:
        if self.epilogue is None:
            return list(self.results)
        return [*(() if self.epilogue.replaces_accumulators else self.results), *self.epilogue.kernel.writes()]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GridLaunch:
    """The launch of a Triton kernel that has been printed."""

    kernel: TritonKernel
    buffers: tuple[Buffer, ...]  # its arguments: their addresses,
    sizes: tuple[Size, ...]  # and then these
    programs: tuple[Size, ...]  # for each of the kernel's blocks
    largest_index: Size
    loaded: tuple[Buffer, ...]
    stored: tuple[Buffer, ...]
    in_place: frozenset[tuple[Buffer, Buffer]]  # a stored buffer, and a loaded one whose memory it may take over
    may_fail: bool  # with an exception. On a GPU a bad index is an assertion, after which nothing can go on.

    def reads(self) -> list[Buffer]:
        return list(self.loaded)

    def writes(self) -> list[Buffer]:
        return list(self.stored)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Replica:
    """A kernel or template of a region, on the buffers and sizes of one call. It is printed once for all calls."""

    step: Kernel | Template
    places: Mapping[Buffer, Address]  # of the step's buffers. Those that are left out are the same at every call.
    sizes: Mapping[Symbol, Size]
    loaded: tuple[Buffer, ...]
    stored: tuple[Buffer, ...]
    scratch: tuple[Buffer, ...]
    in_place: frozenset[tuple[Buffer, Buffer]]  # as `GridLaunch` has it
    is_setup: bool  # whether it needs to run only once, if what it reads is frozen

    def reads(self) -> list[Buffer]:
        return list(self.loaded)

    def writes(self) -> list[Buffer]:
        return list(self.stored)


Step = Kernel | Template | Replica | Call | GridLaunch
