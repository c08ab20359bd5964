"""A frame's state, and the steps that only move values around, which are the same for traced and for real values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from pycompile.capture.bytecode.decode import Instruction, Program, decode
from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.bytecode.intrinsics import EXHAUSTED, NULL
from pycompile.capture.bytecode.steps import (
    BuildSlice,
    Collect,
    Copy,
    DropNull,
    FillNull,
    Jump,
    JumpIf,
    LeaveIfExhausted,
    Lift,
    Negate,
    Pop,
    Push,
    Sink,
    Spread,
    Step,
    Store,
    Swap,
    Take,
)
from pycompile.graph import Origin
from pycompile.records import NamedTuple

JUMPED = object()  # what a step returns once it has set `index`; the rest of its instruction is skipped


class Suspended(NamedTuple):
    """What is fixed about a frame at a break. Its values come with each call."""

    instruction: int
    step: int
    slot_count: int


class Break(NamedTuple):
    """Frames, outermost first, as `(Suspended, function, values)`. The innermost waits for `call`, if there is one."""

    frames: tuple[tuple[Suspended, Any, list[Any]], ...]
    call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Frame:
    """The state of one running function, whose values may be traced or real."""

    function: Any
    program: Program
    slots: list[Any]  # `NULL` where unbound
    stack: list[Any]
    index: int = 0  # of the current instruction
    step: int = 0  # within it
    resumable: bool = False  # whether a graph break may stop inside this frame
    called_at: int = 0  # the last step before it began at which a break was possible
    handling: bool = False  # whether it is dealing with an exception
    scopes: Any = None  # its globals and builtins, once read

    @classmethod
    def continued(cls, function: Any, entry: Entry, values: Sequence[Any]) -> Frame:
        program = decode(function.__code__)
        rest = iter(values)
        state = [next(rest) if here else NULL for here in entry.present or ()]
        return cls(function, program, state[: len(program.slots)], state[len(program.slots) :], entry.index)

    @property
    def instruction(self) -> Instruction:
        return self.program.instructions[self.index]

    @property
    def origin(self) -> Origin:
        code = self.function.__code__
        return Origin(code.co_filename, self.instruction.line, code.co_name)

    def pop_many(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def pop_call(self, count: int, names: tuple[str, ...] | None) -> tuple[Any, list[Any], dict[str, Any]]:
        names = self.stack.pop() if names is None else names
        args = self.pop_many(count + 2)
        function = args.pop(0)
        if function is NULL:  # one of these two slots may be empty
            function = args.pop(0)
        elif args[0] is NULL:
            del args[0]
        if not names:
            return function, args, {}
        positional = len(args) - len(names)
        return function, args[:positional], dict(zip(names, args[positional:], strict=True))


def _swap(frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


def _pop(frame: Frame) -> None:
    frame.stack.pop()


def _jump(frame: Frame, target: int) -> object:
    frame.index = target
    return JUMPED


def _leave_if_exhausted(frame: Frame, target: int) -> object:
    if frame.stack[-1] is not EXHAUSTED:
        return None
    del frame.stack[-2:]
    return _jump(frame, target)


def _take(frame: Frame, slot: int) -> None:
    frame.stack.append(frame.slots[slot])
    frame.slots[slot] = NULL


def _sink(frame: Frame, depth: int) -> None:
    value = frame.stack.pop()
    frame.stack.insert(len(frame.stack) - depth, value)


# Each takes the frame and the step's fields.
MOVES: dict[type[Step], Callable[..., object]] = {
    Push: lambda frame, value: frame.stack.append(value),
    Pop: _pop,
    Copy: lambda frame, depth: frame.stack.append(frame.stack[-depth]),
    Swap: _swap,
    Lift: lambda frame, depth: frame.stack.append(frame.stack.pop(-depth)),
    Sink: _sink,
    DropNull: lambda frame, count: frame.stack.extend([v for v in frame.pop_many(count) if v is not NULL]),
    FillNull: lambda frame: frame.stack.append(None if (top := frame.stack.pop()) is NULL else top),
    Collect: lambda frame, kind, count: frame.stack.append(kind(frame.pop_many(count))),
    BuildSlice: lambda frame, count: frame.stack.append(slice(*frame.pop_many(count))),
    Spread: lambda frame: frame.stack.extend(reversed(frame.stack.pop())),
    Negate: lambda frame: frame.stack.append(not frame.stack.pop()),
    Store: lambda frame, slot: frame.slots.__setitem__(slot, frame.stack.pop()),
    Take: _take,
    Jump: _jump,
    JumpIf: lambda frame, truth, target: _jump(frame, target) if frame.stack.pop() is truth else None,
    LeaveIfExhausted: _leave_if_exhausted,
}
