"""Builtins written in plain Python, for capture to interpret. They are those that call back into the user's code."""

from __future__ import annotations

import collections
import copyreg
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pycompile.capture.bytecode.intrinsics import EXHAUSTED
from pycompile.capture.registry import forwarder, polyfill

TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


@forwarder
def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    instance = cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls) and (result := type(instance).__init__(instance, *args, **kwargs)) is not None:
        raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return instance


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item
        position += 1


def iterate_backwards(sequence: Any) -> Iterator[Any]:
    for position in range(len(sequence) - 1, -1, -1):
        yield sequence[position]


@polyfill(all)
def all_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@polyfill(any)
def any_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@polyfill(functools.reduce)
def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], initial: Any = EXHAUSTED) -> Any:
    rest = iter(items)
    total = next(rest, EXHAUSTED) if initial is EXHAUSTED else initial
    if total is EXHAUSTED:
        raise TypeError("reduce() of empty iterable with no initial value")
    for item in rest:
        total = function(total, item)
    return total


@polyfill(list.sort)
def sort_in_place(items: list[object], /, **options: Any) -> None:
    """`list.sort`. As in CPython, the key function finds the list empty."""
    saved = list.copy(items)
    list.clear(items)
    try:
        saved = sorted(saved, **options)
    finally:
        is_changed = list.__len__(items) > 0
        list.__setitem__(items, slice(None), saved)
    if is_changed:
        raise ValueError("list modified during sort")


def same_or_equal(a: Any, b: Any) -> bool:
    """How containers compare their items. A NaN is found only as the very object."""
    if isinstance(a, float) and isinstance(b, float):
        return a == b or (a != a and b != b and a is b)
    return bool(a == b) if isinstance(a, (int, float, str, bytes, tuple)) else a is b or bool(a == b)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    return any(same_or_equal(item, wanted) for item in items)


def count(items: Iterable[Any], wanted: Any) -> int:
    return len([item for item in items if same_or_equal(item, wanted)])


def index(items: Iterable[Any], wanted: Any) -> int:
    for position, item in enumerate(items):
        if same_or_equal(item, wanted):
            return position
    raise ValueError("the value is not in the sequence")


def compare_sequences(compare: Callable[[Any, Any], Any], a: list[Any], b: list[Any]) -> Any:
    tests_equality = compare is operator.eq or compare is operator.ne
    if not tests_equality or len(a) == len(b):
        for x, y in zip(a, b, strict=False):
            if not same_or_equal(x, y):
                return compare is operator.ne if tests_equality else compare(x, y)
    return compare(len(a), len(b))


def equal_mappings(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return len(a) == len(b) and all(key in b and same_or_equal(value, b[key]) for key, value in a.items())


@polyfill(object.__getstate__)
def state_of(instance: Any) -> Any:
    slots = {
        name: getattr(instance, name)
        for base in type(instance).__mro__
        for name in vars(base).get("__slots__", ())
        if name not in ("__dict__", "__weakref__") and hasattr(instance, name)
    }
    fields = getattr(instance, "__dict__", None) or None
    return (fields, slots) if slots else fields


def reduce_instance(instance: Any) -> Any:
    """`object.__reduce_ex__`, which `copy` relies on."""
    cls = type(instance)
    if cls.__reduce__ is not object.__reduce__:
        return instance.__reduce__()
    arguments = instance.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    items = iter(instance) if isinstance(instance, list) else None
    entries = iter(instance.items()) if isinstance(instance, dict) else None
    return copyreg.__newobj__, (cls, *arguments), instance.__getstate__(), items, entries  # type: ignore[attr-defined]


@polyfill(collections._count_elements)  # type: ignore[attr-defined]
def count_elements(counts: dict[Any, int], items: Iterable[Any]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


@polyfill(functools.cached_property.__get__)
def cached_value(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """`cached_property.__get__` as it is from Python 3.12 on, without a lock."""
    if instance is not None and descriptor.attrname not in vars(instance):
        vars(instance)[descriptor.attrname] = descriptor.func(instance)
    return descriptor if instance is None else vars(instance)[descriptor.attrname]
