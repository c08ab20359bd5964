"""The tables of an explanation, and their form as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from pycompile.records import NamedTuple

NUMBERS = ("share", "time", "calls", "near limit")  # the columns that are aligned to the right


class Share(float):
    def __str__(self) -> str:
        return f"{self:.1%}"


Cell: TypeAlias = str | Share


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "not timed"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    shown: int | None = None  # how many rows come before "more"

    def __str__(self) -> str:
        rows = [[*map(str, row)] for row in (self.columns, *self.rows[: self.shown])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'>' if x in NUMBERS else '<'}{width}" for x, width in zip(self.columns, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        hidden = len(self.rows) + 1 - len(rows)
        return "\n  ".join(filter(None, [self.title, *lines, f"and {hidden} more" if hidden else "", self.note]))
