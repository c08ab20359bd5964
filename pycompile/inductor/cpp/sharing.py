"""Gives one function to kernels that differ only in some constants, such as a model's layers of several widths.

The printer marks the constants whose values the C++ compiler gains little from. Those in which otherwise equal kernels
differ become arguments, and the others are written out.
"""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.records import NamedTuple

MARK = "@"
MAX_PASSED = 12  # more would crowd the registers


class Shared(NamedTuple):
    body: str
    constants: tuple[int, ...]  # its further arguments


def marked(constant: int) -> str:
    return f"{MARK}{constant}{MARK}" if constant > 0 else str(constant)


def shared_bodies(kernels: Sequence[tuple[str, int]]) -> list[Shared]:
    """Takes each kernel's marked body, and the number of arguments that it has so far."""
    pieces = [body.split(MARK) for body, _ in kernels]
    groups: dict[tuple[int, tuple[str, ...]], list[int]] = {}
    for position, (_, count) in enumerate(kernels):
        groups.setdefault((count, tuple(pieces[position][::2])), []).append(position)
    result = [Shared("".join(parts), ()) for parts in pieces]
    for (count, texts), members in groups.items():
        # For each mark, its constant in each member. Marks that always agree share an argument.
        columns = list(zip(*[pieces[member][1::2] for member in members], strict=True))
        passed = [column for column in dict.fromkeys(columns) if len(set(column)) > 1]
        if not 0 < len(passed) <= MAX_PASSED:
            continue
        names = {column: f"constant{at}" for at, column in enumerate(passed, count)}
        declarations = [f"  const i64 {name} = arguments[{at}];\n" for at, name in enumerate(names.values(), count)]
        rest = [names.get(column, column[0]) + text for column, text in zip(columns, texts[1:], strict=True)]
        body = "".join([*declarations, texts[0], *rest])
        for row, member in enumerate(members):
            result[member] = Shared(body, tuple(int(column[row]) for column in passed))
    return result
