"""Shortcuts through the three methods of `nn.Module` that would otherwise be half of all that capture interprets.

Each makes the reads of the module that interpreting its method would make in the usual case, and so guards them. In any
other case it gives `MISSING`, having changed nothing, and the method is interpreted.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch

from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import TailCall
from pycompile.capture.stdlib import containers

Kwargs = dict[str, object]

MODULE_GLOBALS = vars(torch.nn.modules.module)
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = {f"_{x}_hooks": f"_global_{x}_hooks" for x in ("backward", "backward_pre", "forward", "forward_pre")}


def shortcut(t: Trace, function: types.FunctionType, args: Sequence[object], kwargs: Kwargs) -> object:
    """For a function with `MODULE_GLOBALS`: the result of a call, or the call that gives it, or `MISSING`."""
    rule = SHORTCUTS.get(function.__code__.co_qualname)
    if rule is None or not args or "self" in kwargs:
        return MISSING
    module = t.realize(args[0])
    cls = t.type_of(module)
    is_ordinary = type(module) is cls and t.lookup_special(module, "__getattribute__") is object.__getattribute__
    if not is_ordinary or type(t.lookup_special(module, "__dict__")) is not types.GetSetDescriptorType:
        return MISSING
    return rule(t, function, module, args[1:], kwargs)


def _member(t: Trace, function: types.FunctionType, module: object, args: Sequence[object], kwargs: Kwargs) -> object:
    if kwargs or len(args) != 1 or type(name := t.realize(args[0])) is not str:
        return MISSING
    fields = t.heap.instance_dict(module)
    for table in MEMBER_TABLES:
        members = t.realize(t.heap.entry(fields, table))
        if type(members) not in (dict, OrderedDict):
            return MISSING
        if (member := t.heap.entry(members, name)) is not MISSING:
            return member
    if type(owner := t.realize(t.call(getattr, type(module), "__name__"))) is not str:
        return MISSING
    raise Raised(AttributeError(f"'{owner}' object has no attribute '{name}'", name=name))


def _call(t: Trace, function: types.FunctionType, module: object, args: Sequence[object], kwargs: Kwargs) -> object:
    fields = t.heap.instance_dict(module)
    if t.heap.entry(fields, "_compiled_call_impl") is not MISSING or t.heap.entry(fields, "_call_impl") is not MISSING:
        return MISSING
    compiled, caller = t.lookup_special(module, "_compiled_call_impl"), t.lookup_special(module, "_call_impl")
    if compiled is not None or type(caller) is not types.FunctionType:
        return MISSING
    return TailCall(caller, (module, *args), kwargs)


def _without_hooks(
    t: Trace, function: types.FunctionType, module: object, args: Sequence[object], kwargs: Kwargs
) -> object:
    fields = t.heap.instance_dict(module)
    if not _has_no_shared_hooks(t, function, type(module)):
        return MISSING
    for name in HOOK_TABLES:
        if not _is_empty(t, t.heap.entry(fields, name)):
            return MISSING
    return TailCall(t.call(getattr, module, "forward"), args, kwargs)


def _has_no_shared_hooks(t: Trace, function: types.FunctionType, cls: type) -> bool:
    """Neither global ones nor those of the class. Only a write to an older object can change the answer."""
    if t.without_hooks.get(id(cls)) == t.heap.external_writes:
        return True
    scope = t.realize(t.heap.field(function, "__globals__"))
    for name, global_name in HOOK_TABLES.items():
        if t.heap.lookup(cls, name) is not MISSING or not _is_empty(t, t.heap.entry(scope, global_name)):
            return False
    t.without_hooks[id(cls)] = t.heap.external_writes
    return True


def _is_empty(t: Trace, table: object) -> bool:
    hooks = t.realize(table)
    return type(hooks) is OrderedDict and not hooks and not containers.length(t, hooks)


SHORTCUTS: dict[str, Callable[[Trace, types.FunctionType, object, Sequence[object], Kwargs], object]] = {
    "Module.__getattr__": _member,
    "Module._wrapped_call_impl": _call,
    "Module._call_impl": _without_hooks,
}
