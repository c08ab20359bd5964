"""Builtins written in plain Python, for capture to interpret. They are those that call back into the user's code."""

from __future__ import annotations

import collections
import copyreg
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pycompile.capture.instructions import EXHAUSTED
from pycompile.capture.models import polyfill

TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        type(instance).__init__(instance, *args, **kwargs)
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


def fold(function: Callable[[Any, Any], Any], items: Iterable[Any], total: Any) -> Any:
    for item in items:
        total = function(total, item)
    return total


@polyfill(functools.reduce)
def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], *initial: Any) -> Any:
    rest = iter(items)
    first = initial[0] if initial else next(rest, EXHAUSTED)
    if first is EXHAUSTED:
        raise TypeError("reduce() of empty iterable with no initial value")
    return fold(function, rest, first)


def extreme(beats: Callable[[Any, Any], Any], items: list[Any], key: Callable[[Any], Any] | None) -> Any:
    best = items[0]
    best_rank = best if key is None else key(best)
    for item in items[1:]:
        rank = item if key is None else key(item)
        if beats(rank, best_rank):
            best, best_rank = item, rank
    return best


def same_or_equal(a: Any, b: Any) -> bool:
    """How containers compare their items."""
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
    """As from Python 3.12 on, without a lock."""
    if instance is not None and descriptor.attrname not in vars(instance):
        vars(instance)[descriptor.attrname] = descriptor.func(instance)
    return descriptor if instance is None else vars(instance)[descriptor.attrname]
