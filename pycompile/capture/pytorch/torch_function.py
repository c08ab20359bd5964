"""`__torch_function__`, in torch's order: the innermost mode, then the arguments' classes, subclasses first."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from pycompile.capture.guards.queries import stored_items
from pycompile.capture.guards.sources import MISSING, class_lookup
from pycompile.capture.interpreter.overrides import Enabled
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue
from pycompile.capture.proxies import OverridesOff
from pycompile.capture.python_types import is_a, is_plain_class, is_tensor_getter, name_of
from pycompile.capture.pytorch import instance_histories, subclasses
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn

C: Any = torch._C
Kwargs = dict[str, object]

DISABLED = C._disabled_torch_function_impl
NEVER_OVERRIDDEN = (C.TensorBase.as_subclass,)
ORDINARY = frozenset({StandIn, torch.Tensor, int, float, bool, type(None), torch.SymInt, torch.dtype, slice, str})


def _looks_special(t: Trace, value: object) -> bool:
    """Whether an argument is, or holds, an object with a `__torch_function__`. The recorder guards that it does not."""
    if type(value) is LazyValue:
        value = value.value
    kind = type(value)
    if kind in ORDINARY:
        return False
    if isinstance(value, (list, tuple)):
        items = t.heap.contents(value) if t.heap.was_written(value) else value
        return any(_looks_special(t, item) for item in stored_items(items))
    if class_lookup(kind, "__torch_function__") is MISSING:
        return False
    return not is_plain_class(kind) or t.overrides.has_tensor(value)


def is_involved(t: Trace, args: Sequence[object], kwargs: Kwargs) -> bool:
    """Whether a mode or a subclass has a part in a torch call."""
    if t.overrides.has_mode:
        return True
    values = (*args, *kwargs.values())
    return not ORDINARY.issuperset(map(type, values)) and any(_looks_special(t, value) for value in values)


def _operands(t: Trace, values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if issubclass(t.type_of(value), (list, tuple)) and _looks_special(t, value):
            yield from _operands(t, items_of(t, value))
        else:
            yield value


def _overriding(t: Trace, values: Iterable[object]) -> dict[type, object]:
    """The first value of each class that overrides torch calls, in the order in which they are asked."""
    found: list[tuple[type, object]] = []
    for value in values:
        cls = t.type_of(value)
        if cls in ORDINARY or cls in dict(found):
            continue
        method = t.realize(t.heap.lookup(cls, "__torch_function__"))
        if method is not MISSING and method is not DISABLED:
            place = next((at for at, (other, _) in enumerate(found) if other in cls.__mro__), len(found))
            found.insert(place, (cls, value))
    return dict(found) if found and t.overrides.enabled.subclasses else {}


def _is_ignored(t: Trace, mode: object, function: object) -> bool:
    """Whether the mode is a default device and the call no factory. Interpreting that would double a trace's time."""
    return t.type_of(mode) is DeviceContext and function not in _device_constructors()


def _ask(
    t: Trace,
    function: object,
    overriding: dict[type, object],
    classes: tuple[type, ...],
    args: tuple[object, ...],
    kwargs: Kwargs | None,
) -> object:
    """The answer of the first override that has one."""
    call = (args,) if kwargs is None else (args, kwargs)
    if t.overrides.has_mode:
        *outer, mode = t.overrides.modes
        with t.overrides.with_modes(outer):
            if _is_ignored(t, mode, function):
                return t.invoke(function, args, kwargs or {})
            result = t.call(t.call(getattr, mode, "__torch_function__"), function, classes, *call)
        if t.type_of(result) is not types.NotImplementedType:
            return result
    for value in overriding.values():
        result = t.call(t.call(getattr, value, "__torch_function__"), function, classes, *call)
        if t.type_of(result) is not types.NotImplementedType:
            return result
    raise Unsupported(f"no __torch_function__ implements {name_of(function)}")


@functools.cache
def _reported_as(method: Callable[..., object], arity: int) -> object:
    """The function that overrides are told of for a special method in C: `add` for `__radd__`, for example."""
    operands = [torch.empty(0, device="cpu")] * arity
    reported = [method]

    class Probe(TorchFunctionMode):
        def __torch_function__(self, function: Any, classes: object, args: object = (), kwargs: object = None) -> None:
            reported.append(function)

    with torch._C.DisableTorchFunction(), Probe():
        C._set_torch_function_state(C._TorchFunctionState.ENABLED)
        method(*operands)
    return reported[-1]


def call(t: Trace, function: Any, args: Sequence[object], kwargs: Kwargs) -> object:
    """Traces a torch call in which a mode or a subclass is involved.

    It gives `MISSING` for a function in Python that must be interpreted, since it asks the overrides by itself.
    """
    overriding = _overriding(t, _operands(t, (*args, *kwargs.values())))
    if not (overriding or t.overrides.has_mode) or function in NEVER_OVERRIDDEN:
        instance_histories.refuse_own_state(t, function, args, kwargs)
        return subclasses.call(t, function, args, kwargs)
    if type(function) is types.FunctionType:
        return MISSING
    is_operator = is_a(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    if not is_operator and not is_tensor_getter(function) and function.__name__.endswith("__"):
        function = _reported_as(function, len(args))
    keywords = dict(kwargs) if kwargs or is_operator else None
    return _ask(t, function, overriding, tuple(overriding), tuple(args), keywords)


@handler(torch.overrides.handle_torch_function)
def handle(t: Trace, function: object, relevant: object, /, *args: object, **kwargs: object) -> object:
    values = items_of(t, relevant)
    overriding = _overriding(t, values)
    is_plain_among = t.overrides.enabled.subclasses and any(t.type_of(value) is torch.Tensor for value in values)
    classes = (*overriding, torch.Tensor) if is_plain_among else tuple(overriding)
    return _ask(t, t.realize(function), overriding, classes, args, kwargs)


def _has_override(t: Trace, *values: object) -> bool:
    return bool(values) and (t.overrides.has_mode or bool(_overriding(t, values)))


handler(C._has_torch_function_unary, C._has_torch_function_variadic)(_has_override)
handler(C._has_torch_function)(lambda t, values: _has_override(t, *items_of(t, values)))


@handler(DISABLED)
def call_without_subclasses(
    t: Trace, function: object, classes: object, args: object = (), kwargs: object = None
) -> object:
    keywords = {} if t.realize(kwargs) is None else dict(mapping_items(t, kwargs))
    before = t.overrides.enabled
    t.overrides.enabled = before._replace(subclasses=False)
    try:
        return t.invoke(function, items_of(t, args), keywords)
    finally:
        t.overrides.enabled = before


# The stack of modes.

handler(C._len_torch_function_stack)(lambda t: len(t.overrides.modes))
handler(C._is_torch_function_mode_enabled)(lambda t: t.overrides.has_mode)
handler(C._is_torch_function_enabled)(lambda t: t.overrides.enabled.subclasses)
handler(C._is_torch_function_all_disabled)(lambda t: not t.overrides.enabled.modes)
handler(C._get_function_stack_at)(lambda t, at: t.call_native(t.overrides.modes.__getitem__, t.as_constant(at)))


@handler(C._push_on_torch_function_stack)
def push_mode(t: Trace, mode: object) -> None:
    t.overrides.modes.append(mode)


@handler(C._pop_torch_function_stack)
def pop_mode(t: Trace) -> object:
    if not t.overrides.modes:
        raise Unsupported("a function mode is left that was never entered")
    return t.overrides.modes.pop()


@handler(torch.device.__enter__)
def enter_device(t: Trace, device: object) -> object:
    push_mode(t, t.call(t.heap.track_external(DeviceContext), device))
    return device


@handler(torch.device.__exit__)
def leave_device(t: Trace, device: object, *error: object) -> None:
    pop_mode(t)


# `with DisableTorchFunction():` and its kin. No graph ends inside one, since their stand-in cannot be rebuilt.

handler(C.DisableTorchFunction)(lambda t: t.note_created(OverridesOff(keeps_modes=False)))
handler(C.DisableTorchFunctionSubclass)(lambda t: t.note_created(OverridesOff(keeps_modes=True)))


@handler(OverridesOff.__enter__)
def turn_off(t: Trace, block: OverridesOff) -> None:
    block.before = t.overrides.enabled
    t.overrides.enabled = Enabled(subclasses=False, modes=block.keeps_modes and t.overrides.enabled.modes)


@handler(OverridesOff.__exit__)
def turn_back(t: Trace, block: OverridesOff, *error: object) -> None:
    t.overrides.enabled = cast(Enabled, block.before)
