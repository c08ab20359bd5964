"""Calls: each goes to a handler, is recorded in the graph, is interpreted, or is left to a graph break."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from pycompile.capture import polyfills  # noqa: F401
from pycompile.capture.bytecode.decode import decode
from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.intrinsics import NULL
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter import objects
from pycompile.capture.interpreter.generators import Generator
from pycompile.capture.interpreter.loop import run_frame
from pycompile.capture.interpreter.native_code import call_custom_operator
from pycompile.capture.interpreter.recorder import NOT_RECORDED
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Raised, TracedArray
from pycompile.capture.python_types import (
    C_CALLABLES,
    KNOWN_PACKAGES,
    is_a,
    is_bound_builtin,
    is_numpy_call,
    is_tensor_getter,
    is_torch_call,
    name_of,
    package_of,
)
from pycompile.capture.pytorch import (
    backward,  # noqa: F401
    composites,  # noqa: F401
    control_flow,  # noqa: F401
    custom_autograd,  # noqa: F401
    fast_paths,  # noqa: F401
    flex_attention,  # noqa: F401
    foreach,  # noqa: F401
    func,
    gpu_state,  # noqa: F401
    leaves,  # noqa: F401
    literals,  # noqa: F401
    module_calls,
    module_hooks,  # noqa: F401
    optimizers,
    quantized,  # noqa: F401
    random_state,  # noqa: F401
    reading_values,  # noqa: F401
    recurrent,  # noqa: F401
    subscripts,  # noqa: F401
    torch_function,
    torch_state,
    triton_kernels,  # noqa: F401
)
from pycompile.capture.registry import FORWARDERS, HANDLERS, NAMED_HANDLERS, PYTHONS_OWN, TailCall
from pycompile.capture.stdlib import (
    builtin_functions,
    cached_functions,  # noqa: F401
    containers,  # noqa: F401
    context_variables,  # noqa: F401
    imports,  # noqa: F401
    iterators,  # noqa: F401
    mappings,  # noqa: F401
    operators,  # noqa: F401
    sets,  # noqa: F401
    text,  # noqa: F401
)
from pycompile.errors import EagerByDesign, Unsupported
from pycompile.graph.ir import is_custom_operator

ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
MARKERS = ("_torchdynamo_disable", "_dynamo_marked_constant", "_pycompile_in_graph")

TORCH_CALLERS = ("torch.nn.modules", "torch.nn.parallel", "torch.optim", "torch.utils._contextlib", "torch.amp")


def _may_break_inside(function: Any) -> bool:
    """Whether a graph break may stop inside the function. In a library's code it may only on the way to the user's."""
    if (package := package_of(function)) not in KNOWN_PACKAGES and package != "numpy":
        return True
    return function.__code__ in FORWARDERS or function.__globals__["__name__"].startswith(TORCH_CALLERS)


def invoke(t: Trace, function: object, args: Sequence[object], kwargs: dict[str, Any], tail: bool) -> Any:
    """Traces a call, following the tail calls that handlers answer with."""
    while True:
        result = _dispatch(t, t.realize(function) if type(function) is LazyValue else function, args, kwargs, tail)
        if type(result) is not TailCall:
            return result
        function = result.function
        args = result.args
        kwargs = result.kwargs or {}


def _dispatch(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tail: bool) -> Any:
    kind = type(function)
    if kind is types.MethodType and not (id(function) in HANDLERS or t.heap.is_external(function)):
        return _dispatch(t, t.realize(function.__func__), (function.__self__, *args), kwargs, tail)
    if id(function) in t.interpreted:
        return _interpret(t, function, args, kwargs, tail)
    if issubclass(kind, torch.nn.Module):
        if issubclass(t.type_of(function), torch.jit.ScriptModule):
            raise EagerByDesign("a TorchScript module")
        return _call_object(t, function, args, kwargs)
    is_torchs = id(function) not in PYTHONS_OWN and kind is not types.MethodType and is_torch_call(function)
    if is_torchs and (is_tensor_getter(function) or torch_function.is_involved(t, args, kwargs)):
        t.heap.guard_identity(function)
        result = torch_function.call(t, function, args, kwargs)
        return inline(t, function, args, kwargs, False) if result is MISSING else result
    if entry := HANDLERS.get(id(function)):
        t.heap.guard_identity(function)
        return _call_handler(t, function, entry[1], args, kwargs)
    if kind is types.FunctionType and (named := _named_handler(function)):
        t.heap.guard_identity(function)
        return _call_handler(t, function, named, args, kwargs)
    if kind is types.MethodType:
        return TailCall(t.heap.field(function, "__func__"), (t.heap.field(function, "__self__"), *args), kwargs)
    if is_torchs:
        t.heap.guard_identity(function)
        if kind in (OpOverload, OpOverloadPacket) and is_custom_operator(function):
            return call_custom_operator(t.recorder, function, args, kwargs)
        if (result := t.recorder.call(function, args, kwargs)) is not NOT_RECORDED:
            return result
    if is_numpy_call(function) or (args and type(args[0]) is TracedArray and is_a(function, C_CALLABLES)):
        from pycompile.capture.numpy.calls import call  # late, as most programs never need it

        if (result := call(t, function, args, kwargs)) is not MISSING:
            return result
    if kind is types.FunctionType:
        if any(map(vars(function).get, MARKERS)):
            return _marked(t, function, args, kwargs)
        if not is_torchs and not is_numpy_call(function):  # for which it would depend on the arguments
            t.interpreted[id(function)] = function
        return _interpret(t, function, args, kwargs, tail)
    if is_bound_builtin(function):
        owner, name = (t.realize(t.heap.field(function, field)) for field in ("__self__", "__name__"))
        method = next(
            (vars(base)[name] for base in t.type_of(owner).__mro__ if is_a(vars(base).get(name), C_CALLABLES)), None
        )
        if method is not None:
            return TailCall(method, (owner, *args), kwargs)
    if is_a(function, (*C_CALLABLES, types.MethodWrapperType)):
        return builtin_functions.call_builtin(t, function, args, kwargs)
    return _call_object(t, function, args, kwargs)


def _call_object(t: Trace, function: object, args: Sequence[object], kwargs: dict[str, object]) -> TailCall:
    method = t.lookup_special(function, "__call__")
    if method is MISSING:
        raise Raised(TypeError(f"'{t.type_of(function).__name__}' object is not callable"))
    return TailCall(objects.bind(t, method, function, t.type_of(function)), args, kwargs)


def _interpret(
    t: Trace, function: types.FunctionType, args: Sequence[object], kwargs: dict[str, object], tail: bool
) -> object:
    is_modules = function.__globals__ is module_calls.MODULE_GLOBALS
    result = module_calls.shortcut(t, function, args, kwargs) if is_modules else MISSING
    return inline(t, function, args, kwargs, tail) if result is MISSING else result


def _named_handler(function: Any) -> Any:
    module = str(function.__globals__.get("__name__"))
    code = function.__code__
    if module.startswith("torch.optim.") and code.co_name == "_init_group":
        return functools.partial(optimizers.gather_group, functools.partial(inline, function=function, tail=False))
    if (module, code.co_name) == ("torch.nn.utils.stateless", "_functional_call"):
        return functools.partial(func.call_with_tensors, functools.partial(inline, function=function, tail=False))
    if module == "torch._compile":  # a real `torch.compile` wraps `manual_seed`, for its own sake
        return NAMED_HANDLERS.get((function.__module__, function.__qualname__))
    return NAMED_HANDLERS.get((module, code.co_qualname))


def _call_handler(t: Trace, function: Any, handler: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return handler(t, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise Unsupported(f"{name_of(function)} is called with unusual arguments") from None


def _marked(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    t.heap.guard_identity(function)
    if vars(function).get("_torchdynamo_disable"):
        if str(function.__module__).startswith("torch.optim."):  # a real `torch.compile` marks these, for its own sake
            return TailCall(t.call(getattr, function, "__wrapped__"), args, kwargs)
        raise Unsupported(f"{function.__qualname__} is marked to run uncompiled", "Remove the marker to compile it.")
    if vars(function).get("_pycompile_in_graph"):
        if torch_function.is_involved(t, args, kwargs):  # whose overrides must see each call inside
            return inline(t, function, args, kwargs, False)
        return t.recorder.call(function, args, kwargs, must=True)
    return torch_state.assume_constant(t, function, args, kwargs)


def inline(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tail: bool) -> Any:
    """Interprets a call of a function written in Python."""
    flags = function.__code__.co_flags
    if flags & ASYNCHRONOUS:
        raise Unsupported(f"{function.__qualname__} is asynchronous")
    frame = new_frame(t, function, _bind(t, function, args, kwargs))
    if flags & inspect.CO_GENERATOR:
        return Generator(t, frame)
    caller = t.stack.frames[-1]
    frame.called_at = t.stack.break_step
    frame.resumable = tail and caller.resumable and not caller.handling and _may_break_inside(function)
    return run_frame(t, frame).value


def new_frame(t: Trace, function: Any, arguments: Sequence[Any]) -> Frame:
    program = decode(function.__code__)
    free = len(function.__code__.co_freevars)
    cells = t.realize(t.heap.field(function, "__closure__")) if free else ()
    return Frame(function, program, [*arguments, *[NULL] * (len(program.slots) - len(arguments) - free), *cells], [])


def _bind(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Binds arguments to a function's parameters. A call that does not fit is a break, so that eager reports it."""
    code = function.__code__
    positional = code.co_argcount
    named = code.co_argcount + code.co_kwonlyargcount
    if len(args) == positional == named and not kwargs and not code.co_flags & VARIADIC:
        return list(args)
    values = [*args[:positional], *[NULL] * (named - min(len(args), positional))]
    extra = {}
    for name, value in kwargs.items():
        if name not in code.co_varnames[code.co_posonlyargcount : named]:
            extra[name] = value
        elif values[slot := code.co_varnames.index(name)] is NULL:
            values[slot] = value
        else:
            raise Unsupported(f"{function.__qualname__}() got multiple values for argument '{name}'")
    for slot in (slot for slot in range(named) if values[slot] is NULL):
        defaults = t.realize(t.heap.field(function, "__defaults__" if slot < positional else "__kwdefaults__"))
        if defaults is not None and slot >= positional:
            values[slot] = t.heap.entry(defaults, code.co_varnames[slot])
        elif defaults is not None and positional - slot <= len(defaults):
            values[slot] = defaults[slot - positional]
        if values[slot] is NULL or values[slot] is MISSING:
            raise Unsupported(f"{function.__qualname__}() lacks the argument '{code.co_varnames[slot]}'")
    for flag, rest in ((inspect.CO_VARARGS, tuple(args[positional:])), (inspect.CO_VARKEYWORDS, extra)):
        if code.co_flags & flag:
            values.append(rest)
        elif rest:
            raise Unsupported(f"{function.__qualname__}() is given arguments that it does not take")
    return values
