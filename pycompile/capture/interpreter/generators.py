"""Generators and iterators of the traced program, as real iterators that call back into the interpreter.

So `zip`, `enumerate` and `itertools` need no handlers of their own.
"""

from __future__ import annotations

import enum
import operator
import types
from typing import Any

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.steps import (
    Apply,
    Collect,
    Copy,
    EnterHandler,
    JumpIf,
    LeaveHandler,
    LoadGlobal,
    Reraise,
    Send,
    Step,
    Swap,
)
from pycompile.capture.interpreter.loop import exception_from, run_frame
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported

# The steps with which an `except` clause tests an exception.
MATCHING = (EnterHandler, LeaveHandler, LoadGlobal, Collect, Copy, Swap, Apply, JumpIf)
CATCH_ALL = ("BaseException", "GeneratorExit")


class State(enum.Enum):
    """Where a generator is in its life."""

    NEW = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    DONE = enum.auto()


def _only_matches(step: Step) -> bool:
    """Whether the step is part of an `except` clause's test that `GeneratorExit` would not pass."""
    if isinstance(step, LoadGlobal):
        return step.name not in CATCH_ALL
    if isinstance(step, Apply):
        return step.function in (isinstance, operator.truth)
    return isinstance(step, MATCHING)


class Generator:
    """A generator of the traced program. Resuming it interprets its frame."""

    stands_for = types.GeneratorType

    def __init__(self, t: Trace, frame: Frame) -> None:
        self.trace = t
        self.frame = frame
        self.handled: BaseException | None = None  # the exception that it was handling when it last yielded
        self.state = State.NEW
        t.generators.append(t.note_created(self))

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        return self.resume()

    @property
    def needs_closing(self) -> bool:
        """Whether dropping it would run some of its code: a `finally`, a `with`, or a handler for `GeneratorExit`."""
        instructions = self.frame.program.instructions
        handler = self.frame.instruction.handler if self.state is State.SUSPENDED else None
        while handler:
            index = handler.target
            while not instructions[index].starts_with(Reraise):
                steps = instructions[index].steps
                if not all(map(_only_matches, steps)):
                    return True
                # Follow the path on which no clause matches.
                index = steps[-1].target if steps and isinstance(steps[-1], JumpIf) else index + 1
            handler = instructions[index].handler
        return False

    def resume(self, sent: Any = None, thrown: BaseException | None = None) -> Any:
        t = self.trace
        frame = self.frame
        t.heap.note_local_write(self)
        if self.state is State.RUNNING or (self.state is State.NEW and t.realize(sent) is not None):
            raise Unsupported("a generator is resumed when it cannot be")
        if self.state is State.DONE or (self.state is State.NEW and thrown):
            self.state = State.DONE
            raise Raised(thrown) if thrown else StopIteration
        if self.state is State.SUSPENDED and thrown is None:
            frame.stack.append(sent)
            frame.index += 1
        elif thrown and frame.program.instructions[frame.index - 1].starts_with(Send):
            raise Unsupported("an exception is thrown into `yield from`")
        outer = t.handled
        self.state = State.RUNNING
        t.handled = self.handled or outer
        try:
            value, yielded = run_frame(t, frame, thrown)
        except Raised as raised:
            self.state = State.DONE
            if isinstance(raised.exception, StopIteration):
                raise Unsupported("a generator raises StopIteration") from None
            raise
        finally:
            self.handled = t.handled if frame.handling else None
            t.handled = outer
        self.state = State.SUSPENDED if yielded else State.DONE
        if not yielded:
            raise StopIteration(value)
        return value


class ObjectIterator:
    """A real iterator over an object whose `__next__` must be interpreted."""

    def __init__(self, t: Trace, target: Any) -> None:
        self.trace = t
        self.target = target

    def __iter__(self) -> ObjectIterator:
        return self

    def __next__(self) -> Any:
        try:
            return self.trace.call(next, self.target)
        except Raised as raised:
            raise raised.exception if isinstance(raised.exception, StopIteration) else raised from None


def _traced(t: Trace, generator: Any) -> Generator:
    if not isinstance(generator := t.realize(generator), Generator):
        raise Unsupported("a generator that was started outside the compiled code")
    return generator


@handler(types.GeneratorType.send)
def send(t: Trace, generator: Any, value: Any) -> Any:
    return t.call_native(_traced(t, generator).resume, value)


@handler(types.GeneratorType.throw)
def throw(t: Trace, generator: Any, kind: Any, value: Any = None, traceback: Any = None) -> Any:
    return t.call_native(
        _traced(t, generator).resume, thrown=exception_from(t, kind if t.realize(value) is None else value)
    )


@handler(types.GeneratorType.close)
def close(t: Trace, generator: Any) -> None:
    try:
        throw(t, generator, GeneratorExit)
    except Raised as raised:
        if isinstance(raised.exception, (GeneratorExit, StopIteration)):
            return
        raise
    raise Unsupported("a generator ignores GeneratorExit")
