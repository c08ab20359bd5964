"""The methods of the builtin containers. They really run, on containers of our own that hold traced values."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.capture import polyfills
from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards.checks import GuardKind
from pycompile.capture.guards.queries import stored_length
from pycompile.capture.interpreter.numbers import constant_fold
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import checked_length
from pycompile.capture.python_types import container_kind, is_a, is_nan
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib.operators import is_stored, items_of, iterate, mapping_items, one_by_one
from pycompile.errors import Unsupported

OrderedDict, deque, defaultdict = collections.OrderedDict, collections.deque, collections.defaultdict
VIEWS = tuple(type(getattr(kind(), view)()) for kind in (dict, OrderedDict) for view in ("keys", "values", "items"))
SEQUENCES = (list, tuple, torch.Size, deque)

# How a method takes each argument: as it is (v), as plain data (p), as a key (k), or as a container of the
# receiver's own kind (c). Then whether it reads (r), changes (w), or only adds (a).
_SHARED = {
    "__len__": ("", "r"),
    "__iter__": ("", "r"),
    "__reversed__": ("", "r"),
    "copy": ("", "r"),
    "clear": ("", "w"),
}
SEQUENCE_METHODS = _SHARED | {
    "__getitem__": ("p", "r"),
    "__add__": ("c", "r"),
    "__radd__": ("c", "r"),
    "__mul__": ("p", "r"),
    "__rmul__": ("p", "r"),
    "append": ("v", "a"),
    "appendleft": ("v", "a"),
    "insert": ("pv", "a"),
    "reverse": ("", "a"),
    "rotate": ("p", "a"),
    "pop": ("p", "w"),
    "popleft": ("", "w"),
    "__delitem__": ("p", "w"),
}
MAPPING_METHODS = _SHARED | {
    **dict.fromkeys(("keys", "values", "items"), ("", "r")),
    "popitem": ("p", "w"),
    "move_to_end": ("kp", "w"),
}


def own_methods(kinds: Sequence[type], *names: str) -> list[Any]:
    return [vars(kind)[name] for kind in kinds for name in names if name in vars(kind)]


def keys_of(t: Trace, items: Any) -> list[Any]:
    return [t.heap.key(item) for item in items_of(t, items)]


def _argument(t: Trace, form: str, value: Any) -> Any:
    if form == "c":
        return t.heap.contents(t.realize(value))
    return {"v": lambda t, v: v, "p": type(t).as_constant, "k": lambda t, v: t.heap.key(v)}[form](t, value)


def _method(method: Any, forms: str, access: str, t: Trace, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    receiver = t.realize(receiver)
    if len(args) > len(forms) or (kwargs and method.__objclass__ is not OrderedDict):
        raise Unsupported(f"{method.__qualname__} is called with unusual arguments")
    if forms == "c" and not is_a(t.realize(args[0]), container_kind(receiver)):
        return NotImplemented
    if method.__name__ in ("__mul__", "__rmul__") and t.type_of(args[0]) not in (int, bool):
        return NotImplemented
    values = [
        *[_argument(t, form, arg) for form, arg in zip(forms, args, strict=False)],
        *t.as_constant(kwargs).values(),
    ]
    if access == "a" and method is not deque.insert:  # which fails if the deque is full
        t.call_native(method, method.__objclass__(), *values)  # the write itself may be put off, so check its arguments
    else:
        contents = t.heap.contents(receiver)
    if access != "r":
        return t.call_native(t.heap.write, receiver, method, *values)
    if method.__name__ in ("__mul__", "__rmul__"):
        checked_length(container_kind(receiver).__len__(contents) * values[0])
    if forms == "c":
        checked_length(sum(map(container_kind(receiver).__len__, (contents, values[0]))))
    if type(receiver) is torch.Size and forms == "c":  # the result is a Size only if all its items are integers
        values = [tuple(map(t.realize, values[0]))]
    if is_a(receiver, dict) and method.__name__ in ("keys", "values", "items", "__iter__", "__reversed__"):
        return t.derived_from(method, contents)
    result = t.call_native(method, contents, *values)
    return (
        result if type(result) in SEQUENCES else t.note_created(result)
    )  # `note_created` would keep each step of `items += more`


_kinds: Sequence[type]
for _kinds, _table in ((SEQUENCES, SEQUENCE_METHODS), ((dict, OrderedDict), MAPPING_METHODS)):
    for _name, (_forms, _access) in _table.items():
        for _descriptor in own_methods(_kinds, _name):
            handler(_descriptor)(functools.partial(_method, _descriptor, _forms, _access))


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
        t.guards.add(GuardKind.LENGTH, t.heap.source_of(container), operand=stored_length(container))  # type: ignore[arg-type]
        return stored_length(container)
    return stored_length(t.heap.contents(container))


@handler(*own_methods((list, deque), "__setitem__"))
def set_item(t: Trace, sequence: Any, position: Any, value: Any) -> Any:
    sequence, position = t.realize(sequence), t.as_constant(position)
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
