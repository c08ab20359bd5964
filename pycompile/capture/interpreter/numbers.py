"""Numbers that change between calls.

Integer arithmetic that the size algebra knows stays symbolic while it fits in 64 bits. Any other function of such
numbers is not computed by the trace at all: it becomes a source, which the guards compute on each call, exactly as
Python does.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.capture.bytecode.steps import Apply
from pycompile.capture.guards import queries
from pycompile.capture.interpreter.counted import Indices, is_long
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import MAX_SYMBOLIC_WEIGHT, SYMBOLIC, LazyValue, Raised, checked_length
from pycompile.capture.python_types import container_kind, is_scalar
from pycompile.errors import Unsupported
from pycompile.graph.assumptions import add_checks
from pycompile.symbolic.expr import FUNCTIONS, Expr, Size, ceildiv, hint, maximum, terms, weight
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.program import overflows
from pycompile.symbolic.scope import Condition, decide, depends_on_data
from pycompile.symbolic.trips import trip_in

NOT_DERIVED = object()
# Unlike Python's division, these never raise, so a float that comes from a tensor can go through them in the graph.
IN_GRAPH = (operator.add, operator.sub, operator.mul, operator.neg, abs)
MAX_SYMBOLIC = 2**61  # the difference of two such integers, which a comparison takes, still fits in 64 bits
MAX_TERMS = 64


def peek(t: Trace, value: Any) -> Any:
    """Like `realize`, but leaves lazy a float, string or wide integer that varies."""
    return value if type(value) is LazyValue and t.inputs.varies(value) else t.realize(value)


def is_number(value: Any) -> bool:
    """Whether a value that `peek` gave is a number or another scalar."""
    return is_scalar(value) or type(value) in (LazyValue, *SYMBOLIC)


def _margins(size: Size) -> tuple[Size, Size]:
    return MAX_SYMBOLIC - size, MAX_SYMBOLIC + size


def fits_64_bits(integer: Size | torch.SymInt) -> bool:
    """Whether guards and kernels can compute with the integer, as it is in the example."""
    size = from_torch(integer)
    return abs(hint(size)) <= MAX_SYMBOLIC and not any(map(overflows, _margins(size)))


def _is_short(size: Size) -> bool:
    """Whether a size may stay symbolic. Each step walks the whole expression, so a long one takes quadratic time."""
    has_few_terms = len(terms(size)) <= MAX_TERMS or depends_on_data(size)  # the guards could not take it over
    return has_few_terms and weight(size, of_indices=False) <= MAX_SYMBOLIC_WEIGHT


def extreme_of(t: Trace, function: Callable[..., object], values: Sequence[Any]) -> object:
    """The `max` or `min` of numbers. It stays in the size algebra for as long as that is short."""
    if {type(value) for value in values} <= {int, torch.SymInt} and all(map(fits_64_bits, values)):
        steps = itertools.accumulate(map(from_torch, values), FUNCTIONS[function.__name__])
        sizes = list(itertools.takewhile(lambda size: _is_short(size) or depends_on_data(size), steps))
        if len(sizes) == len(values):
            return to_torch(sizes[-1])
    return constant_fold(t, function, *values) if len(values) > 1 else values[0]


def on_integers(t: Trace, function: Callable[..., object], *operands: int | torch.SymInt) -> object:
    """Applies a function of the size algebra. The result is symbolic only for as long as it cannot wrap around."""
    if all(type(operand) is int for operand in operands):
        return t.call_native(function, *operands)
    if all(map(fits_64_bits, operands)):
        result = t.call_native(function, *operands)
        if getattr(getattr(result, "node", None), "on_data", None):  # unlike a shape rule, Python may not guess
            raise Unsupported("Python compares a number that depends on a tensor's values", "Keep it in a tensor.")
        size = from_torch(result)
        if not isinstance(size, Expr):
            return size
        if _is_short(size) and fits_64_bits(size):
            _keep_in_range(t, size)
            return to_torch(size)
    if (derived := derive(t, function, operands, is_wide=True)) is NOT_DERIVED:
        raise Unsupported("arithmetic on a number from a tensor may pass 64 bits", "Keep it in a tensor.")
    return derived


def _keep_in_range(t: Trace, size: Expr) -> None:
    """Has the guards check the size's range, or the graph if it depends on data. An overflow fails either check."""
    for margin in _margins(size):
        condition = Condition(margin, ">=")
        if depends_on_data(size):
            t.scope.assume(condition)
            add_checks(t.recorder.graph)
        elif trip_in(size):
            if not decide(condition):
                raise Unsupported("arithmetic on a loop's index may pass 64 bits")
        elif not condition.is_known():
            t.inputs.require(condition)


def source_for(t: Trace, value: Any) -> Any:
    """A number as the guards can take it."""
    if type(value) is not torch.SymInt:
        return value
    size = from_torch(value)
    if isinstance(size, int):
        return size
    if trip_in(size):
        raise Unsupported("Python computes with its index")
    symbols = sorted(size.symbols)
    known = [t.heap.root(*t.inputs.symbols[symbol]) for symbol in symbols]
    return (
        known[0]
        if size == symbols[0].expr
        else t.heap.guard_call(functools.partial(queries.evaluate_size, size, symbols), *known)
    )


def _varies_by_trip(value: object) -> bool:
    number = from_torch(value) if type(value) in SYMBOLIC else None
    size = getattr(number, "bits", number)
    return isinstance(size, Expr) and trip_in(size) is not None


def derive(t: Trace, function: Any, args: Sequence[Any], is_wide: bool = False) -> Any:
    """The function's result as a source, if some of its arguments vary and the others are scalars."""
    values = [peek(t, arg) for arg in args]
    if not all(map(is_number, values)) or all(map(is_scalar, values)):
        return NOT_DERIVED
    if t.loops.floats and any(map(_varies_by_trip, values)):
        floats = t.loops.floats[-1]
        t.inputs.specialize(set(getattr(floats.index.last, "symbols", ())))
        return floats.compute(function, values)
    if any(type(value) is torch.SymFloat or depends_on_data(from_torch(value)) for value in values):
        return _in_graph(t, function, values)
    lazy_types = [t.type_of(value) for value in values if type(value) is LazyValue]
    t.inputs.guard_sizes_so_far()  # `2**n` under `if n < 64` must not be computed for just any n
    try:
        result = t.call_native(t.heap.guard_call, function, *[source_for(t, value) for value in values])
    except Raised:
        t.as_constant(values)  # a handler may catch it, and other values need not raise
        raise
    t.type_of(result)
    t.inputs.derived.add(result.source)
    if is_wide or int in lazy_types:
        t.inputs.wide.add(result.source)
    return peek(t, result)


def _is_iterated_at_once(t: Trace) -> bool:
    """Whether only `iter` will see the result of the present instruction, as in a `for` statement."""
    frame = t.stack.frames[-1]
    return frame.program.instructions[frame.index + 1].steps == (Apply(iter, 1),)


def range_of(t: Trace, *bounds: object) -> object:
    """`range`. One with symbolic bounds is guarded only if something other than a loop looks at it."""
    values = [peek(t, bound) for bound in bounds]
    kinds = [type(value) for value in values]
    if t.loops.dynamism.nests and torch.SymInt in kinds[:2] and {*kinds} <= {int, torch.SymInt} and len(values) <= 3:
        sizes = [from_torch(value) for value in values]
        start, stop, step, *_ = (*sizes, 1) if len(sizes) > 1 else (0, *sizes, 1)
        count = ceildiv((stop - start) * (step // abs(step)), abs(step)) if isinstance(step, int) and step else 0
        if isinstance(step, int) and depends_on_data(count) and _is_iterated_at_once(t):
            return t.note_created(Indices(start, step, maximum(count, 0)))
        if isinstance(step, int) and is_long(count):
            lazy = t.heap.guard_call(range, *[source_for(t, value) for value in values])
            t.loops.note_range(lazy, start, step, count)
            return lazy
    return constant_fold(t, range, *bounds)


def constant_fold(t: Trace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a pure function of plain data. If numbers among the arguments vary, the guards compute it."""
    if not kwargs and (derived := derive(t, function, args)) is not NOT_DERIVED:
        return derived
    result = t.call_native(function, *t.as_constant(args), **(t.as_constant(kwargs) if kwargs else {}))
    if container_kind(result):
        checked_length(len(result))
    return result if is_scalar(result) else t.note_created(result)


def _in_graph(t: Trace, function: Any, values: Sequence[Any]) -> Any:
    is_float = any(t.type_of(value) is float for value in values) or function is float
    is_safe = function in (*IN_GRAPH, float) or (
        function is operator.truediv and is_scalar(values[1]) and values[1] != 0
    )
    if not is_safe or not (is_float or function is operator.truediv):
        return NOT_DERIVED
    tensors = [t.call(torch.scalar_tensor, value, dtype=torch.float64) for value in values]
    return t.call(torch._C.TensorBase.item, tensors[0] if function is float else t.call(function, *tensors))
