"""The methods of the builtin containers. They really run, on containers of our own that hold traced values."""

from __future__ import annotations

import enum
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.capture import polyfills
from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards.checks import GuardKind
from pycompile.capture.guards.queries import stored_length
from pycompile.capture.interpreter.numbers import constant_fold
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Raised, checked_length
from pycompile.capture.python_types import container_kind, is_a, is_nan
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib.operators import is_stored, items_of, iterate, mapping_items, one_by_one
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple

VIEWS = tuple(type(getattr(kind(), view)()) for kind in (dict, OrderedDict) for view in ("keys", "values", "items"))
SEQUENCES = (list, tuple, torch.Size, deque)


class Form(enum.Enum):
    """How a container's method is given one of its arguments."""

    VALUE = enum.auto()  # as it is: the method only stores it
    CONSTANT = enum.auto()  # as plain data
    KEY = enum.auto()
    PEER = enum.auto()  # as a container of the receiver's own kind


class Access(enum.Enum):
    """What a container's method does with its receiver."""

    READ = enum.auto()
    WRITE = enum.auto()
    BLIND_WRITE = enum.auto()  # one whose outcome does not depend on the items, which therefore need no guards


class Signature(NamedTuple):
    """What the handler of a method must know of it."""

    access: Access
    forms: tuple[Form, ...] = ()


_SHARED = {
    "__len__": Signature(Access.READ),
    "__iter__": Signature(Access.READ),
    "__reversed__": Signature(Access.READ),
    "copy": Signature(Access.READ),
    "clear": Signature(Access.WRITE),
}
SEQUENCE_METHODS = _SHARED | {
    "__getitem__": Signature(Access.READ, (Form.CONSTANT,)),
    "__add__": Signature(Access.READ, (Form.PEER,)),
    "__radd__": Signature(Access.READ, (Form.PEER,)),
    "__mul__": Signature(Access.READ, (Form.CONSTANT,)),
    "__rmul__": Signature(Access.READ, (Form.CONSTANT,)),
    "append": Signature(Access.BLIND_WRITE, (Form.VALUE,)),
    "appendleft": Signature(Access.BLIND_WRITE, (Form.VALUE,)),
    "insert": Signature(Access.BLIND_WRITE, (Form.CONSTANT, Form.VALUE)),
    "reverse": Signature(Access.BLIND_WRITE),
    "rotate": Signature(Access.BLIND_WRITE, (Form.CONSTANT,)),
    "pop": Signature(Access.WRITE, (Form.CONSTANT,)),
    "popleft": Signature(Access.WRITE),
    "__delitem__": Signature(Access.WRITE, (Form.CONSTANT,)),
}
MAPPING_METHODS = _SHARED | {
    "keys": Signature(Access.READ),
    "values": Signature(Access.READ),
    "items": Signature(Access.READ),
    "popitem": Signature(Access.WRITE, (Form.CONSTANT,)),
    "move_to_end": Signature(Access.WRITE, (Form.KEY, Form.CONSTANT)),
}
CONVERSIONS: dict[Form, Callable[[Trace, object], Any]] = {
    Form.VALUE: lambda t, value: value,
    Form.CONSTANT: Trace.as_constant,
    Form.KEY: lambda t, value: t.heap.key(value),
    Form.PEER: lambda t, value: t.heap.contents(t.realize(value)),
}


def own_methods(kinds: Sequence[type], *names: str) -> list[Any]:
    """The methods of these names that the types define themselves."""
    return [vars(kind)[name] for kind in kinds for name in names if name in vars(kind)]


def keys_of(t: Trace, items: Any) -> list[Any]:
    return [t.heap.key(item) for item in items_of(t, items)]


def _method(method: Any, signature: Signature, t: Trace, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The handler of every method in the two tables."""
    access, forms = signature
    is_concatenation = forms == (Form.PEER,)
    is_repetition = method.__name__ in ("__mul__", "__rmul__")
    receiver = t.realize(receiver)
    if len(args) > len(forms) or (kwargs and method.__objclass__ is not OrderedDict):
        raise Unsupported(f"{method.__qualname__} is called with unusual arguments")
    if is_concatenation and not is_a(t.realize(args[0]), container_kind(receiver)):
        return NotImplemented
    if is_repetition and t.type_of(args[0]) not in (int, bool):
        return NotImplemented
    values = [CONVERSIONS[form](t, arg) for form, arg in zip(forms, args, strict=False)]
    if kwargs:
        values += t.as_constant(kwargs).values()
    if access is Access.BLIND_WRITE and method is not deque.insert:  # which fails if the deque is full
        t.call_native(method, method.__objclass__(), *values)  # the write itself may be put off, so check its arguments
    else:
        contents = t.heap.contents(receiver)
    if access is not Access.READ:
        return t.call_native(t.heap.write, receiver, method, *values)
    if is_repetition:
        checked_length(container_kind(receiver).__len__(contents) * values[0])
    if is_concatenation:
        checked_length(sum(map(container_kind(receiver).__len__, (contents, values[0]))))
    if type(receiver) is torch.Size and is_concatenation:  # the result is a Size only if all its items are integers
        values = [tuple(map(t.realize, values[0]))]
    if is_a(receiver, dict) and method.__name__ in ("keys", "values", "items", "__iter__", "__reversed__"):
        return t.derived_from(method, contents)
    result = t.call_native(method, contents, *values)
    # `note_created` keeps its argument alive, which for sequences would be every step of `items += more`.
    return result if type(result) in SEQUENCES else t.note_created(result)


_kinds: Sequence[type]
for _kinds, _table in ((SEQUENCES, SEQUENCE_METHODS), ((dict, OrderedDict), MAPPING_METHODS)):
    for _name, _signature in _table.items():
        for _descriptor in own_methods(_kinds, _name):
            handler(_descriptor)(functools.partial(_method, _descriptor, _signature))


def _is_changing_index(t: Trace, index: object) -> bool:
    if type(index) is not LazyValue or type(index.value) is not int:
        return False
    return index.source in t.inputs.derived or t.inputs.dynamism.varies(index.source, index.value, from_start=False)


def _get_item(kind: type[Sequence[object]], t: Trace, sequence: object, index: object, /) -> object:
    """At an index that changes, as in `cache.layers[self.layer_index]`, the guards look the item up on each call."""
    sequence = t.realize(sequence)
    is_from_outside = t.heap.source_of(sequence) if type(sequence) is tuple else t.heap.is_external(sequence)
    if not is_from_outside or t.heap.was_written(sequence) or not _is_changing_index(t, index):
        return _method(kind.__getitem__, SEQUENCE_METHODS["__getitem__"], t, sequence, index)
    t.type_of(index)
    try:
        item = t.call_native(t.heap.guard_call, kind.__getitem__, sequence, index)
    except Raised:
        t.as_constant(index), t.heap.contents(sequence)  # a handler may catch it, and other calls need not raise
        raise
    t.guards.add(GuardKind.PRESENT, item.source, operand=True)  # an item that is never used must still exist
    return item


for _kind in (list, tuple):
    handler(_kind.__getitem__)(functools.partial(_get_item, _kind))


def _extend(method: Callable[..., object], append: object, t: Trace, receiver: object, items: object, /) -> None:
    receiver = t.realize(receiver)
    if is_stored(t, items) or t.realize(items) is receiver:
        t.call_native(t.heap.write, receiver, method, items_of(t, items))
    else:
        for item in one_by_one(t, items):
            t.call(append, receiver, item)


handler(list.extend)(functools.partial(_extend, list.extend, list.append))
handler(deque.extend)(functools.partial(_extend, deque.extend, deque.append))
handler(deque.extendleft)(functools.partial(_extend, deque.extendleft, deque.appendleft))


@handler(*own_methods((dict, list, tuple, set, frozenset), "__len__"))
def length(t: Trace, container: Any) -> Any:
    container = t.realize(container)
    if t.heap.is_untouched(container):
        count = stored_length(container)
        t.guards.add(GuardKind.LENGTH, t.heap.source_of(container), operand=count)  # type: ignore[arg-type]
        return count
    return stored_length(t.heap.contents(container))


@handler(*own_methods((list, deque), "__setitem__"))
def set_item(t: Trace, sequence: Any, position: Any, value: Any) -> Any:
    sequence = t.realize(sequence)
    position = t.as_constant(position)
    t.heap.contents(sequence)
    value = items_of(t, value) if type(position) is slice else value
    return t.call_native(t.heap.write, sequence, container_kind(sequence).__setitem__, position, value)


def _in_place(name: str, t: Trace, container: Any, other: Any) -> Any:
    container = t.realize(container)
    t.call(getattr(container_kind(container), name), container, other)
    return container


for _kinds, _operator, _name in (
    ((list, deque), "__iadd__", "extend"),
    ((set, dict, OrderedDict), "__ior__", "update"),
    ((set,), "__iand__", "intersection_update"),
    ((set,), "__isub__", "difference_update"),
    ((set,), "__ixor__", "symmetric_difference_update"),
):
    handler(*own_methods(_kinds, _operator))(functools.partial(_in_place, _name))


def stored(t: Trace, container: Any) -> list[Any]:
    """A builtin container's traced items, ignoring any `__iter__` of a subclass."""
    container = t.realize(container)
    return list((container_kind(container) or type(container)).__iter__(t.heap.contents(container)))


def _searching(fallback: Any, name: str, t: Trace, container: Any, wanted: Any) -> Any:
    items = stored(t, container)
    if not items and name != "index":
        return 0 if name == "count" else False
    if t.is_plain_data(wanted) and not is_nan(t.realize(wanted)) and t.is_plain_data(items):
        return constant_fold(t, getattr(list, name), items, wanted)
    return TailCall(fallback, (items, wanted))


for _name, _fallback in {
    "__contains__": polyfills.contains,
    "count": polyfills.count,
    "index": polyfills.index,
}.items():
    handler(*own_methods(SEQUENCES, _name))(functools.partial(_searching, _fallback, _name))


@handler(*own_methods(SEQUENCES, "remove"))
def remove(t: Trace, sequence: Any, wanted: Any) -> Any:
    return t.call(
        container_kind(t.realize(sequence)).__delitem__, sequence, t.call(list.index, stored(t, sequence), wanted)
    )


def _compare(compare: Any, t: Trace, a: Any, b: Any) -> Any:
    if not is_a(t.realize(b), container_kind(t.realize(a))):
        return NotImplemented
    return TailCall(polyfills.compare_sequences, (compare, stored(t, a), stored(t, b)))


for _name in "eq ne lt le gt ge".split():
    handler(*own_methods(SEQUENCES, f"__{_name}__"))(functools.partial(_compare, getattr(operator, _name)))


@handler(sorted)
def sort(t: Trace, items: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    if t.realize(key) is None and t.type_of(items) in (set, frozenset):
        members = stored(t, items)
        if all(type(member) is str for member in members):  # the result does not depend on the hash seed
            return sorted(members, reverse=t.as_constant(reverse))
    values = items_of(t, items)
    ranks = t.as_constant(values if t.realize(key) is None else [t.call(key, value) for value in values])
    return [
        values[i]
        for i in t.call_native(sorted, range(len(values)), key=ranks.__getitem__, reverse=t.as_constant(reverse))
    ]


handler(list)(lambda t, items=(): items_of(t, items))
handler(list.__init__)(lambda t, self, items=(): set_item(t, self, slice(None), items))
handler(tuple)(lambda t, items=(): items if t.type_of(items) is tuple else tuple(items_of(t, items)))
handler(torch.Size)(lambda t, items=(): t.call_native(torch.Size, [t.realize(item) for item in items_of(t, items)]))
handler(torch.Size.numel)(
    lambda t, shape: functools.reduce(functools.partial(t.call, operator.mul), t.realize(shape), 1)
)
handler(deque.__init__)(
    lambda t, self, iterable=(), maxlen=None: deque.__init__(
        t.realize(self), items_of(t, iterable), t.as_constant(maxlen)
    )
)
handler(intrinsics.build_dict)(lambda t, *flat: dict(zip(map(t.heap.key, flat[::2]), flat[1::2], strict=True)))
handler(intrinsics.build_dict_with_keys)(lambda t, *flat: dict(zip(t.as_constant(flat[-1]), flat[:-1], strict=True)))


@handler(intrinsics.unpack)
def unpack(t: Trace, values: Any, count: int) -> Any:
    return t.call_native(intrinsics.unpack, iterate(t, values), count)


@handler(intrinsics.unpack_starred)
def unpack_starred(t: Trace, values: Any, before: int, after: int) -> Any:
    return t.call_native(intrinsics.unpack_starred, items_of(t, values), before, after)


@handler(intrinsics.call_unpacked)
def call_unpacked(t: Trace, function: Any, args: Any, kwargs: Any = None) -> TailCall:
    return TailCall(function, items_of(t, args), dict(mapping_items(t, kwargs)) if kwargs is not None else None)
