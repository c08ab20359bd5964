"""torch's functions that are not operators: modes, questions about the process, and markers."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributions.utils import _lazy_property_and_property

from pycompile.capture.bytecode.intrinsics import call_unpacked
from pycompile.capture.guards import queries
from pycompile.capture.guards.checks import GuardKind
from pycompile.capture.guards.sources import SourceKind, cell_contents
from pycompile.capture.interpreter.branches import require_truth
from pycompile.capture.interpreter.counted import Rows, is_long, require_few_rows
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.numbers import constant_fold
from pycompile.capture.interpreter.optional_blocks import true_positions
from pycompile.capture.interpreter.rolled import Site
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import PYTHON_MODULES, is_a, is_library_module
from pycompile.capture.registry import TailCall, handler, named_handler
from pycompile.errors import Unsupported, UnsupportedUse
from pycompile.graph import Modes, leaves
from pycompile.runtime.extension import _C
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.constants import known_value
from pycompile.tracing.modes import AMBIENT, DETERMINISM, FOREIGN_MODES
from pycompile.tracing.standin import StandIn

MAX_LISTED = 64  # integers, each of which the graph reads by a call of its own

C: Any = torch._C

MODE_QUERIES = (
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_autocast_cache_enabled),
    *(torch.get_autocast_gpu_dtype, torch.get_autocast_cpu_dtype, torch.is_autocast_cpu_enabled),
)
MODE_SWITCHES = (torch.set_autocast_enabled, torch.set_autocast_dtype, torch.set_autocast_cache_enabled)
# Tracing runs outside these modes.
SUSPENDED = (torch.is_inference_mode_enabled, C._is_fwd_grad_enabled, torch.is_anomaly_enabled)
# Asked again by the guards on every call.
OBSERVED = (
    *FOREIGN_MODES,
    *DETERMINISM,
    *SUSPENDED,
    *(torch.get_default_dtype, torch.get_num_threads, torch.distributed.is_initialized),
    *(C._get_cudnn_enabled, C._get_mkldnn_enabled, C._get_float32_matmul_precision),
)
# They do not change while a process runs.
FIXED = (
    *(
        torch.cuda.is_available,
        torch.cuda.device_count,
        torch.backends.cudnn.version,
        C._accelerator_getAccelerator,
        torch.backends.mps.is_available,
        torch.distributed.is_available,
    ),
    *(C._get_privateuse1_backend_name, C._is_autocast_available, C._autocast_supported_devices, C._get_accelerator),
)
ANSWERS = {
    False: (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_exporting),
    None: (C._get_tracing_state, C._log_api_usage_once, torch.clear_autocast_cache),
}
KEEPS_EAGER_PATH = ("torch.nn.modules.", "torch.nn.functional", "torch.nn.parallel.", "torch.optim.")
NEEDS_COMPILED_PATH = ("torch.optim.optimizer", "torch.optim.sgd")  # in eager, they read numbers out of tensors

for _function in OBSERVED:
    handler(_function)(lambda t, *args, function=_function: t.heap.guard_call(function, *t.as_constant(args)))
for _function in FIXED:
    handler(_function)(lambda t, *args, function=_function: _fixed(t, function, *t.as_constant(args)))
for _answer, _functions in ANSWERS.items():
    handler(*_functions)(lambda t, *args, answer=_answer: answer)


@handler(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def is_compiling(t: Trace) -> bool:
    """True, except in torch's own modules and optimizers, which would skip checks and hooks or change paths."""
    caller = str(t.stack.frames[-1].function.__globals__.get("__name__"))
    return caller in NEEDS_COMPILED_PATH or not caller.startswith(KEEPS_EAGER_PATH)


@named_handler("torch._dynamo.mutation_guard", "GenerationTracker.tag")
def tag_new_module(t: Trace, *args: object) -> None:
    """Once a real `torch.compile` has run, it notes each new module, such as a slice of a `ModuleList`, for itself."""


_warned: dict[Any, Any] = {}  # what `warnings` keeps for each module, to give a warning once


@handler(warnings.warn)
def warn(t: Trace, message: object, category: object = None, *options: object, **more: object) -> None:
    """A warning of one of torch's operators, or that a part of torch is deprecated, is given while tracing."""
    caller = t.stack.frames[-1].function
    is_decorator = caller.__code__.co_qualname.startswith("deprecated.__call__.")
    wrapped = [value for value in map(cell_contents, caller.__closure__ or ()) if callable(value)]
    wraps_library = all(is_library_module(getattr(x, "__module__", None) or "builtins") for x in wrapped)
    if not (caller.__globals__.get("__name__") in PYTHON_MODULES or (is_decorator and wraps_library)):
        raise Unsupported("a warning is given")
    origin = t.stack.origin(skip=1) or t.stack.frames[-1].origin
    try:
        kind = t.as_constant(category) or UserWarning
        warnings.warn_explicit(t.as_constant(message), kind, origin.file, origin.line, registry=_warned)
    except Warning:
        raise Unsupported("a warning is an error") from None


def _fixed(t: Trace, function: Any, *args: Any) -> Any:
    return copy.copy(t.call_native(t.heap.once, function, (), *args))


def guard_ambient_state(t: Trace) -> bool:
    """Guards what every torch call depends on. False if the frame must run in eager."""
    for function in AMBIENT:
        t.realize(t.heap.guard_call(function))
    for function in SUSPENDED:  # read while they still have the frame's answers, and guarded only if used
        t.heap.guard_call(function)
    if C._is_any_autocast_enabled():
        _guard_autocast(t)
    t.overrides.read_modes()
    dual_level = t.heap.entry(t.heap.instance_dict(t.heap.track_external(torch.autograd.forward_ad)), "_current_level")
    states = [dual_level, *[t.heap.guard_call(function) for function in FOREIGN_MODES]]
    for state in states:
        t.guards.add(GuardKind.EQUALS, state.source, operand=state.value)
    return dual_level.value < 0 and not any(state.value for state in states[1:])


def gradient_bucket_bytes(t: Trace) -> int:
    """The size of the portions in which a surrounding `DistributedDataParallel` sends gradients, or 0."""
    wrapper = t.realize(t.heap.lookup(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module"))
    return 0 if wrapper is None else int(t.realize(t.heap.entry(t.heap.instance_dict(wrapper), "bucket_bytes_cap")))


def _guard_autocast(t: Trace) -> None:
    state = t.heap.guard_call(queries.autocast_state)
    t.guards.add(GuardKind.EQUALS, state.source, operand=state.value)


# Modes are really switched while tracing, so that torch calls see them. `log_mode_changes` keeps what lasts.


def _on_autocast(function: Any, t: Trace, *args: Any) -> Any:
    _guard_autocast(t)
    if args and type(device := t.as_constant(args[0])) is str and device not in ("cpu", "cuda"):
        if function in MODE_SWITCHES:
            raise Unsupported(f"autocast on the device {device}")
        return t.heap.guard_call(function, device)
    return constant_fold(t, function, *args)


for _function in (*MODE_QUERIES, *MODE_SWITCHES, C._is_any_autocast_enabled):
    handler(_function)(functools.partial(_on_autocast, _function))
handler(torch.is_grad_enabled)(lambda t: torch.is_grad_enabled())
handler(C._set_grad_enabled)(lambda t, enabled: constant_fold(t, C._set_grad_enabled, enabled))


@handler(torch.autocast_increment_nesting)
def enter_autocast(t: Trace) -> int:
    """Eager drops the cached casts of weights between regions, which matters once a weight has changed."""
    if not t.recorder.autocast_depth and any(memory.base.requires_grad for memory in t.recorder.writes):
        torch.clear_autocast_cache()
        t.recorder.record(torch.clear_autocast_cache)
    t.recorder.autocast_depth += 1
    return t.recorder.autocast_depth


@handler(torch.autocast_decrement_nesting)
def leave_autocast(t: Trace) -> int:
    if not t.recorder.autocast_depth:
        raise Unsupported("leaving an autocast region that was entered outside the graph")
    t.recorder.autocast_depth -= 1
    return t.recorder.autocast_depth


def log_mode_changes(t: Trace, before: Modes, cache_was_enabled: bool) -> None:
    now = Modes.current()
    if now.grad != before.grad:
        t.heap.effects.append(Effect(C._set_grad_enabled, (now.grad,)))
    if now.autocast != before.autocast:
        t.heap.effects.append(Effect(now.apply, ()))
    if torch.is_autocast_cache_enabled() != cache_was_enabled:
        t.heap.effects.append(Effect(torch.set_autocast_cache_enabled, (not cache_was_enabled,)))
    for _ in range(t.recorder.autocast_depth):
        t.heap.effects.append(Effect(torch.autocast_increment_nesting, ()))
    t.heap.effects += t.recorder.switches.lasting_effects()
    t.heap.effects += t.overrides.lasting_effects()


handler(torch.Tensor.__hash__)(lambda t, tensor: TailCall(id, (tensor,)))
handler(_C.call)(lambda t, variants, function, args, kwargs: TailCall(call_unpacked, (function, args, kwargs)))


@handler(torch.Tensor.__iter__)
def iterate_tensor(t: Trace, tensor: object) -> object:
    if depends_on_data(from_torch(t.call(len, tensor))) and (positions := true_positions(t, t.realize(tensor))):
        return t.note_created(positions)
    tensor = t.realize(tensor)
    if t.may_roll and type(tensor) is StandIn and (is_long(count := tensor._meta.shape[0]) or depends_on_data(count)):
        site = Site(t.loops.dynamism, t.stack.frames[-1], t.stack.break_step)
        if site.may_nest:
            return t.note_created(Rows(t.recorder, tensor, 0, Modes.current(), site.unroll))
    require_few_rows(t.as_constant(t.call(len, tensor)))
    return TailCall(iter, (t.call(t.call(getattr, tensor, "unbind"), 0),))


@handler(torch.Tensor.tolist)
def to_list(t: Trace, value: object) -> object:
    """The values of a known tensor, or a few integers that the graph learns, as the sizes for `split` are."""
    tensor = t.realize(value)
    if type(tensor) is StandIn and (known := known_value(tensor)) is not None:
        return known.tolist()
    is_counts = type(tensor) is StandIn and tensor.ndim == 1 and tensor.dtype in (torch.int64, torch.int32)
    if not is_counts or type(length := tensor.shape[0]) is not int or length > MAX_LISTED:
        raise Unsupported("tolist needs a real tensor", "Keep the values in a tensor.")
    counts = t.recorder.call(torch.unbind, (t.recorder.call(torch.Tensor.cpu, (tensor,), {}),), {})
    return [t.recorder.call(torch.Tensor.item, (count,), {}) for count in counts]


@handler(torch._check)
def check(t: Trace, condition: Any, message: Any = None) -> None:
    if not t.call(bool, condition):
        raise Unsupported("a check fails")


@handler(torch._assert)
def check_tensor(t: Trace, condition: object, message: object) -> None:
    if not (issubclass(t.type_of(condition), torch.Tensor) and require_truth(t, condition, True)):
        check(t, condition)


@handler(_lazy_property_and_property)
def describe_lazy_property(t: Trace, getter: object) -> object:
    """What a distribution's class gives for a lazy attribute. It derives from `property`, which capture cannot make."""
    return t.heap.guard_call(_lazy_property_and_property, getter)


@named_handler("torch.fx.experimental.symbolic_shapes", "has_free_unbacked_symbols")
def has_size_from_data(t: Trace, value: Any) -> bool:
    value = t.realize(value)
    return any(depends_on_data(from_torch(size)) for size in leaves(value.shape if type(value) is StandIn else value))


def assume_constant(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function that is marked as constant, once and for real."""

    def real(value: Any) -> Any:
        value = t.realize(value)
        return t.heap.real(value) if t.heap.source_of(value) else t.as_constant(value)

    t.guards.is_storable = False  # another process must ask again
    with t.overrides.as_at_entry():
        args, kwargs = [*map(real, args)], {name: real(value) for name, value in kwargs.items()}
        t.refuse_placeholders(function, (args, kwargs))
        result = t.call_native(t.recorder.switches.around(function), *args, **kwargs)
    if is_a(result, torch.Tensor) or not t.is_plain_data(result):
        return t.heap.root(t.guards.source(SourceKind.REFERENT, operand=t.guards.identity(result)), result)
    return result


# A profiler's labels cost nothing until it is switched on.


@handler(torch.profiler.record_function.__enter__)
def enter_label(t: Trace, label: Any) -> Any:
    profiler = t.heap.instance_dict(t.heap.track_external(torch.autograd.profiler))
    if t.realize(t.heap.entry(profiler, "_is_profiler_enabled")):  # which `explain` leaves off
        raise UnsupportedUse("a profiler label while the profiler is on", "This lasts only while it is.")
    return label


@handler(torch.profiler.record_function.__exit__)
def leave_label(t: Trace, label: Any, *error: Any) -> None:
    if t.type_of(t.call(getattr, label, "record")) is not type(None):
        raise UnsupportedUse("a profiler label while the profiler is on", "This lasts only while it is.")
