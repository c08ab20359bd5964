"""Custom operators run exactly once. If a graph fails after one, eager runs the frame with its recorded result."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch._ops import OpOverload

from pycompile.graph.ir import HigherOrderOperator, Node, TensorMeta, is_custom_operator, leaves_of
from pycompile.graph.modes import DispatchMode
from pycompile.graph.operators import Target, Wrapper, operator_of
from pycompile.records import NamedTuple
from pycompile.symbolic.scope import depends_on_data

WAIT = "_c10d_functional.wait_tensor"  # the compiler moves waits, and they may be repeated, so they are not recorded

_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)
_is_in_block = contextvars.ContextVar("is_in_block", default=False)  # one that is `Recorded`


def is_collective(op: Target) -> bool:
    return operator_of(op).name.startswith(("_c10d_functional", "_dtensor."))


class Outcome(NamedTuple):
    op: Target
    value: object  # the result, or an exception
    arguments: object  # None if any will do


class Recorded(Wrapper):
    """Calls a custom operator, or what wraps one, and notes the outcome in the current `Record`."""

    keeps_arguments = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        if isinstance(self.op, HigherOrderOperator):  # eager knows only the calls inside: see `call_in_block`
            return contextvars.copy_context().run(_call_block, self.op, args)
        record = _record.get()
        outcomes = record.outcomes if record and not self.name.startswith(WAIT) else []
        token = _record.set(None)
        arguments = (args, kwargs) if self.keeps_arguments else None
        try:
            outcomes.append(Outcome(self.op, self.op(*args, **kwargs), arguments))
        except Exception as error:
            outcomes.append(Outcome(self.op, error, arguments))
            raise
        finally:
            _record.reset(token)
        return outcomes[-1].value


class RecordedWithArguments(Recorded):
    """For a call whose sizes depend on data. Rounding may have eager select other rows, or put them in another order.

    Eager's call is then another one, and this one's result would be wrong for it.
    """

    keeps_arguments = True


def recorded(node: Node) -> Recorded:
    """What a compiled graph calls for a custom operator."""
    assert node.target is not None
    metas = leaves_of(TensorMeta, [node.meta, *[x.meta for x in node.operands]])
    is_by_data = any(depends_on_data(size) for meta in metas for size in meta.shape) and not is_collective(node.target)
    return (RecordedWithArguments if is_by_data and isinstance(node.target, OpOverload) else Recorded)(node.target)


def _is_close(a: object, b: object) -> bool:
    """Whether two arguments differ by no more than rounding."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and a == b
    if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return torch.allclose(a, b, tolerance, tolerance, equal_nan=True)


def _call_block(block: Target, args: Sequence[object]) -> object:
    _is_in_block.set(True)
    return block(*args)


class _Recording(DispatchMode):
    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return (RecordedWithArguments(func) if is_custom_operator(func) else func)(*args, **(kwargs or {}))


def call_in_block(op: Target, /, *args: object, **kwargs: object) -> object:
    """Calls a custom operator in a block's body, and notes what that comes to if the graph's own calls are noted."""
    with _Recording() if _is_in_block.get() else contextlib.nullcontext():
        return op(*args, **kwargs)


class Record:
    """The results or exceptions of the custom operators in one call of a graph."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []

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
        called, outcome, arguments = self.outcomes.pop()
        if arguments is not None:
            before, now = leaves_of(object, arguments), leaves_of(object, (args, kwargs or {}))
            if len(before) != len(now) or not all(map(_is_close, before, now)):
                return func(*args, **(kwargs or {}))
        if isinstance(outcome, Exception):
            raise outcome
        if called is func:
            return outcome
        assert isinstance(called, _RanOnCopies) and isinstance(outcome, tuple)
        return called.write_back(outcome, *args, **(kwargs or {}))
