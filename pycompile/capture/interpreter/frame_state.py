"""All that a frame's code can reach of what the trace has made, as a tree that can be compared and changed."""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.guards.sources import MISSING, cell_contents
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import SYMBOLIC, LazyValue
from pycompile.capture.python_types import SINGULAR, container_kind, is_a, is_bound_builtin, is_scalar
from pycompile.capture.replay import set_cell
from pycompile.records import NamedTuple
from pycompile.symbolic.node import from_torch
from pycompile.tracing.standin import StandIn

MAX_PLACES = 20_000
MAX_DEPTH = 50

# The first step of a path: a slot's number, or the name of another root. Positions among parts follow.
Path = tuple[int | str, ...]
Setter = Callable[[object], object]


class Part(NamedTuple):
    value: object
    set: Setter | None = None


def seen(value: object) -> object:
    """What the trace has made of a value so far. It adds no guard."""
    return value.traced if type(value) is LazyValue and value.traced is not MISSING else value


def is_same(a: object, b: object) -> bool:
    a, b = seen(a), seen(b)
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is torch.SymInt:
        return from_torch(a) == from_torch(b)
    return is_scalar(a) and repr(a) == repr(b)


def is_store(effect: Effect) -> bool:
    """Whether it sets an attribute, a global or another named entry of an external object."""
    return effect.function is dict.__setitem__ and type(effect.args[1]) is str


def is_tuple(value: object) -> bool:
    """Whether it is nothing but its items, so that a changed copy can take its place."""
    return type(value) is tuple or (
        isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "__dict__")
    )


def _parts(value: object) -> Iterator[Part]:
    kind = container_kind(value)
    if kind in (list, collections.deque):
        yield from (
            Part(x, functools.partial(kind.__setitem__, value, at)) for at, x in enumerate(kind.__iter__(value))
        )
    elif is_a(value, dict):
        for key, item in kind.items(value):
            yield from (Part(key), Part(item, functools.partial(kind.__setitem__, value, key)))
    elif kind:
        yield from map(Part, kind.__iter__(value))
    elif type(value) is types.CellType:
        yield Part(cell_contents(value), functools.partial(set_cell, value))
    elif type(value) is types.FunctionType:
        yield from map(Part, (value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__))
    has_dict = bool(type(value).__dictoffset__)
    if has_dict:
        yield Part(object.__getattribute__(value, "__dict__"))
    if kind or type(value) in (types.CellType, types.FunctionType):
        return
    if not has_dict or any(vars(base).get("__slots__") or base is functools.partial for base in type(value).__mro__):
        yield from map(Part, gc.get_referents(value))


class FrameState:
    """The objects behind some slots, the stack and the side effects, by which alone external ones change."""

    def __init__(self, t: Trace, frame: Frame, slots: Collection[int]) -> None:
        self.heap = t.heap
        self.leaves: dict[Path, object] = {}
        self.holders: dict[Path, object] = {}  # each at the first path that leads to it
        self.forms: dict[Path, object] = {}  # equal if holders differ at most in their leaves
        self.lists: dict[int, list[object]] = {}  # by their ids, sealed ones too
        self.lengths: dict[int, int] = {}
        self.is_whole = True  # unless something keeps a state that cannot be seen, as an iterator does
        self._setters: dict[Path, Setter | None] = {}
        self._first_paths: dict[int, Path] = {}
        for slot in sorted(slots):
            self._visit((slot,), Part(frame.slots[slot], functools.partial(frame.slots.__setitem__, slot)))
        for at, value in enumerate(frame.stack):
            if not hasattr(type(value), "__next__"):  # those of loops, which no other code can reach from there
                self._visit(("stack", at), Part(value, functools.partial(frame.stack.__setitem__, at)))
        stores = {(id(x.args[0]), x.args[1]): x.args for x in t.heap.effects if is_store(x)}
        for (table, name), (target, _, value) in stores.items():
            self._visit((f"{table}.{name}",), Part(value, functools.partial(self._store, target, name)))
        others = tuple([effect.args for effect in t.heap.effects if not is_store(effect)])
        self._visit(("others",), Part((others, t.context_changes, t.cached_calls)))

    def _store(self, target: object, name: str, value: object) -> None:
        self.heap.write(target, dict.__setitem__, name, value, key=name, value=value)

    def _is_leaf(self, value: object) -> bool:
        if type(value) in (StandIn, LazyValue, Trace, *SYMBOLIC) or is_scalar(value):
            return True
        if self.heap.source_of(value) or id(value) in self.heap.sealed:
            return True
        return is_a(value, SINGULAR) and not is_bound_builtin(value)

    def _visit(self, path: Path, part: Part) -> None:
        value = part.value
        self._setters[path] = part.set
        if type(value) is list and not self.heap.source_of(value):
            self.lists[id(value)], self.lengths[id(value)] = value, len(value)
        if self._is_leaf(value):
            self.leaves[path] = value
        elif hasattr(type(value), "__next__") or len(self._setters) > MAX_PLACES or len(path) > MAX_DEPTH:
            self.is_whole = False
        elif not is_tuple(value) and self._first_paths.setdefault(id(value), path) != path:
            self.forms[path] = self._first_paths[id(value)]
        else:
            parts = list(_parts(value))
            self.holders[path] = value
            self.forms[path] = type(value), len(parts)
            for position, inner in enumerate(parts):
                self._visit((*path, position), inner)

    def can_set(self, path: Path) -> bool:
        return self._setters[path] is not None or (is_tuple(self.holders.get(path[:-1])) and self.can_set(path[:-1]))

    def set(self, values: Mapping[Path, object]) -> None:
        """Changes the program's objects. Tuples are replaced."""
        for path, value in values.items():
            while (setter := self._setters[path]) is None:
                path, position = path[:-1], int(path[-1])
                old = self.holders[path]
                assert isinstance(old, tuple)
                value = self.holders[path] = tuple.__new__(type(old), (*old[:position], value, *old[position + 1 :]))
            setter(value)

    def has_form_of(self, earlier: FrameState, first: FrameState) -> bool:
        """Whether only leaves have changed. What was there at `first` may be known elsewhere, so it must stay."""
        if not self.is_whole or self.forms != earlier.forms or self.leaves.keys() != earlier.leaves.keys():
            return False
        known = [path for path, x in earlier.holders.items() if id(x) in first._first_paths]
        return all(self.holders[path] is earlier.holders[path] for path in known)
