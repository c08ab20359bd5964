"""The symbolic interpreter's loop, and the steps that need the trace."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pycompile.capture.bytecode import intrinsics
from pycompile.capture.bytecode.frames import JUMPED, MOVES, Frame
from pycompile.capture.bytecode.intrinsics import NULL
from pycompile.capture.bytecode.steps import (
    Apply,
    Call,
    EnterHandler,
    ExitWithException,
    Jump,
    LeaveHandler,
    LeaveIfExhausted,
    Load,
    LoadCell,
    LoadGlobal,
    MakeCell,
    MakeFunction,
    Pop,
    Push,
    PushGlobals,
    RaiseCurrent,
    Reraise,
    Return,
    Send,
    SetFunctionPart,
    Step,
    Store,
    StoreCell,
    Take,
    Unknown,
    Yield,
)
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter import blocks
from pycompile.capture.interpreter.branches import assumed_truth
from pycompile.capture.interpreter.objects import get_attribute
from pycompile.capture.interpreter.optional_blocks import DECIDERS, as_condition, run_optional
from pycompile.capture.interpreter.rolling import roll
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Raised
from pycompile.capture.python_types import is_a
from pycompile.capture.registry import HANDLERS, PYTHONS_OWN, TailCall, handler
from pycompile.capture.replay import set_cell
from pycompile.errors import TooLong, Unsupported
from pycompile.records import NamedTuple

MAX_FRAMES = 100
# They look at their caller's frame, so a break must let CPython run that frame.
FRAME_INSPECTORS = (locals, vars, dir, eval, exec, breakpoint, sys._getframe)

PendingCall: TypeAlias = tuple[Any, list[Any], dict[str, Any]]  # a function, its arguments and its keywords


class Exit(NamedTuple):
    """How a frame was left: by a return or a yield of this value."""

    value: Any
    yielded: bool = False


END_OF_TRIP = Exit(None)


class Stop(BaseException):
    """The trace has come to its graph break. Without `call`, the innermost frame must go on in CPython."""

    def __init__(self, frames: list[Frame], call: PendingCall | None) -> None:
        self.frames = frames
        self.call = call


@dataclasses.dataclass
class OuterException:
    """What a handler keeps on the stack: the exception that was being handled before."""

    exception: BaseException | None


def run_frame(t: Trace, frame: Frame, thrown: BaseException | None = None) -> Exit:
    if len(t.stack.frames) >= MAX_FRAMES:
        raise Unsupported(f"calls are nested more than {MAX_FRAMES} deep")
    t.stack.frames.append(frame)
    try:
        while True:
            try:
                if thrown is not None:
                    raise Raised(thrown)
                return _run(t, frame)
            except Raised as raised:
                thrown = None
                if not _enter_handler(t, frame, raised.exception):
                    raise
    except Unsupported as unsupported:
        t.locate(unsupported)
        raise
    finally:
        t.stack.frames.pop()


def _run(t: Trace, frame: Frame, until: int | None = None) -> Exit:
    """`until` is the head of a loop, at which it gives `END_OF_TRIP`."""
    program = frame.program.instructions
    calls = t.stack
    while True:
        steps = program[frame.index].steps
        if steps and type(steps[-1]) is LeaveIfExhausted:
            if frame.index == until:
                return END_OF_TRIP
            roll(t, frame, functools.partial(_run_trip, t, frame, frame.index))
        calls.steps = count = calls.steps + 1
        if frame.resumable and not frame.handling:
            calls.break_step = count
            if count == t.stop_at:
                _stop(t, frame)
        if count > calls.step_limit:
            raise TooLong(f"it runs more than {calls.step_limit} Python instructions")
        for frame.step, step in enumerate(steps):
            if type(step) is Push:  # these two are half of all steps, and a call would cost more than they do
                frame.stack.append(step.value)
                continue
            if type(step) is Load and (value := frame.slots[step.slot]) is not NULL:
                frame.stack.append(value)
                continue
            if type(step) is Apply:  # and these are half of the rest
                if step.function is getattr and not t.awaits_finalizer:
                    _load_attribute(t, frame)
                    continue
                outcome = _apply(t, frame, step.function, step.arity)
            elif traced := TRACED_STEPS.get(type(step)):
                outcome = traced(t, frame, *step)
            else:
                outcome = MOVES[type(step)](frame, *step)
            if outcome is JUMPED:
                break
            if outcome is not None:
                return outcome  # type: ignore[return-value]
        else:
            frame.index += 1


def _run_trip(t: Trace, frame: Frame, head: int) -> bool:
    try:
        return _run(t, frame, until=head) is END_OF_TRIP
    except Stop:
        return False


def _stop(t: Trace, frame: Frame) -> None:
    """Ends the trace just before the current instruction's first call."""
    stack, slots = list(frame.stack), list(frame.slots)
    steps = frame.instruction.steps
    for frame.step, step in enumerate(steps):
        if isinstance(step, (Apply, Call)):
            if isinstance(step, Apply):
                call: PendingCall = step.function, frame.pop_many(step.arity), {}
            else:
                call = _pop_call(t, frame, step.arity, step.names)
            callee = call[0].value if type(call[0]) is LazyValue else call[0]
            if not any(callee is inspector for inspector in FRAME_INSPECTORS):
                raise Stop(list(t.stack.frames), call)
            t.realize(call[0])
        if isinstance(step, PushGlobals):
            _globals(t, frame)
        elif type(step) in MOVES and not isinstance(step, (Jump, Store, Take)):
            MOVES[type(step)](frame, *step)
        else:
            break
    frame.stack = stack
    frame.slots = slots
    raise Stop(list(t.stack.frames), None)


def _enter_handler(t: Trace, frame: Frame, exception: BaseException) -> bool:
    if t.handled is not None and t.handled is not exception and exception.__context__ is None:
        exception.__context__ = t.handled
    handler = frame.instruction.handler
    if handler is None:
        t.raised_at = t.raised_at or t.stack.origin()
        return False
    t.raised_at = None
    del frame.stack[handler.depth :]
    if handler.pushes_position:
        frame.stack.append(0)  # only a traceback would show it
    frame.stack.append(exception)
    frame.index = handler.target
    frame.handling = True
    return True


# Takes the trace, the frame and the step's fields. Gives None, `JUMPED`, or an `Exit`.
StepRunner: TypeAlias = Callable[..., object]
TRACED_STEPS: dict[type[Step], StepRunner] = {}


def runs(kind: type[Step]) -> Callable[[StepRunner], StepRunner]:
    return lambda function: TRACED_STEPS.setdefault(kind, function)


def _drop(t: Trace, value: Any) -> None:
    """Notes that a reference is dropped. If that may run a finalizer, a graph break must come next."""
    real = value.value if type(value) is LazyValue else value
    if hasattr(type(real), "__del__") and t.heap.source_of(value) is not None:
        t.awaits_finalizer = True


def _let_finalizers_run(t: Trace) -> None:
    if t.awaits_finalizer:
        raise Unsupported("an object with a finalizer is dropped")


runs(Pop)(lambda t, frame: _drop(t, frame.stack.pop()))


@runs(Store)
def _store(t: Trace, frame: Frame, slot: int) -> None:
    if frame.slots[slot] is not NULL:
        _drop(t, frame.slots[slot])
    frame.slots[slot] = frame.stack.pop()


def _returned(t: Trace, frame: Frame) -> object:
    return run_frame(t, frame).value


def _apply(t: Trace, frame: Frame, function: Any, count: int) -> object:
    _let_finalizers_run(t)
    if function is operator.truth and type(frame.stack[-1]) is bool:
        return None
    operands: Sequence[object] = frame.pop_many(count)
    if function in DECIDERS:
        run = functools.partial(_returned, t)
        if not t.block_depth:
            operands = as_condition(t, frame, function, operands)
            if run_optional(t, frame, function, operands, run):
                return JUMPED
        if function is next and blocks.run_loop(t, frame, operands[0], run):
            return JUMPED
        if t.scope.data_symbols and (test := blocks.test_in(t, function, operands)) is not None:
            if (truth := blocks.settled_truth(t, frame, test)) is None:
                return Exit(blocks.fork(t, frame, test, (True, False), run))
            frame.stack.append(truth)
            return None
    result: object = assumed_truth(t, frame, *operands) if function is operator.truth else None
    if result is None:
        # An instruction's own function needs no guard, and always gets the arguments that its handler takes.
        is_handled = id(function) in PYTHONS_OWN
        result = HANDLERS[id(function)][1](t, *operands) if is_handled else TailCall(function, operands)
    if type(result) is TailCall:
        result = t.invoke(result.function, result.args, result.kwargs or {}, tail=True)
    frame.stack.append(result)
    return None


def _load_attribute(t: Trace, frame: Frame) -> None:
    """`_apply` for `getattr`, which decides nothing."""
    name = frame.stack.pop()
    result = get_attribute(t, frame.stack.pop(), name)
    if type(result) is TailCall:
        result = t.invoke(result.function, result.args, {}, tail=True)
    frame.stack.append(result)


def _pop_call(t: Trace, frame: Frame, count: int, names: tuple[str, ...] | None) -> PendingCall:
    if names is None:
        frame.stack[-1] = tuple(map(t.realize, t.realize(frame.stack[-1])))
    function, args, kwargs = frame.pop_call(count, names)
    if not args and (function.value if type(function) is LazyValue else function) is super and t.realize(function):
        code = frame.function.__code__
        slots = frame.program.slots
        instance = t.heap.cell(t.realize(frame.slots[0])) if slots[0] in code.co_cellvars else frame.slots[0]
        args = [t.heap.cell(t.realize(frame.slots[slots.index("__class__")])), instance]
    return function, args, kwargs


@runs(Call)
def _call(t: Trace, frame: Frame, count: int, names: tuple[str, ...] | None) -> Exit | None:
    _let_finalizers_run(t)
    function, args, kwargs = _pop_call(t, frame, count, names)
    if t.block_depth and not kwargs and (test := blocks.second_is_extreme(t, function, args)) is not None:
        return Exit(blocks.fork(t, frame, test, args[::-1], functools.partial(_returned, t)))
    frame.stack.append(t.invoke(function, args, kwargs, tail=True))
    return None


@runs(Return)
def _return(t: Trace, frame: Frame) -> Exit:
    return Exit(frame.stack.pop())


@runs(Yield)
def _yield(t: Trace, frame: Frame) -> Exit:
    return Exit(frame.stack.pop(), yielded=True)


@runs(Send)
def _send(t: Trace, frame: Frame, target: int, drops_receiver: bool) -> object:
    value = t.realize(frame.stack.pop())
    receiver = frame.stack[-1]
    try:
        frame.stack.append(
            t.call(next, receiver) if value is None else t.call(t.call(getattr, receiver, "send"), value)
        )
        return None
    except Raised as raised:
        if not isinstance(raised.exception, StopIteration):
            raise
        frame.stack[len(frame.stack) - drops_receiver :] = [raised.exception.value]
        return MOVES[Jump](frame, target)


@runs(Unknown)
def _unsupported(t: Trace, frame: Frame, name: str) -> None:
    raise Unsupported(f"the instruction {name}")


@runs(Load)
def _load_unbound(t: Trace, frame: Frame, slot: int) -> None:
    raise Unsupported(f"the variable {frame.program.slots[slot]} has no value")


@runs(MakeCell)
def _make_cell(t: Trace, frame: Frame, slot: int) -> None:
    frame.slots[slot] = types.CellType() if frame.slots[slot] is NULL else types.CellType(frame.slots[slot])


@runs(LoadCell)
def _load_cell(t: Trace, frame: Frame, slot: int) -> None:
    value = t.heap.cell(t.realize(frame.slots[slot]))
    if value is MISSING:
        raise Unsupported(f"the variable {frame.program.slots[slot]} has no value")
    frame.stack.append(value)


@runs(StoreCell)
def _store_cell(t: Trace, frame: Frame, slot: int) -> None:
    value = MISSING if (top := frame.stack.pop()) is NULL else top
    t.heap.write(t.realize(frame.slots[slot]), set_cell, value, key=None, value=value)


def _scope(t: Trace, frame: Frame, name: str) -> dict[str, Any]:
    frame.scopes = frame.scopes or {}
    if name not in frame.scopes:
        frame.scopes[name] = t.realize(t.heap.field(frame.function, name))
    return frame.scopes[name]


@runs(PushGlobals)
def _globals(t: Trace, frame: Frame) -> None:
    frame.stack.append(_scope(t, frame, "__globals__"))


@runs(LoadGlobal)
def _load_global(t: Trace, frame: Frame, name: str) -> None:
    for scope in ("__globals__", "__builtins__"):
        if (value := t.heap.entry(_scope(t, frame, scope), name)) is not MISSING:
            return frame.stack.append(value)
    raise Raised(NameError(f"name '{name}' is not defined", name=name))


@runs(MakeFunction)
def _make_function(t: Trace, frame: Frame) -> None:
    code = t.realize(frame.stack.pop())
    _scope(t, frame, "__builtins__")  # the new function shares both scopes, which must be known as external
    closure = tuple(types.CellType() for _ in code.co_freevars)
    frame.stack.append(t.note_created(types.FunctionType(code, _scope(t, frame, "__globals__"), closure=closure)))


@runs(SetFunctionPart)
def _set_function_part(t: Trace, frame: Frame, part: str) -> None:
    function = t.realize(frame.stack.pop())
    value = t.heap.contents(t.realize(frame.stack.pop()))
    if part == "closure":
        function = t.note_created(
            types.FunctionType(function.__code__, function.__globals__, closure=tuple(map(t.realize, value)))
        )
    elif part == "__annotations__":
        function.__annotations__ = dict(zip(map(t.realize, value[::2]), value[1::2], strict=True))
    else:
        setattr(function, part, value)
    frame.stack.append(function)


@runs(EnterHandler)
def _push_exception(t: Trace, frame: Frame) -> None:
    frame.stack.insert(len(frame.stack) - 1, OuterException(t.handled))
    t.handled = frame.stack[-1]


@runs(LeaveHandler)
def _pop_exception(t: Trace, frame: Frame) -> None:
    t.handled = frame.stack.pop().exception
    goes_on_raising = frame.program.instructions[frame.index + 1].starts_with(Reraise)
    frame.handling = goes_on_raising or any(type(value) is OuterException for value in frame.stack)


@runs(Reraise)
def _reraise(t: Trace, frame: Frame) -> None:
    raise Raised(frame.stack.pop())


@runs(RaiseCurrent)
def _raise_current(t: Trace, frame: Frame) -> None:
    if t.handled is None:
        raise Unsupported("a bare raise outside any traced handler")
    raise Raised(t.handled)


@runs(ExitWithException)
def _exit_with_exception(t: Trace, frame: Frame, depth: int) -> None:
    exception = frame.stack[-1]
    frame.stack.append(t.call(frame.stack[-depth], t.type_of(exception), exception, None))


def exception_from(t: Trace, value: Any) -> BaseException:
    value = t.realize(value)
    value = t.call(value) if is_a(value, type) else value
    if not is_a(value, BaseException) or t.heap.is_external(value):
        raise Unsupported("raising something other than a new exception")
    return value


@handler(intrinsics.throw)
def throw(t: Trace, exception: Any, *cause: Any) -> None:
    error = exception_from(t, exception)
    if cause:
        error.__cause__ = None if t.realize(cause[0]) is None else exception_from(t, cause[0])
    raise Raised(error)
