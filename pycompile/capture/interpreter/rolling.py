"""Rolls a `for` loop: after its first trip, one more with a symbolic index stands for all the others.

What the first trip has changed is taken to be what the loop carries. The symbolic trip starts from placeholders for it,
and must end in the same state, with nothing else changed. By induction, each real trip then makes the same calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import cast

import torch

from pycompile.capture.bytecode.decode import live_slots
from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.steps import LeaveIfExhausted
from pycompile.capture.interpreter.counted import COUNTABLE, MAX_PEELED, Trips, is_long, trips_of
from pycompile.capture.interpreter.frame_state import FrameState, Path, is_same, is_store, is_tuple, seen
from pycompile.capture.interpreter.loop_body import LoopBody
from pycompile.capture.interpreter.rolled import Site, Stacked
from pycompile.capture.interpreter.subgraphs import reaches, restrides_older
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.trip_floats import TripFloats
from pycompile.capture.interpreter.values import INTROSPECTION, LazyValue, Raised
from pycompile.errors import Unsupported
from pycompile.graph import Modes, leaves_of
from pycompile.symbolic.expr import Size, substitute, symbols
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import at_most
from pycompile.symbolic.trips import LastTripDiffers, TripSymbol
from pycompile.tracing.standin import Memory, StandIn

MIN_CALLS = 128  # in all its trips. A shorter loop is unrolled, so that its trips fuse
MAX_LAYERS = 128  # trips, up to which a loop that reads new inputs may well be one over layers

RunTrip = Callable[[], bool]  # interprets the frame, and tells whether it has come back to the loop's head


def _ambient(t: Trace) -> Hashable:
    """What a trip must leave as it is, beside the program's objects."""
    recorder = t.recorder
    effects = len(t.heap.effects) - sum(map(is_store, t.heap.effects))
    return effects, Modes.current(), recorder.switches.changed, recorder.autocast_depth, id(t.handled)


@dataclasses.dataclass(eq=False, repr=False)
class _Watch:
    """A loop as it was before its latest trip."""

    iterator: object
    site: Site
    slots: set[int]
    state: FrameState | None = None  # None once it is left to unroll
    done: int = 0
    ambient: Hashable = None
    calls: int = 0
    inputs: int = 0
    writes: dict[Memory, int] = dataclasses.field(default_factory=dict)


def roll(t: Trace, frame: Frame, run_trip: RunTrip) -> None:
    """At the head of a loop. If it is rolled, the frame is left as after the last trip."""
    iterator = cast("Iterator[object]", frame.stack[-1])
    if type(iterator) not in COUNTABLE:
        return
    watch = cast("_Watch | None", t.loops.watched.get(id(iterator)))
    if watch is None:
        watch = t.loops.watched[id(iterator)] = _begin(t, frame, iterator)
    elif watch.state:
        watch.done += 1
        trips = trips_of(t.recorder, iterator)
        if not trips or watch.ambient != _ambient(t) or not _is_worthwhile(t, watch, trips.left):
            watch.state = None
        elif watch.done >= watch.site.peeled and not _reads_new_inputs(t, watch, trips.left):
            _Roller(t, frame, watch, trips).roll(run_trip)
            watch.state = None
        if watch.state:
            watch.state = FrameState(t, frame, watch.slots) if watch.done < MAX_PEELED else None
    if watch.state:
        watch.calls, watch.inputs = len(t.recorder.graph.nodes), len(t.inputs.tensors())
        watch.writes = dict(t.recorder.writes)


def _begin(t: Trace, frame: Frame, iterator: Iterator[object]) -> _Watch:
    watch = _Watch(iterator, Site(t.loops.dynamism, frame, t.stack.break_step), set())
    code = frame.function.__code__
    trips = trips_of(t.recorder, iterator) if t.may_roll and watch.site.may_nest else None
    if trips and is_long(trips.left) and INTROSPECTION.isdisjoint(code.co_names):
        watch.slots = live_slots(frame.program, frame.index) | ({0} if "__class__" in code.co_freevars else set())
        watch.state, watch.ambient = FrameState(t, frame, watch.slots), _ambient(t)
    return watch


def _is_worthwhile(t: Trace, watch: _Watch, left: Size) -> bool:
    calls = len(t.recorder.graph.nodes) - watch.calls
    left = t.scope.simplify(left)
    if isinstance(left, int) and calls * (left + watch.done) < MIN_CALLS:
        return False
    return calls > 0 and at_most(2 + watch.site.peels_last, left)


def _reads_new_inputs(t: Trace, watch: _Watch, left: Size) -> bool:
    """Such a loop is watched for another trip, which is cheaper than tracing again."""
    is_short = isinstance(left, int) and left < MAX_LAYERS
    return is_short and len(t.inputs.tensors()) > watch.inputs


def _as_size(value: object) -> Size | None:
    value = seen(value)
    return from_torch(cast(int, value)) if type(value) in (int, torch.SymInt) else None


class _Roller:
    """The symbolic trip of one loop."""

    def __init__(self, t: Trace, frame: Frame, watch: _Watch, trips: Trips) -> None:
        assert watch.state
        self.t, self.frame, self.trips = t, frame, trips
        self.watch, self.site, self.first = watch, watch.site, watch.state
        self.count = trips.left - self.site.peels_last
        self.index = TripSymbol(f"t{t.stack.steps}", watch.done, watch.done + self.count - 1)
        self.passed = self.index.expr - watch.done  # trips, of those that it stands for
        self.floats = TripFloats(self.index)
        self.body = LoopBody(t, watch.site, self.floats)
        self.tensors: dict[Path, StandIn] = {}  # placeholders
        self.reals: dict[Path, object] = {}
        self.integers: dict[Path, Size | None] = {}  # the next value of each that changes, unless no trip reads it
        self.lists: list[tuple[list[object], Stacked]] = []
        self.last_items: dict[int, StandIn] = {}  # placeholders, by the id of the list

    def roll(self, run_trip: RunTrip) -> None:
        t = self.t
        start = self._state()
        if not (start.is_whole and self.first.is_whole):
            return
        for items in self._grown_lists(start):
            self._seal(items)
        start, effects = self._state(), len(t.heap.effects)
        start.set(self._placeholders(start))
        start = self._state()

        try:
            t.loops.floats.append(self.floats)
            self._run(run_trip, self.passed)
            t.loops.floats.pop()
            end = self._state()
            self._require_no_side_effects(start, end, effects)
            self._require_repetition(start, end)
            del t.heap.effects[effects:]  # they are stores, and those that change anything are made again
            end.set(self._results(end))
            if self.site.peels_last:
                self._run(run_trip, self.count)
        except LastTripDiffers as unsupported:
            self.site.peel_last(unsupported.cause)
        except Unsupported as unsupported:
            self.site.unroll(unsupported.cause)
        except Raised as raised:
            self.site.unroll(f"it raises {type(raised.exception).__name__}")
        self.trips.skip(self.trips.left)
        self.site.steps = range(self.site.steps.start, t.stack.steps + 1)
        t.loops.sites.append(self.site)

    def _run(self, run_trip: RunTrip, position: Size) -> None:
        frame = self.frame
        iterator, depth = frame.stack[-1], len(frame.stack)
        frame.stack.append(self.trips.item(position))
        for row in leaves_of(StandIn, frame.stack[-1]):  # which is not the very piece that `unbind` has made
            self.t.heap.seal(row, functools.partial(self.site.unroll, "the identity of a row matters"))
        frame.index += 1
        if not run_trip() or len(frame.stack) != depth or frame.stack[-1] is not iterator:
            self.site.unroll("it ends early")

    def _state(self) -> FrameState:
        return FrameState(self.t, self.frame, self.watch.slots)

    def _grown_lists(self, now: FrameState) -> list[list[object]]:
        """The lists of tensors that the last trip has made longer by one."""
        lists = [x for key, x in now.lists.items() if self.first.lengths.get(key) == len(x) - 1]
        return [x for x in lists if type(x[-1]) is StandIn and {*map(type, x)} <= {StandIn, Stacked, LazyValue}]

    def _seal(self, items: list[object]) -> None:
        last = functools.partial(self._last_item, items, cast(StandIn, items[-1]))
        self.lists.append((items, Stacked(self.passed, functools.cache(last))))
        items.append(self.lists[-1][1])
        self.t.heap.seal(items, functools.partial(self.site.unroll, "a list that it fills is not just stacked"))

    def _last_item(self, items: list[object], initial: StandIn) -> StandIn:
        return self.last_items.setdefault(id(items), self.body.carry(initial))

    def _placeholders(self, start: FrameState) -> dict[Path, object]:
        """For the tensors and numbers that the last trip has changed. Anything else must stay as it is now."""
        read = live_slots(self.frame.program, self.frame.index + 1)
        values: dict[Path, object] = {}
        for path, value in start.leaves.items():
            old = self.first.leaves.get(path)
            if is_same(old, value) or not start.can_set(path):
                continue
            if type(value) is StandIn:
                values[path] = self.tensors[path] = self.body.carry(value)
            elif type(value) is float:
                self.t.inputs.specialize(set(symbols(self.count)))
                values[path] = self.reals[path] = self.floats.carry(value)
            elif (size := _as_size(value)) is not None:
                if isinstance(path[0], int) and path[0] not in read:
                    self.integers[path] = None
                elif (old_size := _as_size(old)) is not None:
                    values[path] = to_torch(size + (size - old_size) * self.passed)
                    self.integers[path] = size + (size - old_size) * (self.passed + 1)
        return values

    def _require_no_side_effects(self, start: FrameState, end: FrameState, effects: int) -> None:
        """`effects` counts those before the symbolic trip."""
        t = self.t
        if _ambient(t) != self.watch.ambient or restrides_older(t, self.body.start):
            self.site.unroll("it has side effects")
        replaced = [x for path, x in start.holders.items() if end.holders.get(path) is not x and not is_tuple(x)]
        if reaches(t, [effect.args for effect in t.heap.effects[:effects]], replaced):
            self.site.unroll("it stores a new container in each trip")

    def _require_repetition(self, start: FrameState, end: FrameState) -> None:
        peel = functools.partial(self.site.peel, self.watch.done)
        before = self.body.writes
        if any(self.watch.writes.get(x) == count != self.t.recorder.writes[x] for x, count in before.items()):
            peel("it writes to a tensor in some trips only")  # which a copy in place of a view would not notice
        if not end.has_form_of(start, self.first):
            peel("it changes the structure of its variables")
        for path, value in end.leaves.items():
            if path in self.tensors:
                holds = self.body.hand_on(self.tensors[path], seen(value))
            elif path in self.reals:
                holds = self.floats.hand_on(self.reals[path], seen(value))
            elif path in self.integers:
                holds = (size := _as_size(value)) is not None and self.integers[path] in (None, size)
            else:
                holds = is_same(value, start.leaves[path])
            if not holds:
                peel("a variable changes in a way that does not repeat")
        for items, stacked in self.lists:
            last = self.last_items.get(id(items))
            if items[-2] is not stacked or type(items[-1]) is not StandIn:
                self.site.unroll("it does not append one tensor in each trip")
            if last is not None and not self.body.hand_on(last, items[-1]):
                peel("the tensors that it appends differ")
        grown = {id(items) for items, _ in self.lists}
        if any(
            len(start.lists[key]) != start.lengths[key]
            for key in start.lists.keys() & self.t.heap.sealed.keys() - grown
        ):
            peel("it appends to a list in some trips only")

    def _results(self, end: FrameState) -> dict[Path, object]:
        """Records the loop, and gives what its variables are afterwards."""
        leave = cast(LeaveIfExhausted, self.frame.instruction.steps[-1])
        later = live_slots(self.frame.program, leave.target)
        appended = [cast(StandIn, items.pop()) for items, _ in self.lists]
        stacks = self.body.record(self.count, appended)
        for (_, stacked), value, rows in zip(self.lists, appended, stacks, strict=True):
            stacked.count, stacked.rows, stacked.like = self.count, rows, value._meta._replace(offset=0)
            stacked.last = functools.cache(functools.partial(self.body.last_of, value, rows))
        values: dict[Path, object] = {
            path: self.body.result_for(placeholder, is_used=not isinstance(path[0], int) or path[0] in later)
            for path, placeholder in self.tensors.items()
        }
        values |= {path: self.floats.result_for(placeholder) for path, placeholder in self.reals.items()}
        for path in self.integers:
            values[path] = to_torch(substitute(cast(Size, _as_size(end.leaves[path])), {self.index: self.index.last}))
        return values
