"""Records a call of the table. First NumPy itself makes the call, on miniatures of the arrays.

That tells whether it accepts the call, and the dtype, layout and type of each result, by its own rules of promotion.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.numpy.operands import (
    Operand,
    constant_of,
    example_of,
    operand_of,
    torch_dtype,
    traced,
)
from pycompile.capture.numpy.table import ARRAYS, SEQUENCES, TABLE, ArrayCall, Form, Operands, signature_of
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.graph import leaves, leaves_of, map_leaves
from pycompile.symbolic.strides import order_of
from pycompile.tracing.standin import StandIn

Kwargs = dict[str, object]
SIZES = frozenset("shape bounds start stop num N M n reps repeats shift pad_width indices_or_sections".split())


def rehearse(function: Callable[..., object], args: Sequence[object], kwargs: Kwargs) -> object:
    """The function's result on the miniatures of these operands, which must be a new array or scalar, or several."""
    args, kwargs = map_leaves(lambda x: x.miniature() if type(x) is Operand else example_of(x), (tuple(args), kwargs))
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = function(*args, **kwargs)
    except Exception as error:
        raise Unsupported(f"{function.__name__} failed with {type(error).__name__}: {error}").as_eager_error() from None
    given = leaves_of(np.ndarray, (args, kwargs))
    for part in leaves(result):
        if not isinstance(part, (np.ndarray, np.generic)):
            raise Unsupported(f"{function.__name__} gives a {type(part).__name__}")
        if any(part is not x and np.may_share_memory(part, x) for x in given):
            raise Unsupported(f"{function.__name__} gives a view")
    return result if not any(result is x for x in given) else None


def form_of(result: object) -> Form:
    array = np.asarray(result)
    order = range(array.ndim) if array.flags.c_contiguous else order_of([abs(step) for step in array.strides])
    return Form(torch_dtype(array.dtype), tuple(order))


def _argument(t: Trace, name: str, value: object, is_variadic: bool = False) -> object:
    if t.type_of(value) is type(None):
        return None
    if name in ARRAYS or (name in SEQUENCES and is_variadic):
        return operand_of(t, value)
    if name in SEQUENCES:
        return [operand_of(t, item) for item in items_of(t, value)]
    if name in SIZES and t.type_of(value) in (np.float32, np.float16):
        raise Unsupported("a range has bounds of a narrow float, in which NumPy then computes")
    if name in SIZES and (given := t.recorder.arguments({name: value})) and not leaves_of(StandIn, given):
        return given[name]
    return constant_of(t, value)


def _arguments(t: Trace, key: str, args: Sequence[object], kwargs: Kwargs) -> tuple[list[object], Kwargs]:
    """The arguments as the program spells them, with an `Operand` for each array."""
    signature = signature_of(key)
    try:
        bound = signature.bind_partial(*args, **kwargs).arguments
    except TypeError:
        raise Unsupported(f"numpy.{key} is called with unusual arguments") from None
    positional: list[object] = []
    for name in (name for name in bound if name not in kwargs):
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            positional += [_argument(t, name, value, is_variadic=True) for value in bound[name]]
        else:
            positional.append(_argument(t, name, bound[name]))
    return positional, {name: _argument(t, name, value) for name, value in kwargs.items()}


def record(t: Trace, key: str, function: Callable[..., object], args: Sequence[object], kwargs: Kwargs) -> object:
    """Records the table's function `key`, for which the program has called `function`."""
    args, kwargs = _arguments(t, key, args, kwargs)
    policy = TABLE[key].operands
    if policy in (Operands.VIEWED, Operands.MIRRORED):
        return _record_view(t, key, args, kwargs)
    if (results := rehearse(function, args, kwargs)) is None:
        raise Unsupported(f"numpy.{key} gives its own argument")
    forms = tuple(map(form_of, leaves(results)))
    operands = leaves_of(Operand, (args, kwargs))
    cast = forms[0].dtype if policy is Operands.RESULT else None
    if policy is Operands.COMMON:
        cast = torch_dtype(np.result_type(*[x.miniature() for x in operands]))  # type: ignore[arg-type]
    limit = cast or (forms[0].dtype if "dtype" in signature_of(key).parameters else None)
    bound = signature_of(key).bind_partial(*args, **kwargs)
    if "dtype" in bound.signature.parameters:
        bound.arguments["dtype"] = forms[0].dtype
    given = map_leaves(lambda x: x.tensor(t, limit) if type(x) is Operand else x, (bound.args, bound.kwargs))
    if cast and not cast.is_complex and any(x.is_complex() for x in leaves_of(StandIn, given)):
        raise Unsupported(f"numpy.{key} makes real numbers of complex ones")
    tensors = iter(leaves_of(StandIn, t.recorder.call(ArrayCall(key, cast, forms), given[0], given[1], must=True)))
    return map_leaves(lambda result: traced(next(tensors), isinstance(result, np.generic)), results)


def _record_view(t: Trace, key: str, args: Sequence[object], kwargs: Kwargs) -> object:
    operands = leaves_of(Operand, (args, kwargs))
    if len(operands) != 1 or operands[0].is_scalar:
        raise Unsupported(f"numpy.{key} is given a scalar")
    base = operands[0].tensor(t)
    given = map_leaves(lambda x: base if type(x) is Operand else x, (tuple(args), kwargs))
    result = t.recorder.call(ArrayCall(key), *given, must=True)
    if TABLE[key].operands is Operands.VIEWED:
        return map_leaves(traced, result)  # type: ignore[arg-type]
    if not base.ndim:
        raise Unsupported(f"numpy.{key} is given an array without dimensions")
    t.arrays.note_mirror(array := t.note_created(traced(result)), base)
    return array
