"""Prints the kernels whose rows are too long for the registers.

Such a row is walked once for each reduction that has to wait for another. The sums of a softmax and of a variance need
not wait for the peak and the mean: they are kept up to date along the way.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence

import torch

from pycompile.inductor.ir.expressions import (
    Load,
    Op,
    inputs_of,
    lookups_in,
    walk,
)
from pycompile.inductor.ir.loops import extent, longest
from pycompile.inductor.passes.tiling import main_read
from pycompile.inductor.triton import blocks, scalars
from pycompile.inductor.triton.grid import MAX_RUN_LENGTH, Grid, Reduce
from pycompile.inductor.triton.printer import ACROSS_ROW, Printer, accumulator_dtype
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.runtime.gpu.triton_kernels import NARROW_INDICES
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

LOOP_STAGES = 3
MAX_PIPELINED_BYTES = 4  # that a loop reads for each element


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


class LongRowPrinter(Printer):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.totals: dict[Op, str] = {}  # for each reduction, the stem of its accumulators' names
        self.stage = functools.cache(self._stage)

    def place(self) -> None:
        self.rows("program")

    def compute(self) -> None:
        self.loops()
        for store in self.grid.stores:
            if not self.varies(store):
                self.store(store)

    def is_done(self, op: Op) -> bool:
        """A reduction has had a loop of its own."""
        return isinstance(op, Reduce) or super().is_done(op)

    def online(self, op: Reduce) -> OnlineSum | None:
        """The reduction as a sum that need not wait for the loop that computes its shift, if it is one."""
        if op.prim is not ops.sum or op.dtype not in (torch.float32, torch.float64):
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
        loads = [op for op in walk(needed, self.is_done) if isinstance(op, Load) and "r" in self.axes(op)]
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
        is_odd = isinstance(length, int) and length % GPU_VECTOR_LENGTH != 0 and not grid.reads_along_x
        if not is_odd or grid.r in expr.symbols(row_start) or lookups_in(row_start):
            return [Stretch("0", stop, limit)]
        if expr.exact_quotient(row_start, GPU_VECTOR_LENGTH) is not None:
            whole = f"{limit} // WIDTH * WIDTH"
            return [Stretch("0", whole, whole), Stretch(whole, stop, limit)]
        start = self.define(self.size(row_start))
        bits = GPU_VECTOR_LENGTH.bit_length() - 1
        aligned = self.define(f"({start} + {GPU_VECTOR_LENGTH - 1}) >> {bits} << {bits}")
        whole = f"({limit} - {GPU_VECTOR_LENGTH}) // WIDTH * WIDTH"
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
        may_be_long = op.prim is ops.sum and accumulator_dtype(op) == torch.float32 and expr.bounds(length)[1] > most
        if may_be_long:
            self.magnitudes[(length - 1) // most * NARROW_INDICES] = None
        for name, value in self.accumulators(op).items():
            start = scalars.filled("[HEIGHT, WIDTH]", value, accumulator_dtype(op))
            self.emit(f"{name} = widened({start}, INDEX)" if may_be_long and value == 0 else f"{name} = {start}")

    def accumulate(self, op: Reduce) -> None:
        names = ", ".join(self.accumulators(op))
        term = f"{self.value(self.term(op))}.to({scalars.computed_type(accumulator_dtype(op))})"
        if online := self.online(op):
            count = ", first // WIDTH" if online.kind is Online.DEVIATIONS else ""
            self.emit(f"{names} = add_{online.kind}({names}, {term}, r_mask{count})")
        else:
            step = scalars.OPERATORS[op.prim.combiner].format(names, term)
            self.emit(f"{names} = tl.where(r_mask, {step}, {names})")

    def finish(self, op: Reduce) -> str:
        *state, total = self.accumulators(op)
        if online := self.online(op):
            gap = self.define(f"{state[-1]} - {self.value(online.shift)}")
            # A lane without terms adds nothing, even if the shift is NaN, as the mean of an empty row is.
            if online.kind is Online.EXPONENTIALS:
                total = f"tl.where({total} == 0, 0, {total} * library.exp({gap}))"
            else:
                total = f"tl.where({state[0]} == 0, 0, {total} + {state[0]} * {gap} * {gap})"
        return ACROSS_ROW[op.prim].format(total)
