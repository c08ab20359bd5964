"""Prints a grid as the body of a Triton kernel.

A row that is too long for the registers is walked once for each reduction that has to wait for another. The sums of a
softmax and of a variance need not wait for the peak and the mean: they are kept up to date along the way.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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
)
from pycompile.inductor.ir.loops import Store, extent, is_ragged, longest
from pycompile.inductor.ir.simplify import apply
from pycompile.inductor.passes.tiling import main_read
from pycompile.inductor.triton import blocks, scalars
from pycompile.inductor.triton.blocks import MAX_VECTOR_LENGTH
from pycompile.inductor.triton.grid import MAX_RUN_LENGTH, BandSum, Grid, Reduce, dot_in
from pycompile.prims import ops
from pycompile.prims.core import compute_dtype
from pycompile.runtime.gpu.triton_kernels import NARROW_INDICES
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol, hint

MAX_EARLY_LOADS = 8  # each holds registers until it is used
LOOP_STAGES = 3
MAX_PIPELINED_BYTES = 4  # that a loop reads for each element
MAX_UNROLLED_TAPS = 9
ACROSS_ROW = {
    ops.sum: "tl.sum({}, 1)",
    ops.prod: "tl.reduce({}, 1, multiply)",
    ops.amax: "largest({})",
    ops.amin: "smallest({})",
}


class Online(enum.StrEnum):
    """The sums that can be kept up to date while their shift is still being computed, by `add_*` in the prelude."""

    EXPONENTIALS = enum.auto()  # of exp(x - shift)
    DEVIATIONS = enum.auto()  # of (x - shift) squared


# The further accumulators of each, and what they start from.
ONLINE_STATE: dict[Online, dict[str, float]] = {
    Online.EXPONENTIALS: {"_peak": -torch.inf},
    Online.DEVIATIONS: {"_count": 0, "_mean": 0},
}


class OnlineSum(NamedTuple):
    kind: Online
    x: Op
    shift: Op


class Stretch(NamedTuple):
    """A loop over part of a row, as code."""

    start: str
    stop: str
    limit: str  # of its mask
    position: str = ""  # in the row, in terms of `lanes`, if the row is rotated
    offsets: Mapping[Size, str] = {}  # for some addresses, a spelling from which Triton can tell that they are aligned


Field = Buffer | Symbol | int


class Body(NamedTuple):
    """A grid's code. Its buffers, sizes and strides are format fields, so grids that differ only in those share it."""

    grid: Grid
    lines: tuple[str, ...]  # they use `program`, `fault`, `HEIGHT`, `WIDTH` and `INDEX`
    programs: str  # an expression for their number
    fields: list[Field]
    magnitudes: list[Size]  # if one of them reaches `NARROW_INDICES`, the kernel's wide variant must run


def print_body(grid: Grid) -> Body:
    return Printer(grid).body()


class Printer:
    """The lines of one kernel so far, and the names in them."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.lines: list[str] = []
        self.indent = ""
        self.names: dict[Op, str] = {}
        self.totals: dict[Op, str] = {}  # for each reduction in a loop, the stem of its accumulators' names
        self.fields: list[Field] = []
        self.argument = functools.cache(self.field)
        self.addressing: dict[Symbol, str] = {}  # the names of sizes that are cast to the type of indices
        self.magnitudes: dict[Size, None] = {}
        self.offsets: Mapping[Size, str] = {}  # those of the present stretch
        self.count = 0
        self.is_flat = extent(grid.r) == 1
        self.is_looped = not grid.is_tiled and not blocks.is_persistent(grid)
        self.one = "[1]" if self.is_flat else "[1, 1]"
        self.axes = functools.cache(self._axes)
        self.stage = functools.cache(self._stage)

    def body(self) -> Body:
        if self.grid.band:
            return self.bands()
        programs = f"({self.size(extent(self.grid.x), wide=True)} + HEIGHT - 1) // HEIGHT"
        if self.grid.is_tiled:
            programs += f" * (({self.size(extent(self.grid.r), wide=True)} + WIDTH - 1) // WIDTH)"
        self.place()
        if self.is_looped:
            self.loops()
        else:
            self.load_early([store.value for store in self.grid.stores])
        for store in self.grid.stores:
            if not self.is_looped or not self.varies(store):
                self.store(store)
        return self.finished(programs)

    def bands(self) -> Body:
        """The body of a kernel whose programs each loop over a band of rows."""
        grid = self.grid
        band, rows = self.size(grid.band), self.size(extent(grid.x))
        sums = {store: store.value.term for store in grid.stores if isinstance(store.value, BandSum)}
        others = [store for store in grid.stores if store not in sums]
        needed = [*[store.value for store in others], *sums.values()]
        self.columns("", self.size(extent(grid.r)))
        totals = [self.define(scalars.filled("[HEIGHT, WIDTH]", 0, term.dtype)) for term in sums.values()]
        end = self.define(f"tl.minimum((program + 1) * {band}, {rows})")
        outside = self.open_loop(f"range(program * {band}, {end}, HEIGHT)", needed, {"x"})
        self.emit("x = first + tl.arange(0, HEIGHT)[:, None].to(INDEX)")
        self.emit(f"x_mask = x < {end}")
        self.load_early(needed)
        for store in others:
            self.store(store)
        for total, term in zip(totals, sums.values(), strict=True):
            self.emit(f"{total} += tl.where(x_mask, {self.value(term)}, 0)")
        self.close_loop(outside)
        self.emit(f"x = program * {band} + tl.zeros([1, 1], INDEX)")
        self.emit(f"x_mask = x < {end}")
        for total, store in zip(totals, sums, strict=True):
            self.names[store.value] = f"tl.sum({total}, 0)[None, :]"
            self.store(store)
        return self.finished(f"({self.size(extent(grid.x), wide=True)} + {band} - 1) // {band}")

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
        self.emit(f"x = {block} * HEIGHT + tl.arange(0, HEIGHT){'' if self.is_flat else '[:, None]'}")
        self.emit(f"x_mask = x < {self.size(extent(grid.x))}")
        if not self.is_flat and not self.is_looped:
            self.columns(f"{column} * WIDTH + " if column else "", self.size(extent(grid.r)))

    def tile_position(self) -> tuple[str, str]:
        """The row and the column of the program's tile."""
        self.emit(f"across = ({self.size(extent(self.grid.r))} + WIDTH - 1) // WIDTH")
        dot = dot_in(self.grid.as_nest())
        if dot is None or (band := dot.tile.band) == 1:
            return "program // across", "program % across"
        self.emit(f"top = program // ({band} * across) * {band}")
        self.emit(f"band = tl.minimum(({self.size(extent(self.grid.x))} + HEIGHT - 1) // HEIGHT - top, {band})")
        return "(top + (program - top * across) % band)", "(program - top * across) // band"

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
            case Dot():
                return self.depthwise(op) if op.tile.depth == 1 else self.product(op)
            case Elementwise() if op.dtype.itemsize == 2 and (sides := _rounded_quotient(op)):
                quotient = " / ".join(map(self.value, sides))
                return scalars.converted(f"({quotient})", torch.float32, op.dtype)
        assert isinstance(op, Elementwise)
        return scalars.operation(op, [self.value(x) for x in op.inputs], self.mask(axes))

    def pending(self, needed: Sequence[Op]) -> list[Op]:
        """What is still to be computed for these values, operands first. A loop's reduction is taken as done."""
        found: dict[Op, None] = {}

        def visit(op: Op) -> None:
            if op not in found and op not in self.names and not (self.is_looped and isinstance(op, Reduce)):
                for operand in op.operands():
                    visit(operand)
                found[op] = None

        for op in needed:
            visit(op)
        return list(found)

    def load_early(self, needed: Sequence[Op]) -> None:
        """Starts the loads together. No compiler moves one above a store, or above the branch in a division."""
        found = self.pending(needed)
        if not any(isinstance(op, Dot) for op in found):
            loads = [op for op in found if isinstance(op, Load) and not lookups_in(op.address)]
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

    def product(self, dot: Dot) -> str:
        """One loop walks the taps and the depth, so that Triton pipelines it as a whole."""
        across, down = dot.left_depth.name, dot.right_depth.name
        depth, step = extent(dot.left_depth), dot.tile.depth
        taps = extent(dot.tap) if dot.tap else 1
        steps = expr.ceildiv(depth, step)
        total = self.define("tl.zeros([HEIGHT, WIDTH], tl.float32)")
        outside = self.open_loop(f"range({self.size(taps * steps)})", list(dot.operands()), {across, down, "tap"})
        start = "first" if taps == 1 else f"first % {self.size(steps)}"
        if taps != 1:
            self.emit(f"tap = tl.cast(first // {self.size(steps)}, INDEX)")
        for axis, shape in ((across, "[None, :]"), (down, "[:, None]")):
            self.emit(f"{axis} = {start} * {step} + tl.arange(0, {step}){shape}.to(INDEX)")
            self.emit(f"{axis}_mask = {axis} < {self.size(depth)}")
        left = self.factor(dot.left, frozenset({"x", across}), dot.is_inside)
        right = self.factor(dot.right, frozenset({"r", down}))
        self.emit(f"{total} = add_product({total}, {left}, {right}, {scalars.stored_type(dot.left.dtype)})")
        self.close_loop(outside)
        return total

    def depthwise(self, dot: Dot) -> str:
        """The loop is unrolled for several taps, so that their loads are under way together."""
        taps = extent(dot.tap) if dot.tap else 1
        unrolled = max(count for count in range(1, MAX_UNROLLED_TAPS + 1) if taps % count == 0)
        total = self.define("tl.zeros([HEIGHT, WIDTH], tl.float32)")
        outside = self.open_loop(f"tl.range({taps}, loop_unroll_factor={unrolled})", (), {"tap"})
        self.emit("tap = tl.cast(first, INDEX)")
        left = self.factor(dot.left, frozenset({"x", "r"}), dot.is_inside)
        right = self.factor(dot.right, frozenset({"r"}))
        self.emit(f"{total} = tl.fma({left}.to(tl.float32), {right}.to(tl.float32), {total})")
        self.close_loop(outside)
        return total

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

    # Reductions.

    def online(self, op: Reduce) -> OnlineSum | None:
        """The reduction as a sum that need not wait for the loop that computes its shift, if it is one."""
        if not self.is_looped or op.prim is not ops.sum or op.dtype not in (torch.float32, torch.float64):
            return None
        if exponents := inputs_of(op.term, ops.exp):
            kind, sides = Online.EXPONENTIALS, inputs_of(exponents[0], ops.sub)
        else:
            kind, sides = Online.DEVIATIONS, inputs_of(op.term, ops.squared_deviation)
        if not sides:
            return None
        x, shift = sides
        is_later = "r" not in self.axes(shift) and self.stage(shift) > self.stage(x)
        return OnlineSum(kind, x, shift) if is_later else None

    def term(self, op: Reduce) -> Op:
        online = self.online(op)
        return online.x if online else op.term

    def _stage(self, op: Op) -> int:
        """How many loops must have ended before the value is known."""
        stages = [self.stage(operand) for operand in op.operands()]
        return max(*stages, self.stage(self.term(op)) + 1) if isinstance(op, Reduce) else max(stages, default=0)

    def loops(self) -> None:
        reductions = [op for op in self.grid.as_nest().ops() if isinstance(op, Reduce)]
        stores = [store for store in self.grid.stores if self.varies(store)]
        stretches = self.stretches()
        for stage in sorted({self.stage(op) for op in (*map(self.term, reductions), *[s.value for s in stores])}):
            here = [op for op in reductions if self.stage(self.term(op)) == stage]
            written = [store for store in stores if self.stage(store.value) == stage]
            for op in here:
                self.start(op)
            needed = [*map(self.term, here), *[store.value for store in written]]
            for stretch in stretches:
                steps = f"range({stretch.start}, {stretch.stop}, WIDTH)"
                if stretch is stretches[0] and self.pays_to_pipeline(needed):
                    steps = f"tl.range({stretch.start}, {stretch.stop}, WIDTH, num_stages={LOOP_STAGES})"
                outside = self.open_loop(steps, needed, {"r"})
                self.columns("first + ", stretch.limit)
                if stretch.position:
                    self.emit("lanes = r")
                    self.emit(f"r = {stretch.position}")
                self.offsets = stretch.offsets
                self.load_early(needed)
                for op in here:
                    self.accumulate(op)
                for store in written:
                    self.store(store)
                self.close_loop(outside)

    def pays_to_pipeline(self, needed: Sequence[Op]) -> bool:
        """Whether a loop has too few bytes under way to fill the memory bus.

        Pipelining is several times slower if a load is broadcast, as each then takes a layout of its own.
        """
        grid = self.grid
        loads = [op for op in self.pending(needed) if isinstance(op, Load) and "r" in self.axes(op)]
        is_long = hint(longest(grid.r)) > LOOP_STAGES * blocks.candidates(grid)[0].width
        fastest = grid.x if grid.reads_along_x else grid.r
        streams = all(self.axes(op) == {"x", "r"} and expr.terms(op.address).get((fastest,)) == 1 for op in loads)
        return is_long and streams and 0 < sum(op.dtype.itemsize for op in loads) <= MAX_PIPELINED_BYTES

    def stretches(self) -> list[Stretch]:
        """The loops over a row.

        A mask that ends within a vector makes every load scalar, so a row of odd length has its tail peeled. So does a
        start within a vector. Such a row is rotated: it is walked from its first whole vector, and its head comes last.
        """
        grid = self.grid
        length = extent(grid.r)
        stop, limit = self.size(longest(grid.r)), self.size(length)
        row_start = main_read(grid.as_nest()) - grid.r.expr
        is_odd = isinstance(length, int) and length % MAX_VECTOR_LENGTH != 0 and not grid.reads_along_x
        if not is_odd or grid.r in expr.symbols(row_start) or lookups_in(row_start):
            return [Stretch("0", stop, limit)]
        if expr.exact_quotient(row_start, MAX_VECTOR_LENGTH) is not None:
            whole = f"{limit} // WIDTH * WIDTH"
            return [Stretch("0", whole, whole), Stretch(whole, stop, limit)]
        start = self.define(self.size(row_start))
        bits = MAX_VECTOR_LENGTH.bit_length() - 1
        aligned = self.define(f"({start} + {MAX_VECTOR_LENGTH - 1}) >> {bits} << {bits}")
        whole = f"({limit} - {MAX_VECTOR_LENGTH}) // WIDTH * WIDTH"
        rotated = f"lanes + ({aligned} - {start})"
        return [
            Stretch("0", whole, whole, rotated, {row_start + grid.r.expr: f"{aligned} + lanes"}),
            Stretch(whole, stop, limit, f"({rotated}) % {limit}"),
        ]

    def accumulators(self, op: Reduce) -> dict[str, float]:
        """The names of a reduction's accumulators, and what they start from. The total comes last.

        It starts from the identity of the result's own dtype: that of a wider one would not survive the narrowing.
        """
        stem = self.totals.setdefault(op, f"total{len(self.totals)}")
        online = self.online(op)
        state = ONLINE_STATE[online.kind] if online else {}
        return {stem + suffix: start for suffix, start in state.items()} | {stem: ops.identity_of(op.prim, op.dtype)}

    def start(self, op: Reduce) -> None:
        length = longest(self.grid.r)
        most = MAX_RUN_LENGTH * blocks.candidates(self.grid)[0].width
        may_be_long = op.prim is ops.sum and _wide(op) == torch.float32 and expr.bounds(length)[1] > most
        if may_be_long:
            self.magnitudes[(length - 1) // most * NARROW_INDICES] = None
        for name, value in self.accumulators(op).items():
            start = scalars.filled("[HEIGHT, WIDTH]", value, _wide(op))
            self.emit(f"{name} = widened({start}, INDEX)" if may_be_long and value == 0 else f"{name} = {start}")

    def accumulate(self, op: Reduce) -> None:
        names = ", ".join(self.accumulators(op))
        term = f"{self.value(self.term(op))}.to({scalars.computed_type(_wide(op))})"
        if online := self.online(op):
            count = ", first // WIDTH" if online.kind is Online.DEVIATIONS else ""
            self.emit(f"{names} = add_{online.kind}({names}, {term}, r_mask{count})")
        else:
            step = scalars.OPERATORS[op.prim.combiner].format(names, term)
            self.emit(f"{names} = tl.where(r_mask, {step}, {names})")

    def finish(self, op: Reduce) -> str:
        if not self.is_looped:
            nothing = scalars.filled("[HEIGHT, WIDTH]", ops.identity_of(op.prim, op.dtype), _wide(op))
            term = f"{self.value(op.term)}.to({scalars.computed_type(_wide(op))})"
            return ACROSS_ROW[op.prim].format(f"tl.where(r_mask, {term}, {nothing})")
        *state, total = self.accumulators(op)
        if online := self.online(op):
            gap = self.define(f"{state[-1]} - {self.value(online.shift)}")
            # A lane without terms adds nothing, even if the shift is NaN, as the mean of an empty row is.
            if online.kind is Online.EXPONENTIALS:
                total = f"tl.where({total} == 0, 0, {total} * library.exp({gap}))"
            else:
                total = f"tl.where({state[0]} == 0, 0, {total} + {state[0]} * {gap} * {gap})"
        return ACROSS_ROW[op.prim].format(total)


def _rounded_quotient(op: Elementwise) -> tuple[Op, ...]:
    """The operands of a float32 division that `op` rounds, which hides the bits that take most of its time."""
    [source] = inputs_of(op, ops.convert) or [op]
    is_rounded = op.dtype.is_floating_point and source.dtype == torch.float32
    return inputs_of(source, ops.div) if is_rounded else ()


def _wide(reduction: Op) -> torch.dtype:
    dtype = reduction.dtype
    return compute_dtype(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


def _indices(size: Size) -> Iterator[Lookup | Symbol]:
    for atom in expr.atoms_in(size):
        if isinstance(atom, Lookup) or (isinstance(atom, Symbol) and atom.limit is not None):
            yield atom
