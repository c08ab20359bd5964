"""Generators and iterators of the traced program, as real iterators that call back into the interpreter.

So `zip`, `enumerate` and `itertools` need no handlers of their own.
"""

from __future__ import annotations

import operator
import types
from typing import Any

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.interpreter.loop import exception_from, run_frame
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported

MATCHING = ("enter_handler", "leave_handler", "load_global", "collect", "copy", "swap", "apply", "jump_if")
CATCH_ALL = ("BaseException", "GeneratorExit")


class Generator:
    stands_for = types.GeneratorType

    def __init__(self, t: Trace, frame: Frame) -> None:
        self.trace, self.frame, self.handled = t, frame, None
        self.state = "new"
        t.generators.append(t.note_created(self))

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        return self.resume()

    @property
    def needs_closing(self) -> bool:
        """Whether dropping it would run some of its code: a `finally`, a `with`, or a handler for `GeneratorExit`."""
        instructions = self.frame.program.instructions
        handler = self.frame.instruction.handler if self.state == "suspended" else None
        while handler:
            index = handler.target
            while (steps := instructions[index].steps) != (("reraise",),):
                if any(step[0] not in MATCHING or step[-1] in CATCH_ALL for step in steps):
                    return True
                if any(step[0] == "apply" and step[1] not in (isinstance, operator.truth) for step in steps):
                    return True
                index = steps[-1][2] if steps and steps[-1][0] == "jump_if" else index + 1  # no clause matches
            handler = instructions[index].handler
        return False

    def resume(self, sent: Any = None, thrown: BaseException | None = None) -> Any:
        t, frame = self.trace, self.frame
        if self.state == "running" or (self.state == "new" and t.realize(sent) is not None):
            raise Unsupported("a generator is resumed when it cannot be")
        if self.state == "done" or (self.state == "new" and thrown):
            self.state = "done"
            raise Raised(thrown) if thrown else StopIteration
        if self.state == "suspended" and thrown is None:
            frame.stack.append(sent)
            frame.index += 1
        elif (
            thrown
            and frame.program.instructions[frame.index - 1].steps[:1]
            and frame.program.instructions[frame.index - 1].steps[0][0] == "send"
        ):
            raise Unsupported("an exception is thrown into `yield from`")
        outer, self.state = t.handled, "running"
        t.handled = self.handled or outer
        try:
            value, yielded = run_frame(t, frame, thrown)
        except Raised as raised:
            self.state = "done"
            if isinstance(raised.exception, StopIteration):
                raise Unsupported("a generator raises StopIteration") from None
            raise
        finally:
            self.handled, t.handled = t.handled if frame.handling else None, outer  # type: ignore[assignment]
        self.state = "suspended" if yielded else "done"
        if not yielded:
            raise StopIteration(value)
        return value


class ObjectIterator:
    """An object with a `__next__` written in Python."""

    def __init__(self, t: Trace, target: Any) -> None:
        self.trace, self.target = t, target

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
