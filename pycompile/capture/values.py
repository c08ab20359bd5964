"""The values of the symbolic interpreter.

They are real Python objects wherever possible. Tensors are stand-ins, sizes that vary are `torch.SymInt`, and what the
traced code creates is really created, with such values inside. Objects from outside the trace are themselves too, but
are read and written only through the `Heap`.
"""

from __future__ import annotations

import enum
import numbers
import re
import types
from typing import Any

import torch

from pycompile.capture.sources import MISSING, Source

# Immutable, and compared by value.
SCALARS = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, re.Pattern}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
)
C_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Known by identity alone.
SINGULAR = (type, types.ModuleType, types.CodeType, enum.Enum, *C_CALLABLES, *C_FIELDS)
IMMUTABLE_TYPE_FLAG = 1 << 8


class Unread:
    """A value from outside that the trace has not looked at. Until it does, the value needs no guard."""

    __slots__ = ("source", "traced", "value")

    def __init__(self, source: Source, value: Any) -> None:
        self.source, self.value, self.traced = source, value, MISSING


class Address:
    """The `id` of an object. It serves as a key and in comparisons with its like, though its number is not known."""

    def __init__(self, target: Any) -> None:
        self.target = target


class Unbuilt:
    """A class that the traced code defines. If anything uses it, a graph break must build it."""


class CannotRebuild(Exception):
    """The value must be made by real Python, so the graph has to end before it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Raised(BaseException):
    """Carries an exception of the traced program through the interpreter's own frames."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in SCALARS or (kind.__module__ == "numpy" and issubclass(kind, numbers.Number))


def is_bound_builtin(value: Any) -> bool:
    """Such as `[].append`: a new object at each lookup."""
    if type(value) is types.MethodWrapperType:
        return True
    owner = value.__self__ if type(value) is types.BuiltinFunctionType else None
    return not (
        owner is None
        or isinstance(owner, (type, types.ModuleType))
        or "pybind11" in repr(type(owner))
        or type(owner).__name__ == "PyCapsule"
    )


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` that runs none of the user's code."""
    return issubclass(type(value), kinds)


def name_of(function: Any) -> str:
    if is_a(function, (type, types.FunctionType, types.MethodType, *C_CALLABLES)):
        return str(function.__qualname__)
    return f"a {type(function).__qualname__} object"
