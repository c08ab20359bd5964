"""Functions under `functools.lru_cache`. The guards make the call, so a hit gives the very object that eager gets."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pycompile.capture.guards import queries
from pycompile.capture.guards.checks import exact_key
from pycompile.capture.interpreter.heap import is_constant
from pycompile.capture.interpreter.purity import Footprint, require_independent
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import is_foreign, name_of
from pycompile.capture.registry import TailCall, handler
from pycompile.errors import Unsupported
from pycompile.graph import Modes
from pycompile.graph.modes import WithoutOverrides
from pycompile.tracing.standin import StandIn


def _argument(t: Trace, value: object) -> object:
    value = t.realize(value)
    if type(value) in (torch.SymInt, torch.Size, tuple, frozenset) and t.is_plain_data(value):
        return t.as_constant(value)
    return value


@handler(functools._lru_cache_wrapper.__call__)
def call_cached(t: Trace, cached: object, /, *args: object, **kwargs: object) -> object:
    values = [_argument(t, value) for value in (*args, *kwargs.values())]
    function = t.realize(t.call(getattr, cached, "__wrapped__"))
    limit = t.heap.once(queries.cache_limit, [t.realize(cached)])
    if limit == 0:
        return TailCall(function, args, kwargs)
    calls = t.cached_calls.setdefault(id(function), {})
    key = (tuple(kwargs), *[exact_key(value) if is_constant(value) else id(value) for value in values])
    if key in calls and limit is not None and len(calls) > limit:  # the guards make equal calls only once
        raise Unsupported(f"{name_of(function)} is called again, and its cache may have dropped the first result")
    unknown = [value for value in values if not (is_constant(value) or t.heap.source_of(value))]
    if any(type(value) is StandIn for value in unknown):  # a new tensor is a new key, so the call is a miss
        if key not in calls:
            calls[key] = values, t.call(function, *args, **kwargs)
        return calls[key][1]
    if unknown:
        raise Unsupported(f"{name_of(function)} is cached, and is given an object that the compiled code made")
    t.refuse_placeholders(function, [*map(t.heap.real, values)])
    if key not in calls:  # a variant that does not fit must not make a call that the program would not
        t.inputs.guard_sizes_so_far()
        t.heap.guard_aliasing()
    calls[key] = values, None
    require_independent(t.heap, function, values, t.footprints.setdefault(id(function), Footprint()))
    call: Callable[..., object] = (
        queries.call_with_keywords
        if Modes.current() == t.initial_modes
        else functools.partial(queries.call_in_modes, Modes.current())
    )
    if t.overrides.has_other_modes and not t.overrides.has_mode:
        call = WithoutOverrides(call)
    elif t.overrides.has_other_modes and is_foreign(function):
        raise Unsupported(f"{name_of(function)} is cached, and is called under a mode that the compiled code entered")
    try:
        with t.overrides.as_at_entry():
            result = t.heap.guard_call(t.recorder.switches.around(call), t.realize(cached), tuple(kwargs), *values)
    except Exception as error:  # no guard could show that it would raise again
        raise Unsupported(f"{name_of(function)} raises {type(error).__name__}") from None
    t.type_of(result)  # the guards skip a source that none of them checks, and a miss may have side effects
    return result
