"""Traces a frame as far as it can be traced.

What cannot be captured ends the attempt. The next one stops just before it, at the last place where the frames can be
put back together, so no attempt ever has to undo anything.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import types
from collections.abc import Iterator, Sequence

import torch

from pycompile.capture.bytecode.decode import decode, live_slots
from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.bytecode.frames import Break, Frame, Suspended
from pycompile.capture.bytecode.intrinsics import NULL
from pycompile.capture.calls import invoke, new_frame
from pycompile.capture.codegen import Builder
from pycompile.capture.guards.checks import GuardList
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.guards.sources import Source
from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS
from pycompile.capture.interpreter.inputs import NewlyFixed, UnwritableInputs
from pycompile.capture.interpreter.loop import MAX_FRAMES, Stop, run_frame
from pycompile.capture.interpreter.rolled import Unrolled
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import INTROSPECTION, CannotRebuild, LazyValue, Raised, Unbuilt
from pycompile.capture.python_types import is_a, is_library, is_ours
from pycompile.capture.pytorch import distributed, instance_histories, torch_state
from pycompile.capture.pytorch.checkpoints import place_early_stop
from pycompile.errors import EagerByDesign, NoticedLater, Unsupported
from pycompile.graph import Modes, Origin, nodes_in
from pycompile.tracing.modes import tracing_state

HOST_FRAMES_PER_CALL = 12


@dataclasses.dataclass(eq=False, repr=False)
class Captured:
    """The outcome of tracing a frame."""

    trace: Trace
    builder: Builder
    result: str | None  # None if the frame is to run in eager
    inputs: list[tuple[Source, object]] = dataclasses.field(default_factory=list)
    is_break: bool = False
    bucket_bytes: int = 0  # see `Options`
    reason: Unsupported | None = None  # for the break
    break_guards: GuardList | None = None  # the guards of the attempt that ran into that reason
    donated: tuple[int, ...] = ()  # see `Options`


def capture(
    function: types.FunctionType,
    entry: Entry,
    values: Sequence[object],
    dynamism: Dynamism,
    rejection: Unsupported | None = None,
) -> Captured:
    """Traces a frame, restarting until an attempt ends at its return or at a graph break.

    `rejection` comes from a later stage, and names a call that must stay out of the graph.
    """
    distributed.register_if_imported()
    reason = rejection
    stop_at = (rejection.break_step or None) if rejection else None
    break_guards = rejection.break_guards if rejection else None
    may_write_inputs = True
    while True:
        t = Trace(invoke, _root_names(function, entry, values), dynamism, stop_at, may_write_inputs)
        try:
            with t.scope.entered(), torch._C.DisableTorchFunction():
                captured = _attempt(t, function, entry, values, reason)
            if captured.is_break:
                captured.reason = reason
                captured.break_guards = break_guards
            return captured
        except UnwritableInputs:
            may_write_inputs = False
            t.heap.release()
            continue
        except (NewlyFixed, Unrolled):
            stop_at = reason = break_guards = None  # the steps count anew
            t.heap.release()
            continue
        except Unsupported as unsupported:
            break_step = unsupported.break_step if type(unsupported) is NoticedLater else t.stack.break_step
            reason = unsupported.with_traceback(None)
            reason.__cause__ = reason.__context__ = None
        except Raised as raised:
            break_step = t.stack.break_step
            reason = Unsupported(f"{type(raised.exception).__name__} is raised")
            reason.origin = t.raised_at
            reason.eager_raises = True
        except CannotRebuild as problem:
            break_step = t.created_at.get(id(problem.value), (None, t.innermost_call))[1]
            if problem.value is t.recorder.transforms:
                break_step = t.recorder.transforms.entered_at
                reason = reason or Unsupported(
                    "a tensor of a torch.func transform, or a dual level, outlives the graph"
                )
            reason = reason or Unsupported(
                "a class is defined and used"
                if type(problem.value) is Unbuilt
                else f"a {t.type_of(problem.value).__name__} object outlives the graph"
            )
        break_guards = break_guards or t.guards.finish(())
        t.heap.release()
        if stop_at is not None and break_step >= stop_at:
            raise AssertionError(f"tracing again did not get past: {reason}")
        if break_step == 0:
            reason.origin = None  # no break can help
            raise reason
        stop_at = break_step


def _root_names(function: types.FunctionType, entry: Entry, values: Sequence[object]) -> list[str]:
    names = decode(function.__code__).slots
    if entry.present is not None:
        names = tuple(names[at] if at < len(names) else f"stack{at}" for at, here in enumerate(entry.present) if here)
    return [function.__code__.co_name, *names[: len(values)]]


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + MAX_FRAMES * HOST_FRAMES_PER_CALL)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _attempt(
    t: Trace, function: types.FunctionType, entry: Entry, values: Sequence[object], reason: Unsupported | None
) -> Captured:
    builder = Builder(t)
    if not torch_state.guard_ambient_state(t):
        reason = EagerByDesign("a call under a dispatch mode, a torch.func transform or forward-mode autograd")
        reason.remedy = "Outside that, the function is compiled."
        reason.origin = _first_line(function, values)
        return Captured(t, builder, None, reason=reason)
    roots = [t.heap.root(source, value) for source, value in zip(t.guards.roots, (function, *values), strict=True)]
    modes = Modes.current()
    caches_casts = torch.is_autocast_cache_enabled()
    with tracing_state(), _room_to_recurse():
        frame = _first_frame(t, t.realize(roots[0]), entry, roots[1:])
        try:
            outcome = run_frame(t, frame).value
        except Stop as stop:
            outcome = stop.with_traceback(None)
            t.innermost_call = stop.frames[-1].called_at
        finally:
            is_in_transform = t.recorder.transforms.are_active
            t.recorder.transforms.leave_dual_level()
        if is_in_transform:
            raise CannotRebuild(t.recorder.transforms)
        torch_state.log_mode_changes(t, modes, caches_casts)
        is_break = type(outcome) is Stop
        if is_break and outcome.call and reason and reason.eager_raises:  # other arguments may well be fine
            for argument in outcome.call[1]:
                if type(argument) is LazyValue and is_a(argument.value, torch.Tensor):
                    t.realize(argument)
    unfinished = [generator for generator in t.generators if generator.needs_closing]
    for leftover in (*unfinished, *[token for changes in t.context_changes.values() for token, _ in changes]):
        raise CannotRebuild(leftover)
    place_early_stop(t, is_break and any(frame.instruction.handler for frame in outcome.frames))
    for effect in t.heap.net_effects():
        if effect is not NOT_IN_SUBGRAPHS:
            builder.do(effect.function, *effect.args)
    result = _build_break(t, builder, outcome) if is_break else builder.value(outcome)
    builder.set_grads()
    t.loops.check(t.recorder.graph)
    t.optional_blocks.finish()
    t.grads.guard_identities()
    instance_histories.refuse_later_uses(t, builder.instances)
    t.wrappers.connect_gradients()
    inputs = t.inputs.connect(t.recorder.graph, bool(t.recorder.tracked))
    t.recorder.conjugates.refuse_if_noticed(map(t.recorder.stand_ins.get, nodes_in(t.recorder.graph.outputs)))
    trains = modes.grad and any(is_a(value, torch.nn.Parameter) for _, value in inputs)
    bucket_bytes = torch_state.gradient_bucket_bytes(t) if trains else 0
    t.heap.guard_aliasing()
    return Captured(t, builder, result, inputs, is_break, bucket_bytes)


def _first_line(function: types.FunctionType, values: Sequence[object]) -> Origin | None:
    """That of the user's function. The call of a module begins in our code or torch's, and stands for its `forward`."""
    candidates: list[object] = [function]
    if values and is_a(values[0], torch.nn.Module):
        candidates.append(inspect.unwrap(inspect.getattr_static(type(values[0]), "forward")))
    for candidate in candidates:
        if isinstance(candidate, types.FunctionType) and not (is_ours(candidate) or is_library(candidate)):
            code = candidate.__code__
            return Origin(code.co_filename, code.co_firstlineno, code.co_name)
    return None


def _first_frame(t: Trace, function: types.FunctionType, entry: Entry, values: list[LazyValue]) -> Frame:
    t.follows_a_break = entry.present is not None
    frame = new_frame(t, function, values) if entry.present is None else Frame.continued(function, entry, values)
    frame.resumable = True
    return frame


def _build_break(t: Trace, builder: Builder, stop: Stop) -> str:
    frames = []
    for frame in stop.frames:
        code = frame.function.__code__
        live = live_slots(frame.program, frame.index)
        # What came from outside stays, since its lifetime may matter. So does what `super()` looks for.
        live |= {0} if "__class__" in code.co_freevars else set()
        keeps_all = not INTROSPECTION.isdisjoint(code.co_names)
        slots = [
            value if keeps_all or slot in live or type(value) is types.CellType or t.heap.source_of(value) else NULL
            for slot, value in enumerate(frame.slots)
        ]
        place = builder.constant(Suspended(frame.index, frame.step, len(slots)))
        frames.append(f"({place}, {builder.value(frame.function)}, [{builder.values((*slots, *frame.stack))}]), ")
    call = stop.call and (stop.call[0], tuple(stop.call[1]), stop.call[2])
    return f"{builder.constant(Break)}(({''.join(frames)}), {builder.value(call)})"
