"""Records and named tuples that are quick to define, since every start pays for each class that it imports."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, dataclass_transform

__all__ = ["NamedTuple", "Record"]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Record:
    """A dataclass that compares, hashes and prints by its fields, and that only the type checker holds frozen.

    `dataclass(frozen=True)` compiles six methods for each class, which takes four times as long.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would print a signature for it
        dataclasses.dataclass(cls, eq=False, repr=False, kw_only=kw_only)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class _Fields(tuple[object, ...]):
    """The methods of every named tuple."""

    __slots__ = ()
    _fields: tuple[str, ...]

    @classmethod
    def _make(cls, values: Iterable[object]) -> _Fields:
        return cls(*values)  # type: ignore[arg-type]

    def _replace(self, /, **changes: object) -> _Fields:
        result = tuple.__new__(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise TypeError(f"{type(self).__name__} has no field {next(iter(changes))}")
        return result

    def _asdict(self) -> dict[str, object]:
        return dict(zip(self._fields, self, strict=True))

    def __getnewargs__(self) -> tuple[object, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"


@functools.cache
def _prototype(length: int) -> tuple[types.FunctionType, list[object]]:
    """The constructor and the getters of a named tuple with so many fields."""
    names = [f"field{position}" for position in range(length)]
    prototype = collections.namedtuple("Prototype", names)  # type: ignore[misc]
    return vars(prototype)["__new__"].__func__, [vars(prototype)[name] for name in names]


class _NamedTupleMaker(type):
    """`typing.NamedTuple` compiles each annotation and a constructor. This renames the fields of a prototype."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, object]) -> type:
        fields: tuple[str, ...] = tuple(members.get("__annotations__", ()))  # type: ignore[arg-type]
        defaults = tuple(members[field] for field in fields if field in members)
        assert not any(field in members for field in fields[: len(fields) - len(defaults)]), "defaults come last"
        prototype, getters = _prototype(len(fields))
        code = prototype.__code__.replace(co_varnames=("_cls", *fields), co_name="__new__", co_qualname=name)
        members |= dict(zip(fields, getters, strict=True), _fields=fields, __match_args__=fields, __slots__=())
        members["__new__"] = types.FunctionType(code, prototype.__globals__, argdefs=defaults)
        return type(name, (_Fields,), members)


if TYPE_CHECKING:
    from typing import NamedTuple
else:
    NamedTuple = type.__new__(_NamedTupleMaker, "NamedTuple", (), {})
