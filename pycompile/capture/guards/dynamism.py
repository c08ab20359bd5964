"""Which sizes and numbers are symbolic, from what earlier calls have shown."""

from __future__ import annotations

import dataclasses
from typing import Any

from pycompile.capture.guards.sources import Source


@dataclasses.dataclass(eq=False, repr=False)
class Dynamism:
    """Decides which numbers are symbolic. It lasts across the traces of one frame, to see what changes."""

    setting: bool | None
    trusts_data: bool = True  # until an assumption about a size that depends on data has failed
    may_guess: bool = True  # that tensors have elements, where the program asks. Until a graph that did has failed
    has_guessed: bool = False
    guessed: frozenset[tuple[str, int]] = frozenset()  # see `Site.is_guessed`
    seen: dict[tuple[str, int, int], Any] = dataclasses.field(default_factory=dict)
    fixed: set[str] = dataclasses.field(default_factory=set)  # sources whose values some operator must know
    appended: set[str] = dataclasses.field(default_factory=set)  # tensors whose strides may come to hold spare room
    uneven: set[str] = dataclasses.field(default_factory=set)  # sizes that differ among the tensors of a list
    changed_sizes: set[object] = dataclasses.field(default_factory=set)  # the values that changing sizes have had
    new_sizes: dict[tuple[str, int, int], bool] = dataclasses.field(
        default_factory=dict
    )  # and if each is an argument's
    nests: bool = False  # whether loops and branches may become nested plans
    has_library: bool = True  # whether the code may call ATen, as an exported model's may not
    placeholders: frozenset[int] = frozenset()  # the ids of real inputs whose values and sizes mean nothing
    may_break: bool = True  # whether a graph break may be chosen for speed
    peeled: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)  # see `Site.peeled`
    last_peeled: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    def varies(self, source: Source, value: object, dim: int = -1, rank: int = 0, from_start: bool = True) -> bool:
        key = (source.name, dim, rank)
        is_size = dim >= 0
        if key not in self.seen and is_size and from_start and self.setting is None:
            self.seen[key] = None if self._is_likely_to_change(value, source.is_argument) else value
            self.new_sizes[key] = source.is_argument
        if (before := self.seen.setdefault(key, value)) != value:
            self.seen[key] = None
            if is_size:
                self.changed_sizes |= {before, value} - {None}
        return self.setting is not False and (self.seen[key] is None or (bool(self.setting) and from_start))

    def has_varied(self, source: Source) -> bool:
        """Whether an earlier trace has seen this number change."""
        return self.seen.get((source.name, -1, 0), 0) is None

    def _is_likely_to_change(self, size: object, is_argument: bool) -> bool:
        """For a size that is new to a frame whose other sizes change, such as that of a mask or a KV cache."""
        return size not in (None, 0, 1) and (size in self.changed_sizes or (is_argument and bool(self.changed_sizes)))

    def reconsider(self) -> bool:
        """After a trace, frees the new sizes that it met before it saw others change. True if it must start again."""
        likely = [
            key for key, of_argument in self.new_sizes.items() if self._is_likely_to_change(self.seen[key], of_argument)
        ]
        self.seen |= dict.fromkeys(likely)
        self.new_sizes.clear()
        return bool(likely)

    def distrust_data(self) -> None:
        """After a failed assumption, gives up the guesses about branches first, and then all sizes from data."""
        self.trusts_data = self.may_guess and self.has_guessed
        self.may_guess = False

    def learn_from(self, other: Dynamism) -> None:
        self.seen |= {key: value if self.seen.get(key, value) == value else None for key, value in other.seen.items()}
        self.has_guessed |= other.has_guessed
        self.fixed |= other.fixed
        self.appended |= other.appended
        self.uneven |= other.uneven
        self.changed_sizes |= other.changed_sizes
