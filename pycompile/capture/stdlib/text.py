"""`str`, `repr`, `format` and their kin. What they ask of an enum, a class or a set goes through the interpreter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.numbers import constant_fold, is_number, peek
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import C_CALLABLES, SINGULAR, is_a
from pycompile.capture.registry import HANDLERS, TailCall, handler
from pycompile.capture.stdlib.operators import forward_special, items_of
from pycompile.errors import Unsupported


def _interpreted(t: Trace, value: object) -> object:
    """A proxy that C code can format, and that leaves each question to the interpreter."""

    def number(convert: Callable[..., object]) -> object:
        if not is_a(value, (int, float)):
            raise Unsupported(f"a {type(value).__name__} is formatted as a number")
        return t.as_constant(t.call(convert, value))

    methods = {
        "__str__": lambda _: t.as_constant(t.call(str, value)),
        "__repr__": lambda _: t.as_constant(t.call(repr, value)),
        "__format__": lambda _, spec: t.as_constant(t.call(format, value, spec)),
        "__index__": lambda _: number(operator.index),
        "__float__": lambda _: number(float),
        "__getattribute__": lambda _, name: _argument(t, t.call(getattr, value, name)),
    }
    return type("Interpreted", (), methods)()


def _argument(t: Trace, value: object) -> object:
    """Like `Trace.as_constant`, for a function that makes text."""
    value = t.realize(value)
    if is_a(value, SINGULAR) and is_a(value, (tuple, dict)):
        raise Unsupported(f"a {type(value).__name__} is formatted")
    if is_a(value, SINGULAR) or type(value) in (set, frozenset):
        return _interpreted(t, value)
    return _with_proxies(t, value)


def _with_proxies(t: Trace, value: object) -> object:
    """The value itself, with `_argument` applied to its parts."""
    contents = t.heap.contents(value) if type(value) in (list, tuple, dict) else None
    if isinstance(contents, dict):
        return {_argument(t, key): _argument(t, item) for key, item in contents.items()}
    if contents is not None:
        return type(contents)(_argument(t, item) for item in contents)
    return value if is_a(value, SINGULAR) else t.as_constant(value)


def _render(function: Callable[..., object], t: Trace, /, *args: object, **kwargs: object) -> object:
    if all(is_number(peek(t, value)) for value in (*args, *kwargs.values())):
        return constant_fold(t, function, *args, **kwargs)
    template, *rest = args
    named = {name: _argument(t, value) for name, value in kwargs.items()}
    return t.call_native(
        function, _with_proxies(t, t.realize(template)), *[_argument(t, value) for value in rest], **named
    )


for _function in (str.__mod__, bytes.__mod__, str.format, str.format_map):
    handler(_function)(functools.partial(_render, _function))


def of_exception(t: Trace, function: Callable[..., object], error: BaseException) -> object:
    """Applies a function that makes text of a traced exception's arguments."""
    arguments = error.args
    error.args = tuple(_argument(t, argument) for argument in arguments)
    try:
        return t.call_native(function, error)
    finally:
        error.args = arguments


def _convert(function: Callable[..., object], name: str, t: Trace, value: object = "", *more: object) -> object:
    value = peek(t, value)
    if is_number(value) or is_a(value, torch.Tensor) or (more and function is not format):
        return constant_fold(t, function, value, *more)
    arguments = (value, *(more or [""])) if function is format else (value,)
    method = t.lookup_special(value, name)
    if not is_a(method, C_CALLABLES) or id(method) in HANDLERS:
        return forward_special(t, name, method, *arguments)
    if isinstance(value, BaseException) and not t.heap.is_external(value):
        return of_exception(t, function, value)
    return _render(function, t, *arguments)


handler(repr)(functools.partial(_convert, repr, "__repr__"))
handler(str)(functools.partial(_convert, str, "__str__"))
handler(format)(functools.partial(_convert, format, "__format__"))
handler(ascii)(lambda t, value: constant_fold(t, queries.escape_non_ascii, t.call(repr, value)))
handler(object.__str__)(lambda t, value: TailCall(repr, (value,)))


def _format(method: Callable[..., object], t: Trace, value: object, spec: object) -> object:
    """With an empty specification, the builtin `__format__` methods call `str`."""
    if not t.as_constant(spec):
        return TailCall(str, (value,))
    return _render(method, t, value, spec)


for _kind in (object, int, float, complex, str):
    handler(_kind.__format__)(functools.partial(_format, _kind.__format__))


@handler(set.__repr__, frozenset.__repr__)
def _of_set(t: Trace, value: object) -> str:
    kind = t.type_of(value)
    items = ", ".join(t.as_constant(t.call(repr, item)) for item in items_of(t, value))
    if not items:
        return f"{kind.__name__}()"
    return f"{{{items}}}" if kind is set else f"{kind.__name__}({{{items}}})"
