"""The table of functions that capture models, as opposed to interpreting or recording them."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pycompile.capture.python_types import is_foreign, is_ours

Function = TypeVar("Function", bound=Callable[..., Any])


class Forward(NamedTuple):
    """A model's answer when the result is that of another call. A graph break can then stop inside that call."""

    function: Any
    args: Any
    kwargs: Any = None


MODELS: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by the id of the modelled function, which is kept alive here


def _is_patch(target: object) -> bool:
    """Whether the user had replaced the function that is to be modelled, by the time the tracer was imported."""
    return is_foreign(target) and not (type(target) is types.FunctionType and is_ours(target))


def model(*targets: Any) -> Callable[[Function], Function]:
    """Registers a function of the trace and the call's arguments, which may still be `Unread`."""

    def register(function: Function) -> Function:
        MODELS.update({id(target): (target, function) for target in targets if not _is_patch(target)})
        return function

    return register


# For functions in Python whose modules we had rather not import: by module and qualified name.
NAMED_MODELS: dict[tuple[str, str], Callable[..., Any]] = {}


def named_model(module: str, name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        NAMED_MODELS[module, name] = function
        return function

    return register


def polyfill(*targets: Any) -> Callable[[Function], Function]:
    """Registers plain Python to interpret in place of a builtin."""

    def register(function: Function) -> Function:
        model(*targets)(lambda t, /, *args, **kwargs: Forward(function, args, kwargs))
        return function

    return register
