"""The trace's view of objects that existed before it. Reads add guards. Writes go to an overlay, and to a log that
the compiled code replays."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from pycompile.capture.guards.checks import GuardKind, GuardSet, Once
from pycompile.capture.guards.queries import is_dense, stored_items, stored_values
from pycompile.capture.guards.sources import (
    FETCHES,
    MISSING,
    Source,
    SourceKind,
    cell_contents,
    class_lookup,
    instance_dict,
    native_attribute,
)
from pycompile.capture.interpreter.inputs import Inputs
from pycompile.capture.interpreter.values import (
    CannotRebuild,
    LazyValue,
    TracedArray,
    Unbuilt,
    Unread,
    checked_length,
)
from pycompile.capture.proxies import ObjectId
from pycompile.capture.python_types import (
    IMMUTABLE_TYPE_FLAG,
    SINGULAR,
    container_kind,
    is_a,
    is_bound_builtin,
    is_foreign,
    is_nan,
    is_scalar,
    is_told_apart_by_repr,
)
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple
from pycompile.tracing.standin import StandIn

NUMBER_CLASSES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
KEY_METHODS = ("__hash__", "__eq__")
# With those that make text, which `text` routes through the interpreter, these are all that C code calls on data.
DATA_METHODS = (
    *KEY_METHODS,
    *[f"__{name}__" for name in "ne lt le gt ge bool len iter index int float complex pow".split()],
)


class Effect(NamedTuple):
    """A side effect: a call that the frame code makes after the graph has run."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


# In the log, this marks a step that has nothing to replay, yet like a side effect must stay out of subgraphs.
NOT_IN_SUBGRAPHS = Effect(bool, ())


def is_constant(value: Any) -> bool:
    """Whether the guards can hold the value itself."""
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    return value is MISSING or is_scalar(value) or is_a(value, SINGULAR)


def _overlay_key(source: Source) -> object:
    keys = {SourceKind.ENTRY: source.operand, SourceKind.ATTRIBUTE: (source.operand,), SourceKind.CONTENTS: None}
    return keys.get(source.kind, MISSING)


class Heap:
    """The trace's view of the objects that existed before it, which are called external.

    A read adds a guard. A write goes to an overlay or to a shadow copy of the container, and is logged in `effects`.
    """

    def __init__(self, guards: GuardSet, inputs: Inputs) -> None:
        self.guards = guards
        self.inputs = inputs
        self.effects: list[Effect] = []
        self.write_counts: collections.Counter[int] = collections.Counter()  # by the id of a container or its shadow
        self.external_writes = 0
        self.module_writes = 0  # to the globals of any module
        self.local_writes: list[list[Any]] = []  # each list here is given the written objects that the trace made
        self.sealed: dict[int, tuple[object, Callable[[], NoReturn]]] = {}  # see `seal`
        self._external: dict[int, tuple[Any, Source]] = {}
        self._proxies: dict[int, tuple[Any, Source]] = {}  # our own objects that stand for external ones
        self._lazy: dict[Source, LazyValue] = {}
        self._overlay: dict[int, dict[Any, Any]] = {}  # entries, fields or contents that have been written
        self._shadows: dict[int, Any] = {}  # copies of the containers that have been read whole
        self._pending: dict[int, list[Effect]] = {}  # writes that a later shadow must take in
        self._classes: dict[int, type] = {}  # by the id of a value's real class, where that is all `type_of` goes by
        self._lookups: dict[tuple[int, str], Any] = {}
        self._specials: dict[tuple[int, str], Any] = {}  # realized, by the id of a real class that is in `_classes`
        self._builtin_methods: set[tuple[int, tuple[str, ...]]] = set()  # see `require_builtin_methods`
        self._reads: dict[tuple[int, object], Any] = {}  # the entries and fields that have been fetched and guarded
        self._pinned: set[int] = set()  # the external objects whose identities are guarded
        self._written: dict[int, Any] = {}
        self._compared: dict[Source, None] = {}

    def is_external(self, value: Any) -> bool:
        return id(value) in self._external

    def seal(self, value: object, refuse: Callable[[], NoReturn]) -> None:
        """Has a function raise if the trace reads a container whole, does more than append to it, or compares an id."""
        self.sealed.setdefault(id(value), (value, refuse))

    def refuse_sealed(self, value: object) -> NoReturn:
        self.sealed[id(value)][1]()

    def require_open(self, value: object) -> None:
        if id(value) in self.sealed:
            self.refuse_sealed(value)

    def source_of(self, value: Any) -> Source | None:
        if type(value) is LazyValue:
            return value.source
        entry = self._external.get(id(value)) or self._proxies.get(id(value))
        return entry[1] if entry else self.inputs.source_of(value)

    def track_external(self, value: Any) -> Any:
        """Makes a class or module external that the trace came by without a source."""
        if id(value) not in self._external:
            self._external[id(value)] = (
                value,
                self.guards.source(SourceKind.REFERENT, operand=self.guards.identity(value)),
            )
        return value

    def fetch(self, kind: SourceKind, *bases: Any, operand: Any = None) -> Any:
        """A value read from external objects or constants: `LazyValue`, or `MISSING`."""
        source = self.guards.source(kind, *map(self._as_source, bases), operand=operand)
        if (lazy := self._lazy.get(source)) is None:
            lazy = self._lazy[source] = LazyValue(source, FETCHES[kind](*map(self.real, bases), operand))
        if lazy.value is MISSING:
            self.guards.add(GuardKind.PRESENT, source, operand=False)
            return MISSING
        return lazy

    def _as_source(self, value: Any) -> Source:
        if source := self.source_of(value):
            return source
        if is_a(value, (type, types.ModuleType)):
            return self._external[id(self.track_external(value))][1]
        if not is_constant(value):
            raise Unsupported(f"a {type(value).__name__} that the traced code made cannot be looked up at run time")
        return self.guards.source(SourceKind.CONSTANT, operand=value)

    def real(self, value: Any) -> Any:
        """The real object that a lazy value, a stand-in for an input or a proxy stands for. It adds no guard."""
        if type(value) is LazyValue:
            return value.value
        if type(value) is StandIn and self.inputs.source_of(value):
            return self.inputs.real(value)
        return self._lazy[self._proxies[id(value)][1]].value if id(value) in self._proxies else value

    def guard_call(self, function: Callable[..., Any], *args: Any) -> Any:
        """The result of a call without side effects, which the guards make again each time."""
        return self.fetch(SourceKind.CALL, *args, operand=function)

    def once(self, function: Callable[..., Any], bases: Sequence[Any], *constants: Any) -> Any:
        """Makes a call now, and in any process that loads the guards, where it must give the same result."""
        result = function(*map(self.real, bases), *constants)
        self.guards.once(Once(function, constants, result), *map(self._as_source, bases))
        return result

    def root(self, source: Source, value: Any) -> LazyValue:
        return self._lazy.setdefault(source, LazyValue(source, value))

    def type_of_lazy(self, lazy: LazyValue) -> type:
        cls = type(lazy.value)
        if not lazy.has_type_guard:
            lazy.has_type_guard = True
            self.guards.add(GuardKind.HAS_TYPE, lazy.source, operand=cls)
            if not cls.__flags__ & IMMUTABLE_TYPE_FLAG and id(cls) not in self._external:
                self._external[id(cls)] = cls, self.guards.source(SourceKind.TYPE, lazy.source)
        return cls

    def realize(self, value: Any) -> Any:
        """The traced value behind a `LazyValue`, with the guards that tell what it is. Others pass through."""
        if type(value) is not LazyValue:
            return value
        if value.traced is MISSING:
            value.traced = self._trace(value)
        return value.traced

    def _trace(self, lazy: LazyValue) -> Any:
        source = lazy.source
        value = lazy.value
        kind = type(lazy.value)
        if kind is int:
            return self.inputs.integer(source, value)
        if is_scalar(value):
            self.inputs.varies(lazy)  # notes the value, to see later whether it changes
            if is_told_apart_by_repr(value):
                self.type_of_lazy(lazy)
            self.require_equal(self.guard_call(repr, lazy) if is_told_apart_by_repr(value) else lazy)
            return value
        if known := self._external.get(id(value)):
            self.guards.add(GuardKind.SAME, source, known[1])
            return value
        if issubclass(kind, SINGULAR) and not is_bound_builtin(value):
            self.guards.add(GuardKind.IS, source, operand=value)
        else:
            self.type_of_lazy(lazy)
        if issubclass(kind, torch.Tensor):
            if self.inputs.accepts(value):
                return self.inputs.tensor(source, value)
            if not is_dense(value):  # left to eager, which its class does not tell
                self.require_equal(self.guard_call(is_dense, lazy))
        if kind in (tuple, torch.Size):
            self.guards.add(GuardKind.LENGTH, source, operand=len(value))
            items = tuple(
                self.fetch(SourceKind.ITEM, lazy, operand=index) for index in range(checked_length(len(value)))
            )
            return (
                self._proxy(items if kind is tuple else torch.Size(map(self.realize, items)), source)
                if items
                else kind()
            )
        if kind is slice:
            return self._proxy(
                slice(*[self.fetch(SourceKind.ATTRIBUTE, lazy, operand=n) for n in ("start", "stop", "step")]), source
            )
        self._external[id(value)] = value, source
        if kind is types.FunctionType:
            self.realize(self.field(value, "__code__"))
        return value

    def _proxy(self, value: Any, source: Source) -> Any:
        self._proxies[id(value)] = value, source
        return value

    def type_of(self, value: Any) -> type:
        """The guarded class that the traced program sees: `int` for a symbol, `Tensor` for a stand-in."""
        real = cls = type(value)
        if (known := self._classes.get(id(real))) is not None:
            return known
        if real is LazyValue:
            return type(value.value) if value.has_type_guard else self.type_of_lazy(value)
        if real is StandIn:
            return self.track_external(self.inputs.class_of(value))
        if real is TracedArray:
            return value.kind
        if real is Unbuilt:
            raise CannotRebuild(value)
        if real is Unread:
            value.refuse()
        if (disguise := vars(real).get("stands_for")) is not None and real.__module__.startswith("pycompile."):
            cls = disguise
        cls = NUMBER_CLASSES.get(cls, cls)
        if cls is real:
            self.class_of(value)
        elif not cls.__flags__ & IMMUTABLE_TYPE_FLAG:
            self.track_external(cls)
        self._classes[id(real)] = cls
        return cls

    def require_builtin_methods(self, value: object, names: tuple[str, ...]) -> None:
        """Guards that these special methods of an enum member, a class or a module are not the user's."""
        if type(value).__flags__ & IMMUTABLE_TYPE_FLAG:
            return
        cls = self.class_of(value)
        if (id(cls), names) in self._builtin_methods:
            return
        for name in names:
            if (method := self.realize(self.lookup(cls, name))) is not MISSING and is_foreign(method):
                raise Unsupported(f"a function written in C would call {cls.__name__}.{name}")
        self._builtin_methods.add((id(cls), names))

    def class_of(self, value: object) -> type:
        """The guarded class of an object. It is found through the object, since it may have no importable name."""
        cls = type(value)
        if cls.__flags__ & IMMUTABLE_TYPE_FLAG or self.is_external(cls):
            return cls
        source = self.source_of(value)
        return self.type_of_lazy(LazyValue(source, value)) if source else self.track_external(cls)

    def require_equal(self, value: object) -> None:
        """Guards a value that is constant as a whole, in one comparison."""
        if isinstance(value, LazyValue):
            self.guards.add(GuardKind.EQUALS, value.source, operand=value.value)

    def guard_identity(self, value: Any) -> None:
        """Guards that it is this very object."""
        if id(value) not in self._pinned and (known := self._external.get(id(value))):
            self._pinned.add(id(value))
            self.guards.add(GuardKind.IS, known[1], operand=value)

    def compare_identity(self, value: Any) -> None:
        """Notes that the trace relies on this object being none of the others so noted."""
        self.require_open(value)
        if (source := self.source_of(value)) and not is_a(value, SINGULAR):
            self._compared[source] = None

    def lookup(self, cls: type, name: str) -> Any:
        """A class attribute, from the first base that has it."""
        try:
            return self._lookups[id(cls), name]
        except KeyError:
            is_fixed = cls.__flags__ & IMMUTABLE_TYPE_FLAG
        found = class_lookup(cls, name) if is_fixed else self.fetch(SourceKind.CLASS_LOOKUP, cls, operand=name)
        self._lookups[id(cls), name] = found
        return found

    def lookup_special(self, value: object, name: str) -> Any:
        """A special method, unbound."""
        key = id(type(value)), name
        if (found := self._specials.get(key)) is None:
            found = self.realize(self.lookup(self.type_of(value), name))
            if key[0] in self._classes:
                self._specials[key] = found
        return found

    def _read(self, base: Any, key: Any, fetch: Callable[[], Any]) -> Any:
        written = self._overlay.get(id(base))
        if written and key in written:
            return written[key]
        value = fetch()
        if value is not MISSING:
            self.guards.add(GuardKind.PRESENT, value.source, operand=True)
        return value

    def _read_by_name(self, base: Any, key: str | tuple[str] | None, kind: SourceKind, name: str | None) -> Any:
        """The commonest read of an external object. One that is repeated is a single lookup."""
        address = id(base)
        if address in self._overlay and key in self._overlay[address]:
            return self._overlay[address][key]
        if (lazy := self._reads.get((address, key))) is None:
            source = self.guards.source(kind, self._external[address][1], operand=name)
            if (lazy := self._lazy.get(source)) is None:
                lazy = self._lazy[source] = LazyValue(source, FETCHES[kind](base, name))
            self.guards.add(GuardKind.PRESENT, source, operand=lazy.value is not MISSING)
            lazy = self._reads[address, key] = MISSING if lazy.value is MISSING else lazy
        return lazy

    def field(self, base: Any, name: str) -> Any:
        """An attribute that a C descriptor provides, such as a slot."""
        if id(base) not in self._external:
            return native_attribute(base, name)
        return self._read_by_name(base, (name,), SourceKind.ATTRIBUTE, name)

    def instance_dict(self, base: Any) -> dict[str, Any]:
        if (fields := self._reads.get((id(base), ()))) is not None:
            return fields
        if not self.source_of(base):
            return instance_dict(base)
        fields = self.realize(self.fetch(SourceKind.INSTANCE_DICT, base))
        if id(base) in self._external:
            self._reads[id(base), ()] = fields
        return fields

    def cell(self, cell: types.CellType) -> Any:
        if id(cell) not in self._external:
            return cell_contents(cell)
        return self._read_by_name(cell, None, SourceKind.CONTENTS, None)

    def entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        if type(key) is str and id(mapping) in self._external and id(mapping) not in self._shadows:
            return self._read_by_name(mapping, key, SourceKind.ENTRY, key)
        if type(key) is ObjectId and self.is_untouched(mapping) and self.source_of(key.target):
            return self._read(
                mapping, key, lambda: self.fetch(SourceKind.ENTRY, mapping, self.guard_call(id, key.target))
            )
        if type(key) is ObjectId and any(type(other) is int for other in dict.keys(self.contents(mapping))):
            raise Unsupported("the id of an object is looked up among numbers")
        if id(mapping) not in self._external or id(mapping) in self._shadows:
            return dict.get(self._shadows.get(id(mapping), mapping), key, MISSING)
        if is_scalar(key):
            return self._read(mapping, key, lambda: self.fetch(SourceKind.ENTRY, mapping, operand=key))
        if self.source_of(key) or is_a(key, type):
            return self._read(mapping, key, lambda: self.fetch(SourceKind.ENTRY, mapping, key))
        return dict.get(self.contents(mapping), key, MISSING)

    def was_written(self, value: Any) -> bool:
        return id(value) in self._written

    def written_keys(self, mapping: object) -> Iterable[object]:
        """The keys of an external dict that the trace has set or deleted."""
        return self._overlay.get(id(mapping), {}).keys()

    def replacement(self, source: Source) -> object:
        """What the side effects put in the place that a source reads. `MISSING` unless they also drop its old value."""
        if len(source.inputs) != 1 or source.inputs[0] not in self._lazy:
            return MISSING
        holder = self._lazy[source.inputs[0]].value
        shadow = self._shadows.get(id(holder))
        if any(x is holder or (shadow is not None and x is shadow) for effect in self.effects for x in effect.args[1:]):
            return MISSING  # its items may be copied to another container
        if shadow is None or source.kind is SourceKind.ATTRIBUTE:
            return self._overlay.get(id(holder), {}).get(_overlay_key(source), MISSING)
        items = dict(shadow) if isinstance(shadow, dict) else dict(enumerate(shadow))
        is_kept = any(self.source_of(item) is source for item in items.values())
        return MISSING if is_kept else items.get(source.operand, MISSING)

    def outdated(self) -> list[Source]:
        """The places and containers that the trace has read, and in which its side effects leave other values."""
        places = [source for source, lazy in self._lazy.items() if self._is_replaced(lazy) or self._is_deleted(lazy)]
        holders = {source.inputs[0] for source in places}
        return [*places, *[source for source in self._changed_containers() if source not in holders]]

    def _is_replaced(self, old: LazyValue) -> bool:
        new = self.replacement(old.source)
        return new is not MISSING and new is not old.value and self.source_of(new) is not old.source

    def _is_deleted(self, old: LazyValue) -> bool:
        holder = self._lazy.get(old.source.inputs[0]) if len(old.source.inputs) == 1 else None
        written = self._overlay.get(id(holder.value), {}) if holder else {}
        return old.value is not MISSING and written.get(_overlay_key(old.source)) is MISSING

    def _changed_containers(self) -> Iterator[Source]:
        """Those that the trace has copied, measured or searched, and leaves with other items or in another order."""

        def identities(items: Iterable[object]) -> list[object]:
            values = items.values() if isinstance(items, dict) else ()
            return [self.source_of(x) or (repr(x) if is_scalar(x) else id(x)) for x in (*items, *values)]

        read = {guard.inputs[0] for guard in self.guards.guards.values() if guard.kind is GuardKind.LENGTH}
        read |= {x for source in self._lazy if source.kind is SourceKind.CALL for x in source.inputs}
        for place, container in self._written.items():
            source = self._external[place][1]
            is_read = container_kind(container) and (place in self._shadows or source in read)
            if is_read and identities(self._copy(container)) != identities(self.contents(container)):
                yield source

    def is_untouched(self, container: Any) -> bool:
        place = id(container)
        return place in self._external and place not in self._written and place not in self._shadows

    def contents(self, container: Any) -> Any:
        """A container of our own with the same items: the container itself, unless it is external."""
        if id(container) not in self._external:
            self.require_open(container)
            return container
        if id(container) not in self._shadows:
            self._shadows[id(container)] = shadow = self._copy(container)
            self._proxies[id(shadow)] = shadow, self._external[id(container)][1]
            for function, args in self._pending.pop(id(container), ()):
                function(shadow, *args)
        return self._shadows[id(container)]

    def items(self, container: Any) -> tuple[Any, ...]:
        """An external container's items as the trace found them, in its own order."""
        return self.realize(self.guard_call(stored_items, container))

    def _copy(self, container: Any) -> Any:
        kind = container_kind(container)
        if kind in (list, tuple):
            length = checked_length(kind.__len__(container))
            self.guards.add(GuardKind.LENGTH, self._external[id(container)][1], operand=length)
            return kind([self.fetch(SourceKind.ITEM, container, operand=index) for index in range(length)])
        if kind is collections.deque:
            limit = self.realize(self.field(container, "maxlen"))
            return kind(self.items(container), None if limit is None else int(limit))
        checked_length(kind.__len__(container))
        keys: Iterable[Any] = stored_items(container)
        if all(type(key) is str for key in keys):  # one comparison, in place of one for each key
            self.guards.add(GuardKind.EQUALS, self.guard_call(stored_items, container).source, operand=keys)
        else:
            keys = [self.key(key) for key in self.items(container)]
        if kind in (set, frozenset):
            return kind(keys)
        if all(map(is_scalar, keys)):
            return kind((key, self.fetch(SourceKind.ENTRY, container, operand=key)) for key in keys)
        return kind(zip(keys, self.realize(self.guard_call(stored_values, container)), strict=True))

    def key(self, value: Any) -> Any:
        """A value that a real dict or set can hash and compare without running any of the user's code."""
        if type(value := self.realize(value)) is str:
            return value
        if is_a(value, SINGULAR):
            self.require_builtin_methods(value, KEY_METHODS)
        if is_nan(value):
            raise Unsupported("NaN is used as a key")
        if is_scalar(value) or is_a(value, SINGULAR) or type(value) is frozenset:
            return self.contents(value) if type(value) is frozenset else value
        if type(value) is torch.SymInt:
            return int(value)
        if type(value) in (tuple, torch.Size):
            return type(value)([self.key(item) for item in value])
        self.require_open(value)
        is_subclass = is_a(value, torch.Tensor) and type(value) is not StandIn
        if is_subclass and self.realize(self.lookup(type(value), "__hash__")) is torch.Tensor.__hash__:
            self.compare_identity(value)
            return value
        hashes_by_identity = (
            self.realize(self.lookup(type(value), "__hash__")) is object.__hash__ or type(value) is StandIn
        )
        if not hashes_by_identity or (
            type(value) is not StandIn and self.realize(self.lookup(type(value), "__eq__")) is not object.__eq__
        ):
            raise Unsupported(f"a {type(value).__name__} object is used as a key")
        self.compare_identity(value)
        return value

    def write(
        self, target: Any, function: Callable[..., Any], *args: Any, key: Any = MISSING, value: Any = MISSING
    ) -> Any:
        """Does `function(target, *args)`, or logs it if the target is external.

        If the call only sets one entry or field, `key` and `value` say which.
        """
        self.write_counts[id(self._shadows.get(id(target), target))] += 1
        if not self.is_external(target):
            if function is not list.append:
                self.require_open(target)
            self.note_local_write(target)
            return function(target, *args)
        self.external_writes += 1
        self.module_writes += type(target) is dict and "__spec__" in target
        self._written[id(target)] = target
        result = None
        if key is not MISSING:
            self._overlay.setdefault(id(target), {})[key] = value
        if id(target) in self._shadows:
            result = function(self._shadows[id(target)], *args)
        else:
            self._pending.setdefault(id(target), []).append(Effect(function, args))
        self.effects.append(Effect(function, (target, *args)))
        return result

    def note_local_write(self, target: object) -> None:
        for written in self.local_writes:
            written.append(target)

    def net_effects(self) -> list[Effect]:
        """The effects, with only the first and last of repeated stores under one name. The first may add the key."""
        effects: dict[int, Effect] = {}
        latest: dict[tuple[int, str], int | None] = {}  # the position of the last store, unless that is the first
        for position, effect in enumerate(self.effects):
            effects[position] = effect
            if effect.function is not dict.__setitem__ or type(effect.args[1]) is not str:
                latest.clear()  # it may read any dict
                continue
            place = id(effect.args[0]), effect.args[1]
            if (overwritten := latest.get(place)) is not None:
                del effects[overwritten]
            latest[place] = position if place in latest else None
        return list(effects.values())

    def release(self) -> None:
        """Lets go of the program's objects now. The trace is full of cycles, so it is itself freed only later.

        Its large tables go too, as the garbage collector would take several times as long over them.
        """
        for lazy in self._lazy.values():
            lazy.value = lazy.traced = None
        for table in (self._external, self._proxies, self._shadows, self._written, self._reads, self._classes):
            table.clear()
        self._specials.clear()
        self._lazy.clear()
        self.guards.release()
        self.inputs.release()

    def guard_aliasing(self) -> None:
        """Guards against aliasing that the trace so far did not see, and would have been changed by."""
        for kind in dict.fromkeys(container_kind(target) or type(target) for target in self._written.values()):
            peers = [
                source for value, source in self._external.values() if (container_kind(value) or type(value)) is kind
            ]
            if len(peers) > 1:
                self.guards.add(GuardKind.DISTINCT, *peers)
        if len(self._compared) > 1:
            self.guards.add(GuardKind.DISTINCT, *self._compared)
