"""Which sizes and numbers are symbolic, from what earlier calls have shown."""

from __future__ import annotations

import dataclasses
from typing import Any

from pycompile.capture.guards.sources import Source


@dataclasses.dataclass
class Dynamism:
    """Decides which numbers are symbolic. It lasts across the traces of one frame, to see what changes."""

    setting: bool | None
    trusts_data: bool = True  # until an assumption about a size that depends on data has failed
    seen: dict[tuple[str, int, int], Any] = dataclasses.field(default_factory=dict)
    fixed: set[str] = dataclasses.field(default_factory=set)  # sources whose values some operator must know
    appended: set[str] = dataclasses.field(default_factory=set)  # tensors whose strides may come to hold spare room

    def varies(self, source: Source, value: object, dim: int = -1, rank: int = 0, from_start: bool = True) -> bool:
        key = (source.name, dim, rank)
        if self.seen.setdefault(key, value) != value:
            self.seen[key] = None
        return self.setting is not False and (self.seen[key] is None or (bool(self.setting) and from_start))

    def learn_from(self, other: Dynamism) -> None:
        self.seen |= {key: value if self.seen.get(key, value) == value else None for key, value in other.seen.items()}
        self.fixed |= other.fixed
        self.appended |= other.appended
