"""Runs a graph break: the call that could not be captured, then the rest of each frame, innermost first.

A frame's continuation returns here when it breaks again, so the call stack does not grow with the number of breaks.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence

from pycompile.capture.bytecode.decode import decode
from pycompile.capture.bytecode.encode import run_rest
from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.bytecode.frames import JUMPED, MOVES, Break, Frame
from pycompile.capture.bytecode.intrinsics import NULL
from pycompile.capture.bytecode.steps import Apply, Call, Return
from pycompile.graph.interpreter import call_from
from pycompile.runtime.extension import _C

# Runs a frame's compiled continuation: gives its result, another `Break`, or `RUN_IN_EAGER`.
Continue = Callable[[types.FunctionType, Entry, tuple[object, ...]], object]


def _call_from(
    frame: Frame, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    return call_from(frame.origin, frame.function.__globals__, function, args, kwargs)


def _finish_instruction(frame: Frame, value: object) -> None:
    frame.stack.append(value)
    for step in frame.instruction.steps[frame.step + 1 :]:
        if isinstance(step, Apply):
            frame.stack.append(_call_from(frame, step.function, frame.pop_many(step.arity), {}))
        elif isinstance(step, Call):
            frame.stack.append(_call_from(frame, *frame.pop_call(step.arity, step.names)))
        elif MOVES[type(step)](frame, *step) is JUMPED:
            return
    frame.index += 1


def _continue(frame: Frame, compiled: Continue) -> object:
    if frame.instruction.starts_with(Return):
        return frame.stack[-1]
    state = frame.slots + frame.stack
    entry = Entry(frame.index, tuple(value is not NULL for value in state))
    outcome = compiled(frame.function, entry, tuple(value for value in state if value is not NULL))
    return _in_eager(frame) if outcome is _C.RUN_IN_EAGER else outcome


def _in_eager(frame: Frame, error: BaseException | None = None) -> object:
    return run_rest(frame.function, frame.index, frame.slots, frame.stack, error)


def run_from(function: types.FunctionType, entry: Entry, values: Sequence[object]) -> object:
    return _in_eager(Frame.continued(function, entry, values))


def _take_frames(stopped: Break) -> list[Frame]:
    """The frames of a break. Their values leave `stopped`, so that each object dies when the program lets go of it."""
    frames = []
    for (index, step, count), function, values in stopped.frames:
        frames.append(Frame(function, decode(function.__code__), values[:count], values[count:], index, step))
        values.clear()
    return frames


def resume(compiled: Continue, outcome: object) -> object:
    """The trampoline. It runs breaks and continuations until the outermost frame returns or raises."""
    frames: list[Frame] = []
    error: BaseException | None = None
    try:
        while frames or type(outcome) is Break:
            try:
                if error is not None:
                    frame = frames.pop()
                    if frame.instruction.handler:
                        outcome = _in_eager(frame, error)
                        error = None
                elif type(outcome) is Break:
                    frames += _take_frames(outcome)
                    call = outcome.call
                    outcome = None
                    outcome = _call_from(frames[-1], *call) if call else _in_eager(frames.pop())
                    del call
                else:
                    _finish_instruction(frames[-1], outcome)
                    outcome = _continue(frames.pop(), compiled)
            except BaseException as raised:
                outcome = None
                error = raised
        if error is not None:
            raise error
        return outcome
    finally:
        error = None  # its traceback refers to this frame
