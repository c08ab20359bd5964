"""A module's hooks are kept under numbers that are new for each hook. Left unguarded, they let layers share code."""

from __future__ import annotations

from collections import OrderedDict

from pycompile.capture.guards.queries import stored_values
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import HANDLERS, handler
from pycompile.capture.stdlib import containers  # noqa: F401

CALLS_HOOKS = "Module._call_impl.<locals>.inner"

_, _any_items = HANDLERS[id(OrderedDict.items)]


@handler(OrderedDict.items)
def items(t: Trace, mapping: object) -> object:
    hooks = t.realize(mapping)
    if t.stack.frames[-1].function.__code__.co_qualname != CALLS_HOOKS or not t.heap.is_untouched(hooks):
        return _any_items(t, hooks)
    return tuple(zip(t.heap.items(hooks), t.realize(t.heap.guard_call(stored_values, hooks)), strict=True))
