"""Sets. Their order is eager's, because each operation really runs, on operands of the kinds that eager gives it.

That order rests on hashes, so iterating guards those that differ between processes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards.queries import stored_items
from pycompile.capture.interpreter.heap import is_constant
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import CannotRebuild, Raised
from pycompile.capture.python_types import container_kind, is_a, is_scalar
from pycompile.capture.registry import handler
from pycompile.capture.replay import AnySet, SetHistory, SetOperation, rebuild_set
from pycompile.capture.stdlib.containers import VIEWS, keys_of, own_methods
from pycompile.capture.stdlib.operators import is_stored, one_by_one
from pycompile.errors import Unsupported

SETS = (set, frozenset)

MAX_OPERAND_HISTORY = 64  # operations. Past that, a copy stands for an operand, though its order may differ.

KEY_WRITES = ("add", "discard", "remove")
BULK_WRITES = ("clear", "update", "intersection_update", "difference_update", "symmetric_difference_update")
BULK_READS = "copy union intersection difference symmetric_difference issubset issuperset isdisjoint".split()
# Given a generator, these work on each item before they ask for the next.
ITEMWISE: dict[object, Callable[..., object]] = {set.update: set.add, set.difference_update: set.discard}
STOPS_AT = {"isdisjoint": True, "issuperset": False}  # an item that is a member, or one that is not
OPERATORS = [f"__{name}__" for name in "or and sub xor ror rand rsub rxor eq ne lt le gt ge".split()]


def _is_literal(value: object) -> bool:
    if isinstance(value, SetHistory):
        return True
    if isinstance(value, (list, tuple, dict, *SETS)):
        return container_kind(value) is type(value) and all(map(_is_literal, value))
    return is_scalar(value)


def _extend_history(t: Trace, result: object, receiver: object, operation: SetOperation) -> None:
    """Notes how a set of literals was made, so that it can be rebuilt in the same order."""
    earlier = t.set_histories.get(id(receiver), (None, None))[1]
    t.set_histories.pop(id(result), None)
    if (receiver is None or earlier) and all(map(_is_literal, operation[1])):
        length = 1 + sum(x.length for x in (earlier, *operation[1]) if isinstance(x, SetHistory))
        t.set_histories[id(result)] = result, SetHistory(operation, earlier, length)


def _snapshot(t: Trace, value: object) -> object:
    """An operand as it is now. A set's history keeps its order, which a copy need not."""
    if not isinstance(value, SETS):
        return value
    history = t.set_histories.get(id(value), (None, None))[1]
    return history if history and history.length <= MAX_OPERAND_HISTORY else container_kind(value)(value)


def _for_replay(t: Trace, value: object) -> object:
    """An operand of a write that is replayed after the graph. An external set will then be as it is now."""
    snapshot = value if t.heap.is_external(value) else _snapshot(t, value)
    if not isinstance(snapshot, SetHistory):
        return snapshot
    twin = rebuild_set(snapshot.operations())
    t.set_histories[id(twin)] = twin, snapshot
    return twin


def _table(t: Trace, members: AnySet) -> AnySet:
    """The set to run an operation on. A copy of an external set may have another order, so it is a last resort."""
    contents = t.heap.contents(members)
    if contents is members or t.heap.was_written(members):
        return contents
    return members if all(is_constant(key) or t.heap.is_external(key) for key in stored_items(members)) else contents


def _require_known_order(t: Trace, *sets: object) -> None:
    """Refuses to make a set from an external one that has been changed, whose order is not known."""
    if any(map(t.heap.was_written, sets)):
        raise Unsupported("a set is made from another after changing it")


def operand(t: Trace, iterable: object) -> object:
    """An iterable as keys. A set or a dict stays one, since CPython sizes its table by those."""
    iterable = t.realize(iterable)
    if isinstance(iterable, SETS):
        _require_known_order(t, iterable)
        return _table(t, iterable)
    if type(iterable) is dict:
        return dict.fromkeys(t.heap.contents(iterable))
    return keys_of(t, iterable)


def _construct(kind: type, t: Trace, iterable: object = (), /) -> object:
    keys = operand(t, iterable)
    result = t.note_created(kind(keys))
    if result is not keys:  # a frozenset is its own copy
        _extend_history(t, result, None, (kind, (_snapshot(t, keys),)))
    return result


for _kind in SETS:
    handler(_kind)(functools.partial(_construct, _kind))
handler(intrinsics.build_set)(lambda t, *items: _construct(set, t, items))


def _is_lazy(t: Trace, iterable: object) -> bool:
    return not (is_stored(t, iterable) or issubclass(t.type_of(iterable), SETS))


def _write(method: Callable[..., object], t: Trace, members: object, /, *args: object) -> None:
    members = t.realize(members)
    if method in ITEMWISE and len(args) > 1:
        for arg in args:
            _write(method, t, members, arg)
        return
    if method is set.update and args and t.realize(args[0]) is members:
        return  # CPython does nothing, where a snapshot could make the table grow
    if method in ITEMWISE and args and _is_lazy(t, args[0]):
        for item in one_by_one(t, args[0]):
            _write(ITEMWISE[method], t, members, item)
        args = ((),)  # the method may still shrink the table
    arguments = tuple(t.heap.key(arg) if method.__name__ in KEY_WRITES else operand(t, arg) for arg in args)
    if method.__name__ == "remove":  # whether it raises depends on the members
        t.heap.contents(members)
    snapshots = arguments
    if method.__name__ not in KEY_WRITES:
        snapshots = tuple(_snapshot(t, argument) for argument in arguments)
        if t.heap.is_external(members):
            arguments = tuple(_for_replay(t, argument) for argument in arguments)
    t.call_native(t.heap.write, members, method, *arguments)
    _extend_history(t, members, members, (method, snapshots))


def _read(method: Callable[..., object], t: Trace, members: object, /, *args: object) -> object:
    if method.__name__ in OPERATORS and not all(issubclass(t.type_of(arg), SETS) for arg in args):
        return NotImplemented
    if method.__name__ in STOPS_AT and len(args) == 1 and _is_lazy(t, args[0]):
        return all(contains(t, members, item) is not STOPS_AT[method.__name__] for item in one_by_one(t, args[0]))
    given = [t.realize(members), *map(t.realize, args)]
    members = _table(t, given[0])
    tables = [_table(t, arg) if isinstance(arg, SETS) else operand(t, arg) for arg in map(t.realize, args)]
    result = t.call_native(method, members, *tables)
    if isinstance(result, SETS) and result is not members:
        _require_known_order(t, *given)
        snapshots = tuple(_snapshot(t, table) for table in tables)
        if id(members) in t.set_histories:
            _extend_history(t, result, members, (method, snapshots))
        else:
            _extend_history(t, result, None, (method, (container_kind(members)(members), *snapshots)))
    return t.note_created(result)


for _method in own_methods([set], *KEY_WRITES, *BULK_WRITES):
    handler(_method)(functools.partial(_write, _method))
for _method in own_methods(SETS, *BULK_READS, *OPERATORS):
    handler(_method)(functools.partial(_read, _method))
handler(set.__init__)(lambda t, members, items=(): t.call(set.clear, members) or t.call(set.update, members, items))


@handler(*own_methods(SETS, "__contains__"))
def contains(t: Trace, members: object, item: object) -> object:
    members = t.realize(members)
    key = t.heap.key(item)
    if t.heap.is_untouched(members) and is_constant(key):  # the other members are free to change
        return t.realize(t.heap.guard_call(container_kind(members).__contains__, members, key))
    return key in t.heap.contents(members)


def guard_operand_hashes(t: Trace, history: SetHistory) -> None:
    """Guards the hashes of the sets among a history's operands, whose order another process might not share."""
    for _, arguments in history.operations():
        for argument in arguments:
            if isinstance(argument, SetHistory):
                guard_operand_hashes(t, argument)
            elif isinstance(argument, SETS):
                guard_hashes(t, argument)


def guard_hashes(t: Trace, members: Sequence[object] | AnySet) -> None:
    """Guards what the order of a set with these members depends on."""
    for key in members:
        if isinstance(key, (tuple, frozenset)) and not t.heap.is_external(key):
            guard_hashes(t, key)
        elif type(key) in (str, bytes):
            t.heap.once(hash, (), "this process's seed")
        elif type(key) not in (bool, int, float) and is_constant(key):
            t.heap.once(hash, [key])
        elif t.heap.source_of(key):
            raise Unsupported(f"the order of a set of {t.type_of(key).__name__} objects", "Use a list or a dict.")


def _unchanged_items(t: Trace, members: AnySet) -> Iterator[object]:
    """An external set's items. Its copy has another order, so a write in between cannot be followed."""

    def items() -> Iterator[object]:
        for item in t.heap.items(members):
            yield item
            if t.heap.was_written(members):
                if len(t.heap.contents(members)) != len(stored_items(members)):
                    raise Raised(RuntimeError("Set changed size during iteration"))
                raise CannotRebuild(iterator)

    iterator = items()
    return iterator


@handler(*own_methods(SETS, "__iter__"))
def iterate_set(t: Trace, members: object) -> object:
    table: AnySet = t.realize(members)
    if t.heap.was_written(table):
        raise Unsupported("iterating over a set after changing it")
    if t.heap.is_external(table):
        return t.note_created(_unchanged_items(t, table))
    if container_kind(table).__len__(table) > 1:
        guard_hashes(t, stored_items(table))
    return t.note_created(container_kind(table).__iter__(table))


def _on_view(name: str, t: Trace, view: object, other: object) -> object:
    def as_keys(value: object) -> object:
        value = t.realize(value)
        return dict.fromkeys(keys_of(t, value)).keys() if is_a(value, VIEWS) else operand(t, value)

    return t.note_created(t.call_native(getattr(as_keys(view), name), as_keys(other)))


for _name in OPERATORS:
    handler(*own_methods(VIEWS, _name))(functools.partial(_on_view, _name))
