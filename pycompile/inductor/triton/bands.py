"""Prints the kernels whose programs each loop over a band of rows, and sum its columns on the way."""

from __future__ import annotations

from pycompile.inductor.ir.loops import extent
from pycompile.inductor.triton import scalars
from pycompile.inductor.triton.grid import BandSum
from pycompile.inductor.triton.printer import Body, Printer


class BandPrinter(Printer):
    def body(self) -> Body:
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
