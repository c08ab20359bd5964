"""Immutable dataclasses that are quick to define, since every start pays for each class that it imports."""

from __future__ import annotations

import dataclasses
from typing import dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Record:
    """A dataclass that compares, hashes and prints by its fields, and that only the type checker holds frozen.

    `dataclass(frozen=True)` compiles six methods for each class, which takes four times as long.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False, kw_only=kw_only)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
