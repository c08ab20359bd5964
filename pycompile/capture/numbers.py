"""Numbers that change between calls.

Integer arithmetic that the size algebra knows stays symbolic. Any other function of such numbers is not computed by
the trace at all: it becomes a source, which the guards compute on each call, exactly as Python does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from pycompile.capture.values import Unread, is_scalar
from pycompile.symbolic.expr import Size, Symbol, evaluate
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data

if TYPE_CHECKING:
    from pycompile.capture.trace import Trace

SYMBOLIC = (torch.SymInt, torch.SymFloat)
NOT_DERIVED = object()
# Unlike Python's division, these never raise, so a float that comes from a tensor can go through them in the graph.
IN_GRAPH = (operator.add, operator.sub, operator.mul, operator.neg, abs)


def look(t: Trace, value: Any) -> Any:
    """Like `force`, but leaves a float or string that varies unread."""
    return value if type(value) is Unread and t.inputs.varies(value) else t.force(value)


def is_number(value: Any) -> bool:
    """Or another scalar. It must have been looked at."""
    return is_scalar(value) or type(value) in (Unread, *SYMBOLIC)


def _evaluated(size: Size, symbols: Sequence[Symbol], *values: int) -> int:
    return evaluate(size, dict(zip(symbols, values, strict=True)))


def _as_source(t: Trace, value: Any) -> Any:
    if type(value) is not torch.SymInt:
        return value
    size = from_torch(value)
    symbols = sorted(size.symbols)
    known = [t.heap.root(*t.inputs.symbols[symbol]) for symbol in symbols]
    return known[0] if size == symbols[0].expr else t.heap.observe(functools.partial(_evaluated, size, symbols), *known)


def derive(t: Trace, function: Any, args: Sequence[Any]) -> Any:
    """The function's result as a source, if some of its arguments vary and the others are scalars."""
    values = [look(t, arg) for arg in args]
    if not all(map(is_number, values)) or all(map(is_scalar, values)):
        return NOT_DERIVED
    if any(type(value) is torch.SymFloat or depends_on_data(from_torch(value)) for value in values):
        return _in_graph(t, function, values)
    result = t.native(t.heap.observe, function, *[_as_source(t, value) for value in values])
    t.type_of(result)
    t.inputs.derived.add(result.source)
    return result if type(result.value) in (float, str) else t.force(result)


def _in_graph(t: Trace, function: Any, values: Sequence[Any]) -> Any:
    is_float = any(t.type_of(value) is float for value in values) or function is float
    is_safe = function in (*IN_GRAPH, float) or (
        function is operator.truediv and is_scalar(values[1]) and values[1] != 0
    )
    if not is_safe or not (is_float or function is operator.truediv):
        return NOT_DERIVED
    tensors = [t.call(torch.scalar_tensor, value, dtype=torch.float64) for value in values]
    return t.call(torch.Tensor.item, tensors[0] if function is float else t.call(function, *tensors))
