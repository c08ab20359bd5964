"""torch's functions that read the values of tensors on their way down to ATen, or give Python a bool of them."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.branches import require_truth
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Unread
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported
from pycompile.graph import reading_values
from pycompile.graph.assumptions import add_checks
from pycompile.graph.spellings import FLOATS
from pycompile.symbolic.expr import hint
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import Condition, depends_on_data, same_shape
from pycompile.tracing.constants import known_value
from pycompile.tracing.library_shapes import residuals_go_by_rank
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

Function = Callable[..., object]

CTC_ARGUMENTS = tuple(inspect.signature(reading_values.ctc_loss).parameters)
MAX_FUSED_EQUAL = 8192  # elements. ATen's `equal` is slower on each, but stops at the first difference


def _operands(t: Trace, spelling: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> list[StandIn]:
    """The tensors that a call requires. There are none if it does not fit the spelling, or is under a transform."""
    signature = inspect.signature(spelling)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return []
    tensors = [t.realize(given[name]) for name, x in signature.parameters.items() if x.annotation == "Tensor"]
    return tensors if all(type(x) is StandIn for x in tensors) and not t.recorder.transforms.are_active else []


def _compare(function: Function, spelling: Function, t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records `equal` or `allclose` as a Boolean tensor, which is read after the graph has run."""
    operands = _operands(t, spelling, args, kwargs)
    if len({x.device for x in operands}) != 1:
        return t.recorder.call(function, args, kwargs, must=True)
    first, second = (x._meta.shape for x in operands)
    if first != second and any(map(depends_on_data, (*first, *second))):
        raise Unsupported("tensors are compared whose sizes depend on data")
    if spelling is reading_values.equal and not same_shape(first, second):
        return False
    for tolerance in (x for x in (*args, *kwargs.values()) if t.type_of(x) in (int, float)):
        if not t.call(bool, t.call(operator.ge, tolerance, 0)):
            raise Unsupported("a tolerance is negative").as_eager_error()
    flag = t.recorder.call(spelling, args, kwargs, must=True)
    if (known := known_value(flag)) is not None:
        return known.item()
    is_long = spelling is reading_values.equal and hint(operands[0]._meta.numel) > MAX_FUSED_EQUAL
    compared = [t.recorder.call(torch.Tensor.detach, (x,), {}) for x in operands if is_long]
    writes = [x._memory.writes for x in compared]

    def reading() -> tuple[Function, list[StandIn]]:
        is_unchanged = compared and writes == [x._memory.writes for x in compared]
        return (torch.equal, compared) if is_unchanged else (torch.Tensor.item, [flag])

    cause = "Python uses a bool that depends on a tensor's values"
    unread = Unread(reading, t.break_here(cause, "Keep the value in a tensor, for example with torch.where."), flag)
    t.heap.seal(unread, unread.refuse)
    return unread


def _checked(function: Function, spelling: Function, t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records the spelling, and a check that eager would neither raise nor warn. If that fails, eager runs."""
    operands = _operands(t, spelling, args, kwargs)
    is_spelled = operands and t.recorder.may_record(function)
    found = t.recorder.call(spelling, args, kwargs, must=True) if is_spelled else NotImplemented
    if found is NotImplemented:
        if operands and operands[0].dtype not in FLOATS and torch.SymInt in map(type, operands[0].shape):
            raise Unsupported(f"{spelling.__name__} of this dtype would need a graph for each size")
        return t.recorder.call(function, args, kwargs, must=True)
    result, is_usual, *_ = found
    if is_usual is None or ((known := known_value(is_usual)) is not None and known) or require_truth(t, is_usual, True):
        return result
    raise Unsupported(f"{spelling.__name__} checks the values of a tensor")


HANDLED: dict[str, Function] = {
    **dict.fromkeys(("equal", "allclose"), _compare),
    **dict.fromkeys(("cov", "corrcoef", "istft"), _checked),
}
for _name, _handler in HANDLED.items():
    for _original in (getattr(torch, _name), getattr(torch.Tensor, _name)):
        handler(_original)(functools.partial(_handler, _original, getattr(reading_values, _name)))


def _is_sequence_from_outside(t: Trace, value: object) -> bool:
    if type(value) is not LazyValue or t.type_of(value) not in (list, tuple):
        return False
    return t.type_of(value) is tuple or not t.heap.was_written(t.realize(value))


def _ctc_loss(function: Function, t: Trace, /, *args: object, **kwargs: object) -> object:
    """The guards make tensors of lengths in lists. As numbers, each would need other code when it is 0 or 1."""
    given = dict(zip(CTC_ARGUMENTS, args, strict=False)) | kwargs
    names = CTC_ARGUMENTS[2:4]
    if len(given) == len(args) + len(kwargs) and all(_is_sequence_from_outside(t, given.get(name)) for name in names):
        lengths = {name: t.realize(t.heap.guard_call(queries.as_integers, given[name])) for name in names}
        if all(type(x) is StandIn for x in lengths.values()):
            args, kwargs = (), given | lengths
    return _checked(function, reading_values.ctc_loss, t, *args, **kwargs)


handler(F.ctc_loss)(functools.partial(_ctc_loss, F.ctc_loss))


def _least_squares(function: Function, t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records `lstsq`. Where the shape of its residuals assumes full rank, the graph checks that."""
    record = functools.partial(t.recorder.call, must=True)
    results = record(function, args, kwargs)
    matrix = t.realize(args[0] if args else kwargs.get("input", kwargs.get("self")))
    if residuals_go_by_rank(matrix._meta, t.as_constant(kwargs.get("driver"))):
        least_rank = record(torch.Tensor.item, (record(torch.amin, (results[2],), {}),), {})
        t.scope.assume(Condition(from_torch(least_rank) - matrix._meta.shape[-1], "=="))
        add_checks(t.recorder.graph)
    return results


for _original in (torch.linalg.lstsq, aten.linalg_lstsq, aten.linalg_lstsq.default):
    handler(_original)(functools.partial(_least_squares, _original))


def _view_at(function: Function, at: int, name: str, t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records a view whose place is a tensor, with its numbers if it is known, or an input that the guards read."""
    places = t.realize(args[at] if len(args) > at else kwargs.get(name) if len(args) == at else None)
    if type(places) is StandIn and places.is_cpu and places.dtype == torch.int64 and places.ndim < 2:
        numbers: object = places
        if (known := known_value(places)) is not None:
            numbers = known.tolist()
        elif t.inputs.source_of(places) and not places._memory.writes and places._wrapper is None:
            numbers = t.heap.guard_call(torch.Tensor.tolist, places)
        kwargs = {key: x for key, x in kwargs.items() if key != name or len(args) > at}
        args = (*args[:at], numbers, *args[at + 1 :])
    return t.recorder.call(function, args, kwargs, must=True)


for _name, _place in {"tensor_split": (1, "tensor_indices_or_sections"), "narrow": (2, "start")}.items():
    for _original in (getattr(torch, _name), getattr(torch.Tensor, _name)):
        handler(_original)(functools.partial(_view_at, _original, *_place))
