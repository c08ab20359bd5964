"""The branches on a tensor's value that need no graph break.

If one side only raises, as in an argument check, the trace takes the other, and the graph checks the condition as it
checks an index. Should that fail, the frame runs again in eager and raises the program's own exception.

If the condition compares a counter that the frame was given, the guards decide it.
"""

from __future__ import annotations

import itertools
import operator

import torch

from pycompile.capture.bytecode import intrinsics
from pycompile.capture.bytecode.decode import TRUTH, Program
from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.steps import (
    Apply,
    ExitWithException,
    Jump,
    JumpIf,
    LeaveIfExhausted,
    RaiseCurrent,
    Return,
    Send,
    Unknown,
    Yield,
)
from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.transforms import beneath_derivatives
from pycompile.capture.interpreter.values import Unread
from pycompile.capture.python_types import is_a
from pycompile.graph.assumptions import check_truth
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import StandIn

COMPARISONS = {
    getattr(torch.Tensor, spelling.format(name)): getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for spelling in ("{}", "__{}__")
}


def guarded_truth(t: Trace, condition: StandIn) -> bool | None:
    """The result of comparing a constant with an int64 scalar on the CPU, which is an input and is still unchanged."""
    node = condition._node
    if node is None or node.target not in COMPARISONS or len(node.args) != 2 or condition._memory.writes:
        return None
    counter, limit = t.recorder.stand_ins.get(node.operand(0)), node.args[1]
    if counter is None or not t.inputs.source_of(counter) or counter._memory.writes or type(limit) is not int:
        return None
    if counter.dtype != torch.int64 or counter.ndim or not counter.is_cpu:
        return None
    count = t.heap.guard_call(torch.Tensor.item, counter)
    return bool(t.realize(t.heap.guard_call(COMPARISONS[node.target], count, limit)))


def assumed_truth(t: Trace, frame: Frame, value: object) -> bool | None:
    """The truth of the condition that the frame is about to branch on, if the graph can check it instead."""
    value = value.flag if type(value) is Unread else value
    if not is_a(t.heap.real(value), torch.Tensor) or (truth := _side_that_goes_on(frame)) is None:
        return None
    return truth if require_truth(t, value, truth) else None


def require_truth(t: Trace, value: object, truth: bool) -> bool:
    """Has the graph check the truth of a tensor, and says whether it will.

    It does not where a failure may be usual, as each would cost a second run of the frame.
    """
    tensor = beneath_derivatives(t.realize(value))
    if type(tensor) is not StandIn or tensor._node is None or tensor._meta.numel != 1:
        return False
    if known_value(tensor) is not None or any(map(_expects_exceptions, t.stack.frames)):
        return False
    with t.recorder.transforms.suspended():
        t.recorder.call(check_truth, (tensor, truth), {}, must=True)
    t.heap.effects.append(NOT_IN_SUBGRAPHS)  # which may run in a backward, or apart from the frame
    return True


def _expects_exceptions(frame: Frame) -> bool:
    """Whether the frame is inside a `try`, or is that of an iterator, whose loop only an exception ends."""
    if frame.function.__code__.co_name == "__next__":
        return True
    handler = frame.instruction.handler
    return handler is not None and not frame.program.instructions[handler.target + 1].starts_with(ExitWithException)


def _side_that_goes_on(frame: Frame) -> bool | None:
    """None unless the test is that of a branch, of which exactly one side only raises."""
    instructions = frame.program.instructions
    ahead = ((index, step) for index in range(frame.index, len(instructions)) for step in instructions[index].steps)
    rest = itertools.islice(ahead, frame.step + 1, None)
    index, branch = next((index, step) for index, step in rest if step is not TRUTH)
    if type(branch) is not JumpIf or _only_raises(frame.program, index, -1):  # as an endless loop does
        return None
    if_taken, otherwise = (_only_raises(frame.program, start, index) for start in (branch.target, index + 1))
    return None if if_taken == otherwise else branch.truth == otherwise


def _only_raises(program: Program, start: int, branch: int) -> bool:
    """Whether every path from an instruction ends in a `raise`, with no return to before the branch."""
    seen = set()
    pending = [start]
    while pending:
        if (index := pending.pop()) <= branch:
            return False
        if index in seen:
            continue
        seen.add(index)
        goes_on = True
        for step in program.instructions[index].steps:
            if isinstance(step, (Return, Yield, Send, Unknown)):
                return False
            if isinstance(step, (Jump, JumpIf, LeaveIfExhausted)):
                pending.append(step.target)
            raises = isinstance(step, RaiseCurrent) or (isinstance(step, Apply) and step.function is intrinsics.throw)
            goes_on &= not (raises or isinstance(step, Jump))
        if goes_on:
            pending.append(index + 1)
    return True
