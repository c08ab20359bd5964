"""Prints a grid as the body of a Triton kernel, whose programs each compute one block.

`long_rows.py`, `bands.py`, `dots.py` and `flash.py` build on it for the kernels that loop.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import (
    Constant,
    Dot,
    Elementwise,
    FromBits,
    IndexValue,
    Load,
    Lookup,
    Op,
    inputs_of,
    lookups_in,
    walk,
)
from pycompile.inductor.ir.loops import Store, extent, is_ragged
from pycompile.inductor.ir.simplify import apply
from pycompile.inductor.triton import scalars
from pycompile.inductor.triton.grid import Grid, Reduce
from pycompile.prims import ops
from pycompile.prims.core import compute_dtype
from pycompile.records import NamedTuple
from pycompile.runtime.gpu.triton_kernels import NARROW_INDICES
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol

MAX_EARLY_LOADS = 8  # each holds registers until it is used
ACROSS_ROW = {
    ops.sum: "tl.sum({}, 1)",
    ops.prod: "tl.reduce({}, 1, multiply)",
    ops.amax: "largest({})",
    ops.amin: "smallest({})",
}


Field = Buffer | Symbol | int


class Body(NamedTuple):
    """A grid's code. Its buffers, sizes and strides are format fields, so grids that differ only in those share it."""

    grid: Grid
    lines: tuple[str, ...]  # they use `program`, `fault`, `HEIGHT`, `WIDTH` and `INDEX`
    programs: str  # an expression for their number
    fields: list[Field]
    magnitudes: list[Size]  # if one of them reaches `NARROW_INDICES`, the kernel's wide variant must run


class Printer:
    """The lines of one kernel so far, and the names in them."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.lines: list[str] = []
        self.indent = ""
        self.names: dict[Op, str] = {}
        self.fields: list[Field] = []
        self.argument = functools.cache(self.field)
        self.addressing: dict[Symbol, str] = {}  # the names of sizes that are cast to the type of indices
        self.magnitudes: dict[Size, None] = {}
        self.offsets: Mapping[Size, str] = {}  # other spellings of addresses, from which Triton can tell alignment
        self.count = 0
        self.is_flat = extent(grid.r) == 1
        self.one = "[1]" if self.is_flat else "[1, 1]"
        self.axes = functools.cache(self._axes)

    def body(self) -> Body:
        programs = f"({self.size(extent(self.grid.x), wide=True)} + HEIGHT - 1) // HEIGHT"
        if self.grid.is_tiled:
            programs += f" * (({self.size(extent(self.grid.r), wide=True)} + WIDTH - 1) // WIDTH)"
        self.place()
        self.compute()
        return self.finished(programs)

    def compute(self) -> None:
        self.load_early([store.value for store in self.grid.stores])
        for store in self.grid.stores:
            self.store(store)

    def finished(self, programs: str) -> Body:
        casts = [f"{name} = {self.argument(size)}.to(INDEX)" for size, name in self.addressing.items()]
        magnitudes = [expr.maximum(size.expr, -size.expr) for size in self.addressing]
        return Body(self.grid, (*casts, *self.lines), programs, self.fields, [*magnitudes, *self.magnitudes])

    def field(self, value: Field) -> str:
        self.fields.append(value)
        return f"{{{len(self.fields) - 1}}}"

    def number(self, value: int) -> str:
        return self.field(value) if 1 < value < NARROW_INDICES else str(value)

    def emit(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def define(self, code: str) -> str:
        self.count += 1
        self.emit(f"v{self.count} = {code}")
        return f"v{self.count}"

    # Where a program is, and what depends on that.

    def place(self) -> None:
        grid = self.grid
        block, column = self.tile_position() if grid.is_tiled else ("program", None)
        self.rows(block)
        if not self.is_flat:
            self.columns(f"{column} * WIDTH + " if column else "", self.size(extent(grid.r)))

    def tile_position(self) -> tuple[str, str]:
        """The row and the column of the program's tile."""
        self.emit(f"across = ({self.size(extent(self.grid.r))} + WIDTH - 1) // WIDTH")
        return "program // across", "program % across"

    def rows(self, block: str) -> None:
        self.emit(f"x = {block} * HEIGHT + tl.arange(0, HEIGHT){'' if self.is_flat else '[:, None]'}")
        self.emit(f"x_mask = x < {self.size(extent(self.grid.x))}")

    def columns(self, start: str, limit: str) -> None:
        self.emit(f"r = {start}tl.arange(0, WIDTH)[None, :].to(INDEX)")
        self.emit(f"r_mask = r < {limit}")

    def _axes(self, thing: Op | Size) -> frozenset[str]:
        """The names of the axes along which it varies."""
        if not isinstance(thing, Op):
            found = [self.axes(atom.value) if isinstance(atom, Lookup) else {atom.name} for atom in _indices(thing)]
            axes = frozenset().union(*found)
            return axes | {"x"} if "r" in axes and is_ragged(extent(self.grid.r)) else axes
        if isinstance(thing, Reduce):
            return frozenset({"x"})
        if isinstance(thing, Dot):
            return frozenset({"x", "r"})
        return frozenset().union(*map(self.axes, thing.parts()))

    def mask(self, axes: frozenset[str]) -> str:
        return " & ".join(f"{axis}_mask" for axis in sorted(axes)) or f"tl.full({self.one}, 1, tl.int1)"

    def varies(self, store: Store) -> bool:
        return "r" in self.axes(store.address)

    def size(self, size: Size, wide: bool = False) -> str:
        def show(atom: Atom) -> str:
            if isinstance(atom, Lookup):
                return self.value(atom.value)
            if isinstance(atom, Symbol) and atom.limit is not None:
                return f"{atom.name}.to(tl.int64)" if wide else atom.name
            if isinstance(atom, Symbol):
                return self.argument(atom) if wide else self.addressing.setdefault(atom, f"n{len(self.addressing)}")
            assert isinstance(atom, Apply)
            if not wide and not expr.fits(atom.expr, 32):  # an operand may be far larger than the address
                self.magnitudes |= dict.fromkeys(map(expr.magnitude, (atom.left, atom.right)))
            a, b = f"({self.size(atom.left, wide)})", f"({self.size(atom.right, wide)})"
            if atom.function in ("min", "max"):
                return f"tl.{atom.function}imum({a}, {b})"
            if min(expr.bounds(atom.left)[0], expr.bounds(atom.right)[0]) >= 0:
                return f"({a} {'%' if atom.function == 'mod' else '//'} {b})"
            return f"({a} - floordiv({a}, {b}) * {b})" if atom.function == "mod" else f"floordiv({a}, {b})"

        if not wide:  # terms that cancel may each be far larger than the address, and Triton refuses such a literal
            self.magnitudes |= dict.fromkeys(abs(c) for c in expr.terms(size).values() if abs(c) >= NARROW_INDICES)
        return expr.as_code(size, show, self.number)

    def pointer(self, buffer: Buffer, address: Size, axes: frozenset[str]) -> str:
        """The pointers to a buffer's elements, with a lane for each place along `axes`."""
        offset = self.offsets.get(address) or self.size(address)
        named = {atom.name for atom in _indices(address) if isinstance(atom, Symbol)}
        spread = [f"0 * {axis}" for axis in sorted(axes - named)] if axes else [f"tl.zeros({self.one}, tl.int32)"]
        return f"{self.argument(buffer)} + ({' + '.join([offset, *spread])})"

    # Values.

    def value(self, op: Op) -> str:
        if op not in self.names:
            self.names[op] = self.define(self.code(op))
        return self.names[op]

    def code(self, op: Op) -> str:
        axes = self.axes(op)
        kind = scalars.computed_type(op.dtype.to_real())
        match op:
            case Constant():
                return scalars.filled(self.one, op.value, op.dtype)
            case IndexValue():
                size = self.size(op.size, wide=op.dtype == torch.int64)
                return f"({size} + tl.zeros({self.one}, tl.int32)).to({kind})"
            case Load() if op.dtype.is_complex:
                parts = [self.pointer(op.buffer, 2 * op.address + part, axes) for part in range(2)]
                return f"({', '.join(f'tl.load({part}, {self.mask(axes)}, 0)' for part in parts)})"
            case Load():
                return f"tl.load({self.pointer(op.buffer, op.address, axes)}, {self.mask(axes)}, 0).to({kind})"
            case FromBits():
                return scalars.from_bits(self.value(op.bits))
            case Reduce():
                return f"({self.finish(op)})[:, None].to({kind})"
            case Elementwise() if op.dtype.itemsize == 2 and (sides := _rounded_quotient(op)):
                quotient = " / ".join(map(self.value, sides))
                return scalars.converted(f"({quotient})", torch.float32, op.dtype)
        assert isinstance(op, Elementwise)
        return scalars.operation(op, [self.value(x) for x in op.inputs], self.mask(axes))

    def finish(self, op: Reduce) -> str:
        nothing = scalars.filled("[HEIGHT, WIDTH]", ops.identity_of(op.prim, op.dtype), accumulator_dtype(op))
        term = f"{self.value(op.term)}.to({scalars.computed_type(accumulator_dtype(op))})"
        return ACROSS_ROW[op.prim].format(f"tl.where(r_mask, {term}, {nothing})")

    def is_done(self, op: Op) -> bool:
        return op in self.names

    def load_early(self, needed: Sequence[Op]) -> None:
        """Starts the loads together. No compiler moves one above a store, or above the branch in a division."""
        loads = [op for op in walk(needed, self.is_done) if isinstance(op, Load) and not lookups_in(op.address)]
        for load in [op for op in loads if "x" in self.axes(op)][:MAX_EARLY_LOADS]:
            self.value(load)

    def store(self, store: Store) -> None:
        dtype = store.buffer.meta.dtype.to_real()
        if store.value.dtype.is_complex:  # a pointer counts parts
            for offset, part in enumerate((ops.real, ops.imag)):
                self.store(store._replace(address=2 * store.address + offset, value=apply(part, dtype, store.value)))
            return
        axes = frozenset({"x", "r"} if self.varies(store) else {"x"})
        value = f"{self.value(store.value)}.to({scalars.stored_type(dtype)})"
        if store.accumulates:  # the interpreter's atomics misread a value that is broadcast
            value += f" + tl.zeros([HEIGHT], {scalars.stored_type(dtype)})"
        arguments = f"{self.pointer(store.buffer, store.address, axes)}, {value}, {self.mask(axes)}"
        self.emit(f'tl.atomic_add({arguments}, sem="relaxed")' if store.accumulates else f"tl.store({arguments})")

    def factor(self, side: Op, axes: frozenset[str], condition: Op | None = None) -> str:
        """A tile of an operand. Triton pipelines a load only if it reaches the product as it is in memory."""
        mask = f"{self.mask(axes)} & {self.value(condition)}" if condition else self.mask(axes)
        if isinstance(side, Load):
            return self.define(f"tl.load({self.pointer(side.buffer, side.address, axes)}, {mask}, 0)")
        return f"tl.where({mask}, {self.value(side)}, 0)"

    def open_loop(self, steps: str, needed: Sequence[Op], axes: set[str]) -> dict[Op, str]:
        """Computes beforehand what does not vary along `axes`. Gives the names that hold after the loop."""
        pending = list(needed)
        seen = set()
        while pending:
            if (op := pending.pop()) not in seen:
                seen.add(op)
                if axes.isdisjoint(self.axes(op)):
                    self.value(op)
                else:
                    pending += op.operands()
        self.emit(f"for first in {steps}:")
        self.indent = "    "
        return dict(self.names)

    def close_loop(self, outside: dict[Op, str]) -> None:
        self.names = outside
        self.indent = ""


def _rounded_quotient(op: Elementwise) -> tuple[Op, ...]:
    """The operands of a float32 division that `op` rounds, which hides the bits that take most of its time."""
    [source] = inputs_of(op, ops.convert) or [op]
    is_rounded = op.dtype.is_floating_point and source.dtype == torch.float32
    return inputs_of(source, ops.div) if is_rounded else ()


def accumulator_dtype(reduction: Op) -> torch.dtype:
    dtype = reduction.dtype
    return compute_dtype(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


def _indices(size: Size) -> Iterator[Lookup | Symbol]:
    for atom in expr.atoms_in(size):
        if isinstance(atom, Lookup) or (isinstance(atom, Symbol) and atom.limit is not None):
            yield atom
