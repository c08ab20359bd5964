"""The values of the symbolic interpreter.

They are real Python objects wherever possible. Tensors are stand-ins, sizes that vary are `torch.SymInt`, and what the
traced code creates is really created, with such values inside. Objects from outside the trace are themselves too, but
are read and written only through the `Heap`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from pycompile.capture.guards.sources import MISSING, Source
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn

MAX_CONTAINER_LENGTH = 100_000
MAX_SYMBOLIC_WEIGHT = 64  # divisions: a recurrence that uses its state twice doubles them at each step
SYMBOLIC = (torch.SymInt, torch.SymFloat)
# Code that mentions one of these may look at its locals by name, so none of them is ever dead.
INTROSPECTION = frozenset("locals vars dir eval exec breakpoint _getframe currentframe f_locals set_trace".split())

Reading = tuple[Callable[..., object], Sequence[object]]  # a function and its arguments


class LazyValue:
    """A value from outside that the trace has not looked at. Until it does, the value needs no guard."""

    __slots__ = ("has_type_guard", "source", "traced", "value")

    def __init__(self, source: Source, value: Any) -> None:
        self.source = source
        self.value = value
        self.traced = MISSING
        self.has_type_guard = False


class TracedArray:
    """A NumPy array or scalar that the graph computes. `kind` is the class that the program sees."""

    __slots__ = ("kind", "tensor")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: StandIn, kind: type) -> None:
        self.tensor = tensor
        self.kind = kind

    @property
    def is_scalar(self) -> bool:
        return self.kind.__name__ != "ndarray"


class Unread:
    """A value that is read after the graph has run. It may be passed on, but any look at it raises `refusal`."""

    __slots__ = ("flag", "reading", "refusal")

    def __init__(
        self,
        reading: Callable[[], Reading],
        refusal: Unsupported,
        flag: StandIn | None,
    ) -> None:
        self.reading = reading  # asked when the trace has ended
        self.refusal = refusal
        self.flag = flag  # of a bool: the same as a tensor

    def refuse(self) -> NoReturn:
        raise self.refusal


class Unbuilt:
    """A class that the traced code defines. If anything uses it, a graph break must build it."""


class CannotRebuild(Exception):
    """Frame code cannot rebuild this value, so the graph must end before it is made."""

    def __init__(self, value: object) -> None:
        self.value = value


class Raised(BaseException):
    """Carries an exception of the traced program through the interpreter's own frames."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


def checked_length(length: int) -> int:
    if length > MAX_CONTAINER_LENGTH:
        raise Unsupported(f"a container with more than {MAX_CONTAINER_LENGTH} items")
    return length
