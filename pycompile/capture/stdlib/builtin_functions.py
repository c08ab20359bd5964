"""Builtin functions, and the standard library's functions in C."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch

from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter import objects, stacked_lists
from pycompile.capture.interpreter.numbers import constant_fold, extreme_of, is_number, peek, range_of
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import SCALARS, is_scalar, name_of
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib import text
from pycompile.capture.stdlib.operators import call_special, is_stored, items_of, mapping_items, one_by_one
from pycompile.errors import Unsupported

PURE_MODULES = ("math", "cmath", "unicodedata")
PURE = (
    *(bin, hex, oct, chr, ord, complex, bytes, sys.intern, intrinsics.build_string),
    *(re.compile, re.match, re.search, re.fullmatch, re.sub, re.split, re.findall, re.escape),
    *(torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast),
)
for _function in PURE:
    handler(_function)(
        functools.partial(
            lambda function, t, /, *args, **kwargs: constant_fold(t, function, *args, **kwargs), _function
        )
    )


def call_builtin(t: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function in C that has no handler of its own, if it is known to be pure."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    name = function.__name__
    if name == "__new__" and isinstance(owner, type) and args:
        return objects.create(t, owner, *args, **kwargs)
    if (
        isinstance(owner, type)
        and issubclass(owner, BaseException)
        and not t.heap.is_external(error := t.realize(args[0]))
    ):
        if name == "__init__":
            return t.call_native(function, error, *map(t.realize, args[1:]), **kwargs)
        if name == "with_traceback":
            return error
        if name in ("__str__", "__repr__"):
            return text.of_exception(t, function, error)
    if owner is re.Match and not t.heap.is_external(match := t.realize(args[0])):
        return t.call_native(function, match, *t.as_constant(args[1:]), **t.as_constant(kwargs))
    if (isinstance(owner, type) and owner in SCALARS) or (
        isinstance(owner, types.ModuleType) and owner.__name__ in PURE_MODULES
    ):
        return constant_fold(t, function, *args, **kwargs)
    if args and is_scalar(t.heap.real(args[0])) and isinstance(owner, type) and isinstance(t.heap.real(args[0]), owner):
        return constant_fold(t, function, *args, **kwargs)
    raise Unsupported(f"a call to {name_of(function)}, which is not written in Python")


handler(range)(range_of)
handler(slice)(lambda t, *bounds: slice(*bounds))
handler(str.join)(lambda t, separator, items: constant_fold(t, str.join, separator, items_of(t, items)))
handler(sys.exc_info)(
    lambda t: (t.type_of(t.handled), t.handled, None) if t.handled else t.heap.guard_call(sys.exc_info)
)


@handler(hash)
def hash_of(t: Trace, value: Any) -> Any:
    method = t.lookup_special(value, "__hash__")
    if type(method) is not types.FunctionType:
        return t.heap.guard_call(hash, t.as_constant(value))
    return constant_fold(t, queries.as_hash, call_special(t, "__hash__", method, value))


def _total(function: Any, combine: Any, neutral: int, t: Trace, items: Any, /, start: Any = MISSING) -> Any:
    total = neutral if start is MISSING else t.realize(start)
    rest = (peek(t, item) for item in (items_of(t, items) if is_stored(t, items) else one_by_one(t, items)))
    if is_scalar(total):  # the leading scalars go to the builtin, which may compensate for rounding
        scalars = []
        item = next(rest, MISSING)
        while is_scalar(item):
            scalars.append(item)
            item = next(rest, MISSING)
        total = constant_fold(t, function, scalars, start=total)
        if item is not MISSING:
            total = t.call(combine, total, item)
    return functools.reduce(functools.partial(t.call, combine), rest, total)


@handler(sum)
def add_up(t: Trace, items: object, /, *args: object, **kwargs: object) -> object:
    is_filled_by_a_loop = type(items) is list and id(items) in t.heap.sealed
    items = stacked_lists.summands(t, cast("list[object]", items)) if is_filled_by_a_loop else items
    return _total(sum, operator.add, 0, t, items, *args, **kwargs)


handler(math.prod)(functools.partial(_total, math.prod, operator.mul, 1))


def _extreme(function: Any, beats: Any, t: Trace, /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    if not args or (len(args) > 1 and default is not MISSING):
        raise Unsupported(f"{function.__name__} is called with unusual arguments")
    rest = (peek(t, item) for item in one_by_one(t, args[0] if len(args) == 1 else args))
    if (best := next(rest, MISSING)) is MISSING:
        return t.call_native(function, ()) if default is MISSING else default
    if (key := t.realize(key)) is None and is_number(best):
        others = list(rest)
        if all(map(is_number, others)):
            return extreme_of(t, function, [best, *others])
        rest = (item for item in others)
    best_rank = best if key is None else t.call(key, best)
    for item in rest:
        rank = item if key is None else t.call(key, item)
        if t.call(bool, t.call(beats, rank, best_rank)):
            best = item
            best_rank = rank
    return best


handler(max)(functools.partial(_extreme, max, operator.gt))
handler(min)(functools.partial(_extreme, min, operator.lt))


# Callable objects in C.


@handler(functools.partial)
def make_partial(t: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    partial = functools.partial(print)  # given its parts afterwards, or it would look inside the function
    t.call_native(partial.__setstate__, (t.realize(function), args, kwargs, None))  # type: ignore[attr-defined]
    return partial


@handler(functools.partial.__call__)
def call_partial(t: Trace, partial: Any, /, *args: Any, **kwargs: Any) -> TailCall:
    function, first, keywords = (t.heap.field(t.realize(partial), name) for name in ("func", "args", "keywords"))
    return TailCall(function, (*t.realize(first), *args), dict(mapping_items(t, keywords)) | kwargs)


def _getter(t: Trace, kind: Any, getter: Any, value: Any) -> Any:
    t.heap.guard_identity(getter := t.realize(getter))
    found = [
        t.call(operator.getitem, value, key)
        if kind is operator.itemgetter
        else functools.reduce(functools.partial(t.call, getattr), key.split("."), value)
        for key in getter.__reduce__()[1]
    ]
    return tuple(found) if len(found) > 1 else found[0]


for _kind in (operator.itemgetter, operator.attrgetter):
    handler(_kind)(lambda t, *keys, kind=_kind: constant_fold(t, kind, *keys))
    handler(_kind.__call__)(lambda t, getter, value, kind=_kind: _getter(t, kind, getter, value))
handler(staticmethod.__call__)(
    lambda t, method, /, *args, **kw: TailCall(t.heap.field(t.realize(method), "__func__"), args, kw)
)
handler(weakref.ref.__call__)(lambda t, reference: t.heap.guard_call(operator.call, reference))


@handler(inspect.signature)
def signature(t: Trace, function: Any) -> Any:
    function = t.realize(function)
    is_method = type(function) is types.MethodType
    plain = t.realize(t.heap.field(function, "__func__")) if is_method else function
    if type(plain) is not types.FunctionType or not t.heap.is_external(plain):
        raise Unsupported("the signature of something other than a function")
    if any(map(t.heap.was_written, (vars(plain), plain.__kwdefaults__, plain.__annotations__))):
        raise Unsupported("the signature of a function that the compiled code has changed")
    return t.heap.guard_call(queries.signature_of, plain, is_method)
