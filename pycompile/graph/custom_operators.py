"""Custom operators run exactly once. If a graph fails after one, eager runs the frame with its recorded result."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch._ops import OpOverload

from pycompile.graph.modes import DispatchMode
from pycompile.graph.operators import Target, Wrapper

WAIT = "_c10d_functional.wait_tensor"  # the compiler moves waits, and they may be repeated, so they are not recorded

_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


class Recorded(Wrapper):
    """Calls a custom operator, or what wraps one, and notes the outcome in the current `Record`."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        record = _record.get()
        outcomes = record.outcomes if record and not self.name.startswith(WAIT) else []
        token = _record.set(None)
        try:
            outcomes.append((self.op, self.op(*args, **kwargs)))
        except Exception as error:
            outcomes.append((self.op, error))
            raise
        finally:
            _record.reset(token)
        return outcomes[-1][1]


class Record:
    """The results or exceptions of the custom operators in one call of a graph."""

    def __init__(self) -> None:
        self.outcomes: list[tuple[Target, object]] = []

    def __enter__(self) -> Record:
        self.token = _record.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _record.reset(self.token)


@runtime_checkable
class _RanOnCopies(Protocol):
    """What a functional graph calls in place of an operator that writes to its arguments."""

    def write_back(self, outcome: Sequence[object], /, *args: object, **kwargs: object) -> object: ...


class Playback(DispatchMode):
    """Answers eager's calls of custom operators from a `Record`, without running them again."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.outcomes = record.outcomes[::-1]

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if not self.outcomes or str(func) != str(self.outcomes[-1][0]):
            return func(*args, **(kwargs or {}))
        called, outcome = self.outcomes.pop()
        if isinstance(outcome, Exception):
            raise outcome
        if called is func:
            return outcome
        assert isinstance(called, _RanOnCopies) and isinstance(outcome, tuple)
        return called.write_back(outcome, *args, **(kwargs or {}))
