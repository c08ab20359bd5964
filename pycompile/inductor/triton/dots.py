"""Prints the kernels that compute a matrix product or a convolution, with its epilogue."""

from __future__ import annotations

from pycompile.inductor.ir.expressions import (
    Dot,
    Op,
)
from pycompile.inductor.ir.loops import extent
from pycompile.inductor.triton import scalars
from pycompile.inductor.triton.grid import dot_in
from pycompile.inductor.triton.printer import Printer
from pycompile.symbolic import expr

MAX_UNROLLED_TAPS = 9


class DotPrinter(Printer):
    def tile_position(self) -> tuple[str, str]:
        plain = super().tile_position()
        dot = dot_in(self.grid.as_nest())
        if dot is None or (band := dot.tile.band) == 1:
            return plain
        self.emit(f"top = program // ({band} * across) * {band}")
        self.emit(f"band = tl.minimum(({self.size(extent(self.grid.x))} + HEIGHT - 1) // HEIGHT - top, {band})")
        return "(top + (program - top * across) % band)", "(program - top * across) // band"

    def compute(self) -> None:
        """The epilogue's loads do not start early, as they would hold registers throughout the product."""
        for store in self.grid.stores:
            self.store(store)

    def code(self, op: Op) -> str:
        if isinstance(op, Dot):
            return self.depthwise(op) if op.tile.depth == 1 else self.product(op)
        return super().code(op)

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
