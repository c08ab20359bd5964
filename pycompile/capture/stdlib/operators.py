"""Operators, truth, identity, subscripts and iteration."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from pycompile.capture import polyfills
from pycompile.capture.bytecode import intrinsics
from pycompile.capture.bytecode.decode import BINARY
from pycompile.capture.guards.queries import packed, stored_length
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter import stacked_lists
from pycompile.capture.interpreter.branches import guarded_truth
from pycompile.capture.interpreter.generators import ObjectIterator
from pycompile.capture.interpreter.numbers import constant_fold, is_number, on_integers, peek
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import MAX_CONTAINER_LENGTH, SYMBOLIC, LazyValue, Raised, checked_length
from pycompile.capture.proxies import ObjectId
from pycompile.capture.python_types import (
    C_CALLABLES,
    CONTAINERS,
    container_kind,
    is_a,
    is_bound_builtin,
    is_foreign,
    is_scalar,
    may_vary,
)
from pycompile.capture.registry import TailCall, handler
from pycompile.errors import Unsupported
from pycompile.symbolic.node import to_torch
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import StandIn

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
UNARY = {
    **{getattr(operator, name): f"__{name}__" for name in ("neg", "pos", "invert", "abs", "index")},
    **{
        function: f"__{function.__name__}__" for function in (abs, int, float, round, math.floor, math.ceil, math.trunc)
    },
}
SINGLETONS = (type(None), bool, torch.dtype)  # types whose equal values are one object
RESULT_TYPES = {
    **dict.fromkeys(("__len__", "__int__", "__index__", "__hash__"), int),
    **dict.fromkeys(("__str__", "__repr__", "__format__"), str),
    "__bool__": bool,
    "__float__": float,
}
ON_SIZES = {"add", "sub", "mul", "floordiv", "mod", *MIRRORED}


def call_special(t: Trace, name: str, method: object, *args: object) -> object:
    """Calls a special method for a builtin. If Python would convert or refuse the result, that is left to Python."""
    result = t.call(method, *args)
    if type(method) is not types.FunctionType:
        return result
    kind = t.type_of(result)
    if name == "__iter__":
        is_valid = t.heap.lookup(kind, "__next__") is not MISSING
    else:
        is_valid = issubclass(kind, str) if RESULT_TYPES[name] is str else kind is RESULT_TYPES[name]
    if not is_valid or (name == "__len__" and truth(t, t.call(operator.lt, result, 0))):
        raise Unsupported(f"{name} returns an unusual {kind.__name__}")
    return result


def forward_special(t: Trace, name: str, method: object, *args: object) -> object:
    """Like `call_special`, for a handler to return."""
    is_checked = type(method) is types.FunctionType and (name in RESULT_TYPES or name == "__iter__")
    return call_special(t, name, method, *args) if is_checked else TailCall(method, args)


def _on_numbers(t: Trace, name: str, function: Any, a: Any, b: Any) -> Any:
    if name in ON_SIZES and {type(a), type(b)} <= {int, torch.SymInt}:
        return on_integers(t, function, a, b)
    if name in ("eq", "ne") and (a is None or b is None):
        return (a is b) == (name == "eq")
    return constant_fold(t, function, a, b)


def _declines(t: Trace, receiver: object, operand: object) -> bool:
    """Whether the receiver's method leaves an operator to the other operand's."""
    if t.arrays.is_array(operand):  # whose arithmetic also comes before the joining and repeating of sequences
        kind = t.type_of(receiver)
        is_repeated = t.type_of(operand).__name__ != "ndarray" and kind in (list, tuple)
        return kind.__module__ == "builtins" and not is_repeated
    return is_number(receiver) and not issubclass(t.type_of(operand), (int, float, str))


def _binary(name: str, function: Any, in_place: bool, t: Trace, a: Any, b: Any) -> Any:
    a, b = peek(t, a), peek(t, b)
    if type(a) is not StandIn and is_number(a) and is_number(b):
        return _on_numbers(t, name, function, a, b)
    if (type(a) is ObjectId) != (type(b) is ObjectId) and a is not None and b is not None:
        raise Unsupported("the id of an object is used as a number")
    if type(a) in (str, bytes) and name == "mod":
        return TailCall(type(a).__mod__, (a, b))
    reflected = f"__{MIRRORED[name]}__" if name in MIRRORED else f"__r{name}__"
    attempts = [(t.lookup_special(a, f"__{name}__"), a, b)]
    first, second = t.type_of(a), t.type_of(b)
    if first is not second or name in MIRRORED:
        other = t.lookup_special(b, reflected)
        overrides = name in MIRRORED or other is not t.lookup_special(a, reflected)
        goes_first = first is not second and type.__subclasscheck__(first, second) and overrides
        attempts.insert(0 if goes_first else 1, (other, b, a))
    if in_place:
        attempts.insert(0, (t.lookup_special(a, f"__i{name}__"), a, b))
    for method, receiver, operand in attempts:
        if method is MISSING or _declines(t, receiver, operand):
            continue
        if (result := t.call(method, receiver, operand)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return identical(t, a, b) == (name == "eq")
    raise Unsupported(f"{first.__name__} and {second.__name__} do not support the operator {name}")


for _name in (*[name.rstrip("_") for name in BINARY], *MIRRORED):
    _function = getattr(operator, f"__{_name}__")
    handler(_function)(functools.partial(_binary, _name, _function, False))
    if _name not in MIRRORED:
        handler(getattr(operator, f"__i{_name}__"))(functools.partial(_binary, _name, _function, True))
handler(pow)(lambda t, *args: TailCall(operator.pow, args) if len(args) == 2 else constant_fold(t, pow, *args))


@handler(divmod)
def quotient_and_remainder(t: Trace, a: object, b: object) -> object:
    if {t.type_of(a), t.type_of(b)} == {int}:
        return t.call(operator.floordiv, a, b), t.call(operator.mod, a, b)
    return _binary("divmod", divmod, False, t, a, b)


def _unary(function: Any, method: str, t: Trace, value: Any, *more: Any) -> Any:
    value = peek(t, value)
    if type(value) is StandIn and function in (int, float, operator.index) and not more:
        if function is operator.index and value.dtype.is_floating_point:
            raise Unsupported("a floating-point tensor is used as an index")
        return t.call(function, t.call(torch._C.TensorBase.item, value))
    if (
        type(value) is torch.SymInt
        and not more
        and function in (int, operator.index, operator.pos, round, operator.neg)
    ):
        return on_integers(t, operator.sub, 0, value) if function is operator.neg else value
    if not is_number(value) and (special := t.lookup_special(value, method)) is not MISSING:
        return forward_special(t, method, special, value, *more)
    return constant_fold(t, function, value, *more)


for _function, _method in UNARY.items():
    handler(_function)(functools.partial(_unary, _function, _method))


@handler(operator.is_)
def identical(t: Trace, a: Any, b: Any) -> bool:
    if t.type_of(a) is not t.type_of(b):
        return False
    if type(a) is LazyValue and type(b) is LazyValue and t.type_of(a) not in SINGLETONS and is_scalar(a.value):
        return bool(t.realize(t.heap.guard_call(operator.is_, a, b)))  # equal scalars need not be one object
    a, b = t.realize(a), t.realize(b)
    if type(a) in (int, float, str, bytes, tuple, *SYMBOLIC) and a is not b:
        if type(a) is tuple or t.call(operator.eq, a, b):
            raise Unsupported("`is` between equal values that may or may not be one object")
        return False
    if a is not b:
        t.heap.compare_identity(a)
        t.heap.compare_identity(b)
    return a is b


handler(operator.is_not)(lambda t, a, b: not identical(t, a, b))
handler(operator.not_)(lambda t, value: not t.call(bool, value))
handler(object.__eq__)(lambda t, a, b: identical(t, a, b) or NotImplemented)
handler(*[vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")])(lambda t, a, b: NotImplemented)


@handler(types.BuiltinFunctionType.__eq__, types.MethodWrapperType.__eq__)
def same_builtin(t: Trace, a: object, b: object) -> object:
    if t.type_of(a) is not t.type_of(b):
        return NotImplemented
    a, b = t.realize(a), t.realize(b)
    if any(is_bound_builtin(x) and not is_scalar(x) for x in (a, b)):
        raise Unsupported("bound methods in C are compared")
    return a == b


@handler(object.__ne__, types.BuiltinFunctionType.__ne__, types.MethodWrapperType.__ne__)
def not_equal(t: Trace, a: Any, b: Any) -> Any:
    equal = t.call(t.lookup_special(a, "__eq__"), a, b)
    return equal if equal is NotImplemented else not truth(t, equal)


@handler(id)
def identity(t: Trace, value: Any) -> Any:
    value = t.realize(value)
    t.heap.compare_identity(value)
    return t.object_ids.setdefault(id(value), ObjectId(value))


@handler(operator.truth, bool)
def truth(t: Trace, value: Any = False) -> bool:
    if type(value) is LazyValue and may_vary(type(value.value)) and value.traced is MISSING:
        t.type_of(value)  # only its truth matters, so it is free to change
        return t.realize(t.heap.guard_call(bool, value))
    value = t.realize(value)
    if type(value) in SYMBOLIC:
        return t.realize(t.call(operator.ne, value, 0))
    if is_number(value):
        return bool(value)
    if type(value) is StandIn and known_value(value) is not None:
        return bool(t.call(torch._C.TensorBase.item, value))
    if type(value) is StandIn and (guarded := guarded_truth(t, value)) is not None:
        return guarded
    if type(value) is StandIn:
        t.recorder.fix_literals([value])
    if is_a(value, torch.Tensor):
        raise Unsupported(
            "a branch on a tensor's value", "Use torch.where, or move the branch out of the compiled code."
        )
    if (method := t.lookup_special(value, "__bool__")) is not MISSING:
        return truth(t, call_special(t, "__bool__", method, value))
    if (method := t.lookup_special(value, "__len__")) is MISSING:
        return True
    if is_a(method, C_CALLABLES) and t.heap.is_untouched(value) and stored_length(value) > 0:
        return t.realize(t.heap.guard_call(bool, value))
    return truth(t, call_special(t, "__len__", method, value))


def _type_argument(t: Trace, value: Any) -> Any:
    """A generic class's arguments, as in `Callable[[int], str | None]`, in a form that guards can make."""
    kind = t.type_of(value)
    if kind in (list, tuple):
        return t.heap.guard_call(packed, kind, *[_type_argument(t, part) for part in items_of(t, value)])
    is_alias = issubclass(kind, (types.GenericAlias, types.UnionType)) or kind.__module__ == "typing"
    return value if is_alias else t.heap.key(value)


def _through(name: str, t: Trace, value: Any, *args: Any) -> Any:
    value = t.realize(value)
    if type(value) is list and id(value) in t.heap.sealed and name in ("__len__", "__getitem__"):
        return stacked_lists.item(t, value, *args) if args else to_torch(stacked_lists.length(value))
    method = t.lookup_special(value, name)
    if method is MISSING and name == "__getitem__" and is_a(value, type):
        hook = t.realize(t.heap.lookup(value, "__class_getitem__"))
        if type(hook) is classmethod and is_foreign(hook.__func__) and type(hook.__func__) is types.FunctionType:
            return TailCall(t.call(getattr, value, "__class_getitem__"), args)
        return t.heap.guard_call(operator.getitem, value, _type_argument(t, args[0]))
    if method is MISSING or method is None:
        raise Unsupported(f"a {t.type_of(value).__name__} has no {name}")
    if name == "__getitem__" and type(value).__module__ == "typing":  # as in `Union[int, list[int]]`
        return t.heap.guard_call(operator.getitem, value, _type_argument(t, args[0]))
    return forward_special(t, name, method, value, *args)


for _function, _method in {
    len: "__len__",
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
}.items():
    handler(_function)(functools.partial(_through, _method))


@handler(operator.contains)
def contains(t: Trace, container: Any, item: Any) -> bool:
    method = t.lookup_special(container, "__contains__")
    return truth(t, t.call(polyfills.contains if method is MISSING else method, container, item))


@handler(iter)
def make_iterator(t: Trace, value: Any) -> Any:
    if indices := t.loops.indices_of(value):
        return t.note_created(indices)
    value = t.realize(value)
    method = t.lookup_special(value, "__iter__")
    if method is MISSING and t.lookup_special(value, "__getitem__") is not MISSING:
        return TailCall(polyfills.iterate_by_index, (value,))
    if method is MISSING or method is None:
        raise Raised(TypeError(f"'{t.type_of(value).__name__}' object is not iterable"))
    if is_a(method, C_CALLABLES) and t.lookup_special(value, "__next__") is not MISSING:
        t.heap.note_local_write(value)  # whoever asks will advance it
        return value
    return forward_special(t, "__iter__", method, value)


@handler(next)
def next_item(t: Trace, iterator: Any, default: Any = MISSING, /) -> Any:
    iterator = t.realize(iterator)
    method = t.lookup_special(iterator, "__next__")
    if method is MISSING or (is_a(method, C_CALLABLES) and t.heap.is_external(iterator)):
        raise Unsupported("an iterator that was created outside the graph", "Avoid other graph breaks in this loop.")
    t.heap.note_local_write(iterator)
    try:
        return t.call_native(next, iterator) if is_a(method, C_CALLABLES) else t.call(method, iterator)
    except Raised as raised:
        if default is not MISSING and isinstance(raised.exception, StopIteration):
            return default
        raise


def iterate(t: Trace, value: Any) -> Iterator[Any]:
    """A real iterator over the value's items."""
    if indices := t.loops.indices_of(value):
        return indices
    value = t.realize(value)
    if type(value) in (tuple, list) and not t.heap.is_external(value):
        return iter(t.heap.contents(value))
    iterator = t.realize(t.call(iter, value))
    is_ours = (
        not t.heap.is_external(iterator) and type(t.lookup_special(iterator, "__next__")) is not types.FunctionType
    )
    return iterator if is_ours else ObjectIterator(t, iterator)


def items_of(t: Trace, value: Any) -> list[Any]:
    items: list[Any] = t.call_native(list, itertools.islice(iterate(t, value), MAX_CONTAINER_LENGTH + 1))
    checked_length(len(items))
    return items


def one_by_one(t: Trace, value: object) -> Iterator[object]:
    """The value's items, each made only when it is asked for. A generator sees what was done with the earlier ones."""
    iterator = iterate(t, value)
    count = 0
    while (item := t.call_native(next, iterator, intrinsics.EXHAUSTED)) is not intrinsics.EXHAUSTED:
        count = checked_length(count + 1)
        yield item


def is_stored(t: Trace, iterable: object) -> bool:
    """Whether iterating runs none of the program's code, so that all items may be read at once."""
    kind = t.type_of(iterable)
    return kind in (*CONTAINERS, torch.Size, range, str, bytes)


def mapping_entries(t: Trace, mapping: Any) -> Iterator[tuple[Any, Any]]:
    """A mapping's keys and values, read one by one as `dict.update` does."""
    mapping = t.realize(mapping)
    kind = container_kind(mapping)
    if (
        is_a(mapping, dict)
        and t.lookup_special(mapping, "__iter__") is kind.__iter__
        and (kind is dict or type(mapping) is kind)
    ):
        yield from list(kind.items(t.heap.contents(mapping)))
    elif t.call(hasattr, mapping, "keys"):
        for key in items_of(t, t.call(t.call(getattr, mapping, "keys"))):
            yield t.heap.key(key), t.call(operator.getitem, mapping, key)
    else:
        for pair in one_by_one(t, mapping):
            key, value = t.call(intrinsics.unpack, pair, 2)
            yield t.heap.key(key), value


def mapping_items(t: Trace, mapping: Any) -> list[tuple[Any, Any]]:
    return list(mapping_entries(t, mapping))
