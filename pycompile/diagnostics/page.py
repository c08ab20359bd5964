"""An explanation as HTML. It has no scripts and loads nothing, and all text passes through `_tag`, which escapes it."""

from __future__ import annotations

import functools
import html
from collections.abc import Mapping, Sequence

from pycompile.diagnostics.log import Event
from pycompile.diagnostics.tables import NUMBERS, Cell, Share, Table, duration
from pycompile.graph import Origin

STYLE = """
.pycompile { font: 14px/1.45 system-ui, sans-serif; text-align: left }
.pycompile table { border-collapse: collapse; table-layout: fixed; width: 100% }
.pycompile :is(th, td) { border-top: 1px solid #8885; padding: 6px 10px; text-align: left; vertical-align: top }
.pycompile pre { font: 12px/1.4 ui-monospace, monospace; margin: 0; overflow-wrap: anywhere; white-space: pre-wrap }
.pycompile details pre { max-height: 24em; overflow: auto; white-space: pre }
.pycompile small { display: block; opacity: .65; overflow-wrap: anywhere }
.pycompile summary { cursor: pointer }
.pycompile li { margin-bottom: 6px }
.pycompile .times { table-layout: auto; width: auto }
.pycompile .times :is(th, td) { padding: 3px 10px }
.pycompile .times .number { font-variant-numeric: tabular-nums; text-align: right; white-space: nowrap }
.pycompile .times .words { overflow-wrap: anywhere }
.pycompile .times meter { float: left; height: 1.45em; margin-left: 0 }
.pycompile meter { margin: 0 8px; vertical-align: middle }
"""


class Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: str, **attributes: object) -> Markup:
    opening = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def short_name(label: str) -> str:
    return label.removeprefix("pycompile ").partition(" at ")[0]


def _table(table: Table) -> list[Markup]:
    def cell(kind: str, column: str, value: Cell) -> Markup:
        content = [_tag("meter", value=f"{value:.4f}"), str(value)] if isinstance(value, Share) else [value]
        return _tag(kind, *content, class_="number" if column in NUMBERS else "words")

    def rows(kind: str, rows: Sequence[Sequence[Cell]]) -> list[Markup]:
        return [_tag("tr", *map(functools.partial(cell, kind), table.columns, row)) for row in rows]

    head, body = rows("th", [table.columns]), rows("td", table.rows)
    parts = [_tag("h3", table.title), _tag("table", *head, *body[: table.shown], class_="times")]
    if table.shown and (rest := body[table.shown :]):
        parts.append(_tag("details", _tag("summary", f"{len(rest)} more"), _tag("table", *head, *rest, class_="times")))
    return [*parts, _tag("small", table.note)]


def _calls_by_line(graphs: Sequence[Event]) -> dict[Origin | None, list[str]]:
    """The printed calls, by source line. A comment names the line before each run of calls."""
    calls: dict[Origin | None, list[str]] = {}
    for graph in graphs:
        comments = {f"    # {origin}: {origin.source}": origin._replace(module="") for origin in graph.origins}
        for function in graph.text.split("\n\n"):  # its subgraphs, and then itself
            current: list[str] = []
            for line in function.split("\n")[:-1]:
                if line in comments:
                    current = calls.setdefault(comments[line], [])
                elif line.startswith("    # "):  # one that only the subgraph of a Function or of control flow has
                    current = []
                else:
                    current.append(line.strip())
    return calls


def _kernel(kernel: Event, seconds: Mapping[str, float], longest: float, is_main: bool) -> Markup:
    name = short_name(kernel.name)
    took = seconds.get(kernel.name)
    if not is_main:
        return _tag("small", f"fused into {name}")
    heading = _tag("summary", name, _tag("meter", value=took or 0, max=longest), duration(took))
    return _tag("details", heading, _tag("pre", kernel.text))


def _calls(lines: Sequence[str], most: int = 8) -> list[Markup]:
    shown = _tag("pre", "\n".join(lines[:most]))
    rest = _tag("details", _tag("summary", f"{len(lines) - most} more"), _tag("pre", "\n".join(lines[most:])))
    return [shown, rest] if len(lines) > most else [shown]


def fragment(
    tables: Sequence[Table],
    summary: str,
    findings: Mapping[str, Sequence[Event]],
    graphs: Sequence[Event],
    kernels: Sequence[Event],
    seconds: Mapping[str, float],
) -> str:
    parts = [_tag("style", Markup(STYLE)), *[part for table in tables for part in _table(table)], _tag("h3", summary)]
    for title, events in findings.items():
        items = {_tag("li", x.text, *[_tag("pre", origin.source) for origin in x.origins]): None for x in events}
        if items:
            parts += [_tag("h3", title), _tag("ul", *items)]
    longest = max((seconds.get(kernel.name, 0) for kernel in kernels), default=0) or 1
    by_line = dict[Origin | None, list[str]]()
    for kernel in kernels:
        origins: Sequence[Origin | None] = kernel.origins
        for origin in origins or [None]:
            is_main = origin is None or origin == kernel.origins[-1]
            line = origin and origin._replace(module="")
            by_line.setdefault(line, []).append(_kernel(kernel, seconds, longest, is_main))
    calls = _calls_by_line(graphs)
    rows = [_tag("tr", *[_tag("th", name) for name in ("Source", "Graph", "Kernels")])]
    for origin in dict.fromkeys([*calls, *by_line]):
        source = [_tag("pre", origin.source), _tag("small", str(origin))] if origin else ["Copies and layout"]
        cells = source, _calls(calls.get(origin, [])), dict.fromkeys(by_line.get(origin, []))
        rows.append(_tag("tr", *[_tag("td", *cell) for cell in cells]))
    return _tag("div", *parts, *[_tag("table", *rows)] * (len(rows) > 1), class_="pycompile")


def document(body: str) -> str:
    head = Markup('<meta charset="utf-8"><meta name="color-scheme" content="light dark">'), _tag("title", "pycompile")
    return "<!doctype html>" + _tag("html", _tag("head", *head), _tag("body", Markup(body)), lang="en")
