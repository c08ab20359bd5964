"""What bytecode instructions do, for those that no builtin function stands for.

Capture interprets these like any other Python, unless it has a handler for one. A graph break runs them for real.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

from pycompile.capture.guards.sources import Marker

NULL: Any = Marker(__name__, "NULL")  # the empty slot that CPython keeps beside a callable
EXHAUSTED: Any = Marker(__name__, "EXHAUSTED")
SEQUENCE_FLAG = 1 << 5
MAPPING_FLAG = 1 << 6
MATCH_SELF_FLAG = 1 << 22


def build_dict(*flat: object) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def build_dict_with_keys(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys[:-1], strict=True))


def build_set(*items: object) -> set[Any]:
    return set(items)


def build_string(*parts: str) -> str:
    return "".join(parts)


def update_dict(target: dict[Any, Any], source: Any) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"'{type(source).__name__}' object is not a mapping")
    target.update(source)


def merge_keywords(target: dict[Any, Any], source: Any) -> None:
    count = len(target)
    update_dict(target, source)
    if len(target) != count + len(source.keys()):
        raise TypeError("got multiple values for a keyword argument")


def unpack(values: Iterable[object], count: int) -> tuple[Any, ...]:
    items = tuple(itertools.islice(values, count + 1))
    if len(items) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    return items


def unpack_starred(values: Iterable[object], before: int, after: int) -> tuple[Any, ...]:
    items = list(values)
    if len(items) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
    end = len(items) - after
    return (*items[:before], items[before:end], *items[end:])


def call_unpacked(function: Any, args: Iterable[Any], kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))


def special_method(manager: object, name: str) -> Any:
    """A bound special method, looked up on the type as `with` does."""
    for base in type(manager).__mro__:
        if name in vars(base):
            method = vars(base)[name]
            return method.__get__(manager, type(manager)) if hasattr(method, "__get__") else method
    raise TypeError(f"'{type(manager).__name__}' object does not support the context manager protocol")


def super_attribute(make_super: Any, cls: type, instance: Any, name: str) -> Any:
    return getattr(make_super(cls, instance), name)


def throw(exception: Any, *cause: Any) -> NoReturn:
    if cause:
        raise exception from cause[0]
    raise exception


def import_name(level: int, names: Any, name: str, scope: dict[str, Any]) -> Any:
    return __import__(name, scope, None, names, level)


def has_type_flag(subject: object, flag: int) -> bool:
    return bool(type(subject).__flags__ & flag)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = tuple([subject.get(key, EXHAUSTED) for key in keys])
    return None if any(value is EXHAUSTED for value in values) else values


def match_class(subject: object, cls: type, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    matches_itself = positional > 0 and not hasattr(cls, "__match_args__") and bool(cls.__flags__ & MATCH_SELF_FLAG)
    names = getattr(cls, "__match_args__", ())[:positional]
    if len(names) + matches_itself < positional:
        raise TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns ({positional} given)")
    values = [getattr(subject, name, EXHAUSTED) for name in (*names, *keywords)]
    if matches_itself:
        values = [subject, *values]
    return None if any(value is EXHAUSTED for value in values) else tuple(values)
