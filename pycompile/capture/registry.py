"""The table of handlers: what capture runs in place of a function that it can neither interpret nor record."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any, TypeVar

from pycompile.capture.python_types import is_foreign, is_ours, is_torch_call
from pycompile.records import NamedTuple

Function = TypeVar("Function", bound=Callable[..., Any])


class TailCall(NamedTuple):
    """A handler's answer when the result is that of another call. A graph break can then stop inside that call."""

    function: Any
    args: Any
    kwargs: Any = None


HANDLERS: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by the id of the function, which is kept alive here
PYTHONS_OWN: set[int] = set()  # those of them that are no torch calls, so that no override has a say in them


def _is_patch(target: object) -> bool:
    """Whether the user had replaced the function that is to be handled, by the time the tracer was imported."""
    return is_foreign(target) and not (type(target) is types.FunctionType and is_ours(target))


def handler(*targets: object) -> Callable[[Function], Function]:
    """Registers a function of the trace and the call's arguments, which may still be `LazyValue`."""

    def register(function: Function) -> Function:
        HANDLERS.update({id(target): (target, function) for target in targets if not _is_patch(target)})
        PYTHONS_OWN.update(id(target) for target in targets if id(target) in HANDLERS and not is_torch_call(target))
        return function

    return register


# For functions in Python whose modules we had rather not import: by module and qualified name.
NAMED_HANDLERS: dict[tuple[str, str], Callable[..., Any]] = {}


def named_handler(module: str, name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        NAMED_HANDLERS[module, name] = function
        return function

    return register


def polyfill(*targets: object) -> Callable[[Function], Function]:
    """Registers plain Python to interpret in place of a builtin."""

    def register(function: Function) -> Function:
        handler(*targets)(lambda t, /, *args, **kwargs: TailCall(function, args, kwargs))
        return function

    return register


# The code of the functions, ours or the standard library's, that only pass a call on to the user's code.
FORWARDERS: set[types.CodeType] = set()


def forwarder(function: Function) -> Function:
    """Lets a graph break in what the function calls stop there. It would otherwise move out to the function's call.

    The mark is on the code, since `functools.wraps` would copy an attribute to other functions.
    """
    FORWARDERS.add(function.__code__)
    return function


forwarder(contextlib.ContextDecorator()(print))
