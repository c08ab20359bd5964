"""What `explain` gives."""

from __future__ import annotations

import dataclasses
import os
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pycompile.diagnostics import log, page
from pycompile.diagnostics.log import Event
from pycompile.errors import CompileWarning

# The field of an explanation that takes each stage's events.
FIELDS = {
    **{"capture": "graphs", "breaks": "breaks", "recompiles": "recompiles", "kernels": "kernels"},
    **{"fallbacks": "fallbacks", "eager": "notes", "cudagraphs": "notes"},
}
SLOWEST_SHOWN = 8


@dataclasses.dataclass(repr=False)
class Explanation:
    """Each entry of its lists has a `text`, a `name`, and `origins`: the user's lines, with `file` and `line`."""

    graphs: list[Event] = dataclasses.field(default_factory=list)
    breaks: list[Event] = dataclasses.field(default_factory=list)
    recompiles: list[Event] = dataclasses.field(default_factory=list)
    kernels: list[Event] = dataclasses.field(default_factory=list)
    fallbacks: list[Event] = dataclasses.field(default_factory=list)
    notes: list[Event] = dataclasses.field(default_factory=list)  # on code that runs in eager, or without CUDA graphs
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by a kernel's name, in the last call
    result: Any = None

    def _summary(self) -> str:
        counts = {
            name: len(getattr(self, f"{name}s")) for name in ("graph", "break", "recompile", "kernel", "fallback")
        }
        return ", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())

    def _findings(self) -> dict[str, list[Event]]:
        return {
            "Breaks": self.breaks,
            "Recompiles": self.recompiles,
            "Left to ATen": self.fallbacks,
            "Notes": self.notes,
        }

    def __repr__(self) -> str:
        slowest = sorted(self.kernels, key=lambda kernel: -self.seconds.get(kernel.name, 0))[:SLOWEST_SHOWN]
        sections = {
            "Graphs": [f"from {graph.origins[0] if graph.origins else graph.name}" for graph in self.graphs],
            **{title: [_with_line(event) for event in events] for title, events in self._findings().items()},
            "Slowest kernels": [f"{page.duration(self.seconds.get(x.name)):>9}  {x.name}" for x in slowest],
        }
        parts = [self._summary()]
        for title, entries in sections.items():
            lines = [f"{entry}  ({n} times)" if n > 1 else entry for entry, n in Counter(entries).items()]
            if lines:
                parts.append(f"{title}\n" + textwrap.indent("\n".join(lines), "  "))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return page.fragment(self._summary(), self._findings(), self.graphs, self.kernels, self.seconds)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with each source line beside its part of the graph and its kernels."""
        Path(path).write_text(page.document(self._repr_html_()), encoding="utf-8", errors="backslashreplace")


def _with_line(event: Event) -> str:
    return "\n".join([event.text, *[f"    {origin.source}" for origin in event.origins if origin.source]])


class Explainer:
    """What `explain` returns: it calls the compiled code, and gathers the log of all its calls so far."""

    def __init__(
        self, compiled: Callable[..., object], kernel_times: Callable[[], AbstractContextManager[Mapping[str, float]]]
    ) -> None:
        self._compiled = compiled
        self._kernel_times = kernel_times
        self._events = list[Event]()

    def __call__(self, *args: object, **kwargs: object) -> Explanation:
        with log.listening(self._events.append), self._kernel_times() as seconds, warnings.catch_warnings():
            warnings.simplefilter("ignore", CompileWarning)  # they become notes
            explanation = Explanation(result=self._compiled(*args, **kwargs), seconds=seconds)
        kernels = {(event.name, event.text): event for event in self._events if event.stage == "kernels"}
        for event in (*[event for event in self._events if event.stage != "kernels"], *kernels.values()):
            if event.stage in FIELDS:
                getattr(explanation, FIELDS[event.stage]).append(event)
        return explanation
