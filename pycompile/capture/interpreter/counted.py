"""Iterators whose items are a function of their position, so that one symbolic item can stand for all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, cast

import torch

from pycompile.capture.interpreter.recorder import MAX_NODES, Recorder
from pycompile.capture.interpreter.values import CannotRebuild
from pycompile.errors import Unsupported
from pycompile.graph import Modes
from pycompile.graph.leafness import as_piece, is_stale_piece
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, hint
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import at_most, current_scope, depends_on_data, less, specialize
from pycompile.tracing.standin import StandIn

MIN_TRIPS = 16  # of a loop that is rolled, unless their number is symbolic
MIN_SYMBOLIC_TRIPS = 4
MAX_PEELED = 3  # first trips, which are traced one by one

GiveUp = Callable[[str], NoReturn]  # it is told the cause

RANGE_ITERATOR, TUPLE_ITERATOR = type(iter(range(0))), type(iter(()))


def is_long(count: Size) -> bool:
    """Whether a loop of so many trips may be worth rolling."""
    count = current_scope().simplify(count)
    return not depends_on_data(count) and hint(count) >= (MIN_TRIPS if isinstance(count, int) else MIN_SYMBOLIC_TRIPS)


class Counted:
    """An iterator that fixes its length, and makes its items, only once it is clear that no loop is rolled."""

    def __init__(self, count: Size) -> None:
        self.count = count
        self.position: Size = 0

    def item(self, position: Size) -> object:
        raise NotImplementedError

    def items(self) -> Sequence[object]:
        raise NotImplementedError

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> object:
        if depends_on_data(self.count):
            raise Unsupported("a loop whose number of trips depends on a tensor's values", "Keep it in tensors.")
        position = self.position
        is_unrolled = isinstance(position, int) and position > MAX_PEELED
        if not less(position, specialize(self.count) if is_unrolled else self.count):
            raise StopIteration
        self.position += 1
        return self.items()[cast(int, position)] if is_unrolled else self.item(position)

    def __reduce__(self) -> tuple[object, ...]:
        try:
            return iter, (self.items()[specialize(self.position) :],)
        except Unsupported:
            raise CannotRebuild(self) from None


class Indices(Counted):
    """Iterates over a `range` with symbolic bounds."""

    stands_for = RANGE_ITERATOR

    def __init__(self, start: Size, step: int, count: Size) -> None:
        super().__init__(count)
        self.start = start
        self.step = step

    def item(self, position: Size) -> object:
        return to_torch(self.start + self.step * position)

    def items(self) -> Sequence[object]:
        start = specialize(self.start)
        return range(start, start + self.step * specialize(self.count), self.step)


class Rows(Counted):
    """Iterates over a tensor, whose rows eager takes at once and so under the modes of this moment.

    A write to a tensor with gradients spoils eager's rows for autograd. Taking one after that calls `give_up`.
    """

    stands_for = TUPLE_ITERATOR

    def __init__(self, recorder: Recorder, tensor: StandIn, dim: int, modes: Modes, give_up: GiveUp) -> None:
        super().__init__(from_torch(tensor.shape[dim]))
        self.recorder, self.tensor, self.dim, self.modes = recorder, tensor, dim, modes
        self._give_up, self._version = give_up, tensor._version
        self._rows: Sequence[object] | None = None

    def _call(self, function: object, *args: object) -> object:
        if self.modes.grad and self.tensor.requires_grad and self.tensor._version != self._version:
            self._give_up("it writes to the tensor whose rows it takes")
        with Modes.restored():
            self.modes.apply()
            return self.recorder.call(function, (self.tensor, self.dim, *args), {})

    def item(self, position: Size) -> object:
        row = cast(StandIn, self._call(torch.select, to_torch(position)))
        return as_piece(row) if self.modes.grad else row

    def items(self) -> Sequence[object]:
        if self._rows is None:
            require_few_rows(self.count)
            self._rows = cast("Sequence[object]", self._call(torch.unbind))
        return self._rows


def require_few_rows(count: Size) -> None:
    if hint(count) > MAX_NODES:
        raise Unsupported(f"iterating over a tensor of more than {MAX_NODES} rows")


class Trips(NamedTuple):
    """What an iterator has left. Positions count from its next item."""

    left: Size
    item: Callable[[Size], object]
    skip: Callable[[Size], None]


def trips_of(recorder: Recorder, iterator: Iterator[object]) -> Trips | None:
    if type(iterator) is not enumerate:
        return _trips_of(recorder, iterator, set())
    inner, start = cast("tuple[Iterator[object], int]", iterator.__reduce__()[1])
    trips = _trips_of(recorder, inner, set())  # once that is exhausted, the count no longer shows
    return trips and trips._replace(item=lambda position: (to_torch(start + position), trips.item(position)))


def _trips_of(recorder: Recorder, iterator: object, seen: set[int]) -> Trips | None:
    if id(iterator) in seen or recorder.heap.is_external(iterator):
        return None
    seen.add(id(iterator))
    if isinstance(iterator, Counted):
        start = iterator.position
        skip = functools.partial(setattr, iterator, "position")
        return Trips(iterator.count - start, lambda at: iterator.item(start + at), lambda count: skip(start + count))
    if type(iterator) is zip:
        parts = [_trips_of(recorder, x, seen) for x in cast("Sequence[object]", iterator.__reduce__()[1])]
        return _zipped([x for x in parts if x]) if parts and all(parts) else None
    if type(iterator) not in (RANGE_ITERATOR, TUPLE_ITERATOR):
        return None
    _, (items,), *state = cast("tuple[object, tuple[Sequence[object]], int | None]", iterator.__reduce__())
    done = (state[0] or 0) if state else 0
    whole = Indices(items.start, items.step, len(items)) if type(items) is range else _as_rows(recorder, items)
    advance = iterator.__setstate__  # type: ignore[attr-defined]
    if whole is None:
        return None
    return Trips(len(items) - done, lambda at: whole.item(done + at), lambda n: advance(done + specialize(n)))


def _as_rows(recorder: Recorder, pieces: Sequence[object]) -> Rows | None:
    """The tensor that the pieces are all of, in order, if `unbind` has made them."""
    picks = (
        [x._node for x in pieces if type(x) is StandIn and x._node and x._node.args] if len(pieces) >= MIN_TRIPS else []
    )
    if not picks or len(picks) < len(pieces):
        return None
    if not {id(x) for effect in recorder.heap.effects for x in effect.args}.isdisjoint(map(id, pieces)):
        return None  # one may have a hook
    call = next(iter(picks[0].operands), None)
    if call is None or call.target not in (torch.unbind, torch.Tensor.unbind) or not call.modes or not call.args:
        return None
    tensor, dim = recorder.stand_ins[call.operand(0)], (*call.args[1:], call.kwargs.get("dim", 0))[0]
    if not isinstance(dim, int) or tensor._node is not call.args[0] or tensor._meta.shape[dim] != len(pieces):
        return None
    if is_stale_piece(cast(StandIn, pieces[0])) or any(x.args != (call, at) for at, x in enumerate(picks)):
        return None
    return Rows(recorder, tensor, dim, call.modes, _refuse)


def _refuse(cause: str) -> NoReturn:
    raise Unsupported(cause)


def _zipped(parts: Sequence[Trips]) -> Trips | None:
    counts = {part.left for part in parts}
    if len(counts) > 1 and any(map(depends_on_data, counts)):
        return None

    def skip(count: Size) -> None:
        for part in parts:
            part.skip(count)

    left = functools.reduce(lambda a, b: a if at_most(a, b) else b, [part.left for part in parts])
    return Trips(left, lambda position: tuple([part.item(position) for part in parts]), skip)


COUNTABLE = frozenset({RANGE_ITERATOR, TUPLE_ITERATOR, zip, enumerate, Indices, Rows})
