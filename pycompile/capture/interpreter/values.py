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
from pycompile.errors import NoticedLater, Unsupported
from pycompile.graph import Provenance
from pycompile.tracing.standin import StandIn

MAX_CONTAINER_LENGTH = 100_000
MAX_SYMBOLIC_WEIGHT = 64  # divisions: a recurrence that uses its state twice doubles them at each step
SYMBOLIC = (torch.SymInt, torch.SymFloat)
# Code that mentions one of these may look at its locals by name, so none of them is ever dead.
INTROSPECTION = frozenset("locals vars dir eval exec breakpoint _getframe currentframe f_locals set_trace".split())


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


class UnreadBool:
    """A Python bool that the graph computes. It may be passed on. Any look at it is a break where it was made."""

    __slots__ = ("compared", "place", "tensor")

    def __init__(self, tensor: StandIn, place: Provenance, compared: Sequence[StandIn]) -> None:
        self.tensor = tensor
        self.place = place
        self.compared = [(x, x._memory.writes) for x in compared]

    def reading(self) -> tuple[Callable[..., object], *tuple[StandIn, ...]]:
        """The call that gives it after the graph: `torch.equal` of what is `compared`, unless that has changed."""
        if self.compared and all(x._memory.writes == writes for x, writes in self.compared):
            return torch.equal, *[x for x, _ in self.compared]
        return torch.Tensor.item, self.tensor

    def refuse(self) -> NoReturn:
        cause = "Python uses a bool that depends on a tensor's values"
        raise NoticedLater(cause, "Keep the value in a tensor, for example with torch.where.").at(self.place)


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
