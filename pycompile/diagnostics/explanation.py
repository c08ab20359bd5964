"""What `explain` gives."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycompile.diagnostics import page
from pycompile.diagnostics.log import Event
from pycompile.diagnostics.tables import Cell, Share, Table, duration
from pycompile.graph import Origin
from pycompile.records import NamedTuple

# The field of an explanation that takes each stage's events.
FIELDS = {
    **{"capture": "graphs", "breaks": "breaks", "recompiles": "recompiles", "kernels": "kernels"},
    **{"fallbacks": "fallbacks", "eager": "notes", "cudagraphs": "notes"},
}
ROWS_SHOWN = 12  # of the tables that can be long


class Kernel(NamedTuple):
    """A generated kernel or a template. The numbers are totals over its calls, and zero if it was not timed."""

    name: str
    text: str  # its source, if it was compiled while the explanation was made
    origins: Sequence[Origin]
    module: str = ""
    shapes: str = ""
    calls: int = 0
    seconds: float = 0
    operations: float = 0  # multiply-adds, or instructions of about their cost
    bytes: float = 0


class Calls(NamedTuple):
    """Calls of ATen's operators."""

    name: str
    module: str
    shapes: str
    calls: int
    seconds: float


@dataclasses.dataclass(repr=False)
class Explanation:
    """Entries of the first six lists have a `text`, a `name`, and `origins`: lines, each with `file` and `line`."""

    graphs: list[Event] = dataclasses.field(default_factory=list)
    breaks: list[Event] = dataclasses.field(default_factory=list)
    recompiles: list[Event] = dataclasses.field(default_factory=list)
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    fallbacks: list[Event] = dataclasses.field(default_factory=list)
    notes: list[Event] = dataclasses.field(default_factory=list)  # on code that runs in eager, or without CUDA graphs
    time: Mapping[str, float] = dataclasses.field(default_factory=dict)  # in seconds, by where it went
    eager_calls: list[Calls] = dataclasses.field(default_factory=list)  # by module
    aten_calls: list[Calls] = dataclasses.field(default_factory=list)  # from compiled code, by operator and shapes
    graphs_run: int = 0
    result: Any = None
    # Measures the host's multiply-adds and bytes for each second, if it can.
    ceilings: Callable[[], tuple[float, float] | None] = lambda: None

    @property
    def seconds(self) -> Mapping[str, float]:
        """By a kernel's name."""
        totals: dict[str, float] = {}
        for kernel in self._timed():
            totals[kernel.name] = totals.get(kernel.name, 0) + kernel.seconds
        return totals

    def _timed(self) -> list[Kernel]:
        return sorted((kernel for kernel in self.kernels if kernel.calls), key=lambda kernel: -kernel.seconds)

    def _summary(self) -> str:
        counts = {name: len(getattr(self, f"{name}s")) for name in ("graph", "break", "recompile", "kernel")}
        graphs, *rest = (f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())
        return ", ".join([f"{graphs} compiled, {self.graphs_run} run", *rest])

    def _tables(self) -> list[Table]:
        total = sum(self.time.values()) or 1
        running = total - self.time.get("compiling", 0) or 1

        def spent(entry: Calls | Kernel) -> list[Cell]:
            return [Share(entry.seconds / running), duration(entry.seconds), str(entry.calls)]

        timed = self._timed()
        limits = self.ceilings() if timed else None
        spent_columns = "share", "time", "calls"
        tables = [
            Table(
                "Where the time went",
                ("share", "time", "part"),
                [[Share(seconds / total), duration(seconds), part] for part, seconds in self.time.items()],
                "Shares below leave out compiling." if self.time.get("compiling") else "",
            ),
            Table(
                "Torch calls left in eager",
                (*spent_columns, "module", "slowest operators"),
                [[*spent(x), x.module, x.name] for x in self.eager_calls],
                shown=ROWS_SHOWN,
            ),
            Table(
                "Kernels",
                (*spent_columns, "near limit", "kernel", "module", "shapes"),
                [[*spent(x), _nearness(x, limits), page.short_name(x.name), _place(x), x.shapes] for x in timed],
                f"This host's limits: {2 * limits[0] / 1e9:.0f} GFLOP/s in float32, and {limits[1] / 1e9:.0f} GB/s from"
                " memory. Narrower types and data in the cache can pass them."
                if limits
                else "",
                ROWS_SHOWN,
            ),
            Table(
                "Calls into ATen from compiled code",
                (*spent_columns, "operator", "shapes"),
                [[*spent(x), x.name, x.shapes] for x in self.aten_calls],
            ),
        ]
        return [table for table in tables if table.rows]

    def _findings(self) -> dict[str, list[Event]]:
        return {
            "Breaks": self.breaks,
            "Recompiles": self.recompiles,
            "Left to ATen for want of a lowering": self.fallbacks,
            "Notes": self.notes,
        }

    def __repr__(self) -> str:
        if not self.time:
            return "The report is ready when its block ends."
        sections = {
            "Graphs": [f"from {graph.origins[0] if graph.origins else graph.name}" for graph in self.graphs],
            **{title: [_with_line(event) for event in events] for title, events in self._findings().items()},
        }
        parts = [*map(str, self._tables()), self._summary()]
        for title, entries in sections.items():
            lines = [f"{entry}  ({n} times)" if n > 1 else entry for entry, n in Counter(entries).items()]
            if lines:
                parts.append(f"{title}\n" + textwrap.indent("\n".join(lines), "  "))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        kernels = [Event("kernels", x.text, x.origins, x.name) for x in self.kernels if x.text]
        return page.fragment(self._tables(), self._summary(), self._findings(), self.graphs, kernels, self.seconds)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with each source line beside its part of the graph and its kernels."""
        Path(path).write_text(page.document(self._repr_html_()), encoding="utf-8", errors="backslashreplace")


def _nearness(kernel: Kernel, limits: tuple[float, float] | None) -> str:
    """To whichever of the host's limits would let it go no faster."""
    if not limits or not kernel.seconds:
        return ""
    least = {"arithmetic": kernel.operations / limits[0], "memory": kernel.bytes / limits[1]}
    limit = max(least, key=least.__getitem__)
    return f"{least[limit] / kernel.seconds:.0%} of {limit}"


def _place(kernel: Kernel) -> str:
    origin = kernel.origins[-1] if kernel.origins else None
    return kernel.module or (f"{Path(origin.file).name}:{origin.line} in {origin.function}" if origin else "")


def _with_line(event: Event) -> str:
    return "\n".join([event.text, *[f"    {origin.source}" for origin in event.origins if origin.source]])
