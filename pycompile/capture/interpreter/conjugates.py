"""Lazy conjugates, which eager makes views and the graph makes copies. That is refused where a program could tell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pycompile.errors import NoticedLater
from pycompile.graph import Provenance
from pycompile.records import NamedTuple
from pycompile.tracing.standin import Memory, StandIn

# Calls whose outcome depends on the conjugate bit, or on where a view lies.
REVEALING = frozenset("is_conj is_neg view_as_real stride is_contiguous dim_order storage_offset as_strided".split())


class _Copy(NamedTuple):
    place: Provenance
    writes: dict[Memory, int]  # as they stood when it was made, for itself and for all that it would be a view of


class Conjugates:
    """The copies that a trace has made in place of views."""

    def __init__(self) -> None:
        self._copies: dict[Memory, _Copy] = {}
        self._noticed: list[Provenance] = []

    def add(self, copy: Memory, source: Memory, place: Provenance) -> None:
        earlier = self._copies[source].writes if source in self._copies else {}
        self._copies[copy] = _Copy(place, {copy: 0, source: source.writes} | earlier)

    def note_call(self, name: str, operands: Sequence[StandIn]) -> None:
        """Takes a call that has just been traced."""
        for copy in self._among(operands) if self._copies else ():
            if name in REVEALING or any(memory.writes != count for memory, count in copy.writes.items()):
                self._noticed.append(copy.place)

    def refuse_if_noticed(self, outputs: Iterable[StandIn | None]) -> None:
        """Has the frame traced again, with a break at a conjugate that is written, examined or outlives the graph."""
        if places := self._noticed + [copy.place for copy in self._among(outputs)]:
            cause = "a lazily conjugated view is written, examined or kept"
            raise NoticedLater(cause, "Use torch.conj_physical.").at(places[0])

    def _among(self, tensors: Iterable[StandIn | None]) -> list[_Copy]:
        return [self._copies[x._memory] for x in tensors if x is not None and x._memory in self._copies]
