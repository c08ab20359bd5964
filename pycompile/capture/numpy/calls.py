"""Where each call of NumPy's goes: to the guards if it is on numbers alone, to the table, or to a handler here."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch

from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.numbers import constant_fold, is_number, peek
from pycompile.capture.interpreter.objects import read_field
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import TracedArray
from pycompile.capture.numpy import indexing
from pycompile.capture.numpy.operands import NUMPY_DTYPES, assign, constant_of, operand_of, traced
from pycompile.capture.numpy.rehearsal import record, rehearse
from pycompile.capture.numpy.table import TABLE
from pycompile.capture.python_types import C_FIELDS, is_a
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data

Kwargs = dict[str, object]
Function = Callable[..., object]

NAMESPACES = {"": np, "linalg.": np.linalg, "fft.": np.fft}
# By the name of the special method.
OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"},
}
# The methods that take the arguments of the table's function of their name.
METHODS = frozenset(
    "sum mean prod max min all any var std argmax argmin argsort cumsum cumprod trace round dot repeat take nonzero "
    "copy astype flatten ravel squeeze swapaxes diagonal conjugate searchsorted".split()
)
# They make a number of a list of numbers, as in `np.prod(x.shape)`.
TOTALS = frozenset("sum prod mean max min amax amin argmax argmin std var median all any".split())


def call(t: Trace, function: Function, args: Sequence[object], kwargs: Kwargs) -> object:
    """Traces a call of one of NumPy's functions, classes, methods or attributes. `MISSING` if it is not known here."""
    if is_a(function, C_FIELDS):
        return _attribute(t, function.__name__, t.realize(args[0]))
    if t.heap.once(getattr, [np], "__version__").startswith("1."):  # which promotes by values
        return MISSING
    t.heap.guard_identity(function)
    if hasattr(function, "__objclass__"):
        return _method(t, function, args, kwargs) if args else MISSING
    if function is np.dtype:
        return t.heap.guard_call(np.dtype, t.call_native(np.dtype, *[constant_of(t, x) for x in args]).str)
    if is_a(function, type) and issubclass(kind := cast(type, function), (np.number, np.bool_)):
        return _scalar(t, kind, *args) if len(args) == 1 and not kwargs else MISSING
    name = getattr(function, "__name__", "")
    key = next((prefix + name for prefix, space in NAMESPACES.items() if vars(space).get(name) is function), "")
    if key and type(function) is np.ufunc and not kwargs and len(args) == function.nin and _are_known(t, args):
        return constant_fold(t, function, *args)
    is_total = key in TOTALS and len(args) == 1 and not kwargs and t.type_of(args[0]) in (list, tuple, torch.Size)
    if is_total and _are_known(t, numbers := items_of(t, args[0])):
        return constant_fold(t, functools.partial(queries.call_on_list, function), *numbers)
    if key in ("clip", "round", "around") and not kwargs and _are_known(t, args):
        return constant_fold(t, function, *args)
    if key not in HANDLERS and key not in TABLE:
        return MISSING
    _require_defaults(t)
    if key in HANDLERS:
        return _handled(HANDLERS[key], t, function, args, kwargs)
    if type(function) is np.ufunc and kwargs.keys() == {"out"} and t.arrays.is_array(kwargs["out"]):
        rehearse(function, [operand_of(t, x) for x in args], {"out": operand_of(t, kwargs["out"])})
        return _stored(t, kwargs["out"], _recorded(t, key, function, args))
    return _recorded(t, key, function, args, kwargs)


def _handled(handler: Function, t: Trace, function: Function, args: Sequence[object], kwargs: Kwargs) -> object:
    try:
        inspect.signature(handler).bind(t, function, *args, **kwargs)
    except TypeError:
        raise Unsupported(f"NumPy's {function.__name__} is called with unusual arguments") from None
    return handler(t, function, *args, **kwargs)


def _require_defaults(t: Trace) -> None:
    t.recorder.transforms.refuse("NumPy")
    if t.realize(t.heap.guard_call(queries.traps_float_errors)):
        raise Unsupported("NumPy is set to raise floating-point errors, or to report them")


def _are_known(t: Trace, values: Sequence[object]) -> bool:
    """Whether these are all numbers that the guards can compute with."""
    numbers = [peek(t, value) for value in values]
    return all(is_number(x) and type(x) is not torch.SymFloat and not depends_on_data(from_torch(x)) for x in numbers)


def _recorded(t: Trace, key: str, function: Function, args: Sequence[object], kwargs: Kwargs | None = None) -> object:
    if key == "power" and len(args) == 2 and type(peek(t, args[1])) in (int, float):
        key = "constant_power"
    return record(t, key, function, args, kwargs or {})


def _stored(t: Trace, target: object, result: object) -> object:
    """Writes an elementwise result to an array, which it may not make larger."""
    tensor, value = t.arrays.shared_tensor_of(target), operand_of(t, result)
    if value.tensor(t).ndim > tensor.ndim:
        raise Unsupported("a result does not fit the array that it is written to").as_eager_error()
    assign(t, tensor, value)
    return target


def _scalar(t: Trace, kind: type[np.generic], value: object) -> object:
    """A call such as `np.float32(x)`."""
    if _are_known(t, [value]):
        return constant_fold(t, kind, value)
    return record(t, "array", functools.wraps(kind)(lambda x: kind(x)), [value], {})


# Functions that are more than an entry of the table.


def _as_array(t: Trace, function: Function, a: object, dtype: object = None) -> object:
    """The array itself if it is already what is asked for, and otherwise a copy."""
    if t.type_of(a) is np.ndarray:
        tensor, wanted = t.arrays.tensor_of(a), constant_of(t, dtype)
        is_laid_out = function is not np.ascontiguousarray or (tensor.ndim and tensor.is_contiguous())
        if is_laid_out and (wanted is None or t.call_native(np.dtype, wanted) == NUMPY_DTYPES.get(tensor.dtype)):
            return a
    return record(t, "array", function, [a, dtype], {})


def _from_tensor(t: Trace, value: object) -> object:
    """NumPy asks a tensor for its array."""
    return t.call(torch.Tensor.numpy, value) if t.type_of(value) in (torch.Tensor, torch.nn.Parameter) else value


def _where(t: Trace, function: Function, /, *args: object) -> object:
    return record(t, "nonzero" if len(args) == 1 else "where", function, args, {})


def _field(name: str) -> Function:
    return lambda t, function, a: t.call(getattr, traced(operand_of(t, a).tensor(t)), name)


HANDLERS: dict[str, Function] = {
    **dict.fromkeys(
        ("asarray", "asanyarray", "ascontiguousarray"),
        lambda t, function, a, dtype=None: _as_array(t, function, _from_tensor(t, a), dtype),
    ),
    **{name: _field(name) for name in ("shape", "ndim", "size")},
    "where": _where,
}


# Methods and attributes.


def _method(t: Trace, function: Function, args: Sequence[object], kwargs: Kwargs) -> object:
    name = function.__name__
    if issubclass(t.type_of(args[0]), np.dtype):
        is_comparison = name in ("__eq__", "__ne__") and not kwargs
        return t.call_native(function, *[constant_of(t, x) for x in args]) if is_comparison else MISSING
    if not any(map(t.arrays.is_array, args)):
        return MISSING
    _require_defaults(t)
    if name in METHODS:
        return record(t, name, function, args, kwargs)
    if name in OWN_METHODS and (t.type_of(args[0]) is np.ndarray or name in CONVERSIONS):
        return _handled(OWN_METHODS[name], t, function, args, kwargs)
    return _operator(t, function, args) if name.startswith("__") and not kwargs else MISSING


def _operator(t: Trace, method: Function, args: Sequence[object]) -> object:
    name = method.__name__.strip("_")
    if any(issubclass(t.type_of(x), torch.Tensor) for x in args) and t.type_of(args[0]) is not np.ndarray:
        return NotImplemented
    prefix, name = ("", name) if name in OPERATORS else (name[0], name[1:])
    if name not in OPERATORS or prefix not in ("", "r", "i") or (prefix, name) == ("i", "matmul"):
        return MISSING
    function = getattr(operator, f"__{name}__")
    if prefix != "i":
        return _recorded(t, OPERATORS[name], function, args[::-1] if prefix else args)
    rehearse(method, [operand_of(t, x) for x in args], {})
    return _stored(t, args[0], _recorded(t, OPERATORS[name], function, args))


def _convert(convert: Function, t: Trace, method: Function, a: object) -> object:
    """The one element of an array, as one of Python's numbers."""
    tensor = t.arrays.tensor_of(a)
    if tensor.ndim and convert not in (bool, torch.Tensor.item):
        raise Unsupported(f"{method.__name__} of an array that has dimensions")
    if tensor.is_complex() or (convert is operator.index and tensor.dtype == torch.bool):
        raise Unsupported(f"{method.__name__} of {tensor.dtype}")
    return t.call(convert, tensor)


def _with_sequence(key: str, t: Trace, method: Function, a: object, /, *numbers: object) -> object:
    """A method that takes one sequence, or its items."""
    is_whole = len(numbers) == 1 and t.type_of(numbers[0]) in (tuple, list, torch.Size, type(None))
    return record(t, key, method, (a, *numbers) if is_whole or not numbers else (a, numbers), {})


def _length(t: Trace, method: Function, a: object) -> object:
    if not (tensor := t.arrays.tensor_of(a)).ndim:
        raise Unsupported("an array without dimensions has no length").as_eager_error()
    return tensor.shape[0]


def _fill(t: Trace, method: Function, a: object, value: object) -> None:
    if not (operand := operand_of(t, value)).is_scalar:
        raise Unsupported("an array is filled with a sequence")
    assign(t, t.arrays.shared_tensor_of(a), operand)


CONVERSIONS: dict[str, Function] = {
    **{"__bool__": bool, "__int__": int, "__float__": float, "__index__": operator.index},
    "item": torch.Tensor.item,
}
OWN_METHODS: dict[str, Function] = {
    **{name: functools.partial(_convert, convert) for name, convert in CONVERSIONS.items()},
    **{name: functools.partial(_with_sequence, name) for name in ("reshape", "transpose")},
    "__getitem__": lambda t, method, a, index: indexing.get_item(t, a, index),
    "__setitem__": lambda t, method, a, index, value: indexing.set_item(t, a, index, value),
    "__len__": _length,
    "__iter__": lambda t, method, a: t.call(
        map, functools.partial(operator.getitem, a), t.call(range, _length(t, method, a))
    ),
    "clip": lambda t, method, a, min=None, max=None: record(t, "clip", method, (a, min, max), {}),
    "conj": lambda t, method, a: record(t, "conjugate", method, (a,), {}),
    "fill": _fill,
}


def _attribute(t: Trace, name: str, value: object) -> object:
    is_traced = type(value) is TracedArray
    if not is_traced and not (t.arrays.is_array(value) and name in ("shape", "size", "T", "real", "imag")):
        return read_field(t, value, name)
    if not is_traced and name in ("shape", "size") and t.arrays.input_for(value) is None:
        return read_field(t, value, name)
    tensor = t.arrays.tensor_of(value)
    if name == "shape":
        return tuple(tensor.shape)
    if name in ("ndim", "itemsize", "size"):
        return t.recorder.call(torch.Tensor.numel, (tensor,), {}) if name == "size" else getattr(tensor, name)
    if name == "dtype":
        return t.heap.guard_call(np.dtype, NUMPY_DTYPES[tensor.dtype].str)
    if name == "T":
        return record(t, "transpose", np.transpose, (value,), {})
    if name == "real" and not tensor.is_complex():
        return value
    if name in ("real", "imag") and tensor.is_complex():
        return traced(t.recorder.attribute(tensor, name), t.type_of(value) is not np.ndarray)
    raise Unsupported(f"the attribute {name} of an array")
