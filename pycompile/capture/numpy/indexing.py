"""Subscripts of arrays. Unlike torch, NumPy takes negative steps, and counts integers among the index arrays."""

from __future__ import annotations

import operator

import numpy as np
import torch

from pycompile.capture.interpreter.numbers import is_number, peek, source_for
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import SYMBOLIC
from pycompile.capture.numpy.operands import Operand, assign, copied, operand_of, traced
from pycompile.capture.numpy.rehearsal import form_of, rehearse
from pycompile.capture.numpy.table import ArrayCall
from pycompile.capture.pytorch.subscripts import subscript
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

WHOLE = slice(None)
FIXED = (slice, type(None), type(...))


class Selection(NamedTuple):
    """An index, as a view and then the arrays that pick from it."""

    view: StandIn
    picks: list[StandIn | None]  # as `aten.index` takes them; none for a basic index
    is_reversed: bool  # the view is then a copy


def _items(t: Trace, index: object) -> list[object]:
    """Slices, None and the ellipsis as they are, and an `Operand` for anything else."""
    items = t.realize(index) if t.type_of(index) is tuple else (index,)
    return [t.recorder.argument(x) if t.type_of(x) in FIXED else _position(t, x) for x in items]


def _position(t: Trace, item: object) -> Operand:
    kind = t.type_of(item)
    is_integer = kind is int or (issubclass(kind, np.integer) and not t.arrays.is_array(item))
    operand = Operand(t.recorder.argument(item), is_scalar=True) if is_integer else operand_of(t, item)
    if not is_integer:
        tensor = operand.tensor(t)
        if tensor.is_floating_point() or tensor.is_complex() or (tensor.dtype == torch.bool and not tensor.ndim):
            raise Unsupported(f"an array is indexed by a {kind.__name__} of {tensor.dtype}")
        if tensor.dtype != torch.bool:
            operand.value = t.recorder.call(torch.Tensor.long, (tensor,), {})
    return operand


def _dimensions_taken(item: object) -> int:
    if type(item) is Operand:
        return item.value.ndim if type(item.value) is StandIn and item.value.dtype == torch.bool else 1
    return int(type(item) is slice)


def _spelled_out(items: list[object], rank: int) -> list[object]:
    """With whole slices in place of the ellipsis, or at the end."""
    gaps = [place for place, item in enumerate(items) if item is ...]
    spare = rank - sum(map(_dimensions_taken, items))
    separates = gaps and not spare and 0 < gaps[0] < len(items) - 1  # even then, it keeps index arrays apart
    if spare < 0 or len(gaps) > 1 or (separates and _is_advanced(items)):
        raise Unsupported("an index does not fit its array")
    place = gaps[0] if gaps else len(items)
    return [*items[:place], *[WHOLE] * spare, *items[place + 1 :]]


def _is_advanced(items: list[object]) -> bool:
    return any(type(item) is Operand and not item.is_scalar for item in items)


def _forwards(t: Trace, item: slice) -> slice | None:
    """For a slice with a negative step, the one that takes the same elements from the reversed dimension."""
    if item.step is None or t.call(operator.gt, item.step, 0):
        return None
    start, stop = (None if bound is None else t.call(operator.sub, -1, bound) for bound in (item.start, item.stop))
    return slice(start, stop, t.call(operator.neg, item.step))


def _select(t: Trace, tensor: StandIn, items: list[object], by_picks: bool) -> Selection:
    basic: list[object] = []
    picks: list[StandIn | None] = []
    reversed_dims = []
    for item in _spelled_out(items, tensor.ndim):
        if type(item) is Operand and by_picks:
            basic += [WHOLE] * _dimensions_taken(item)
            picks.append(item.tensor(t))
            continue
        if type(item) is slice and (forwards := _forwards(t, item)):
            reversed_dims.append(sum(x is not None for x in basic))
            item = forwards
        basic.append(item.value if type(item) is Operand else item)
        picks.append(None)
    if reversed_dims:
        tensor = t.recorder.call(torch.flip, (tensor, reversed_dims), {})
    view = subscript(torch.Tensor.__getitem__, t, tensor, (*basic, ...))
    assert type(view) is StandIn
    return Selection(view, picks if by_picks else [], bool(reversed_dims))


def _miniature_index(item: object) -> object:
    if type(item) is not Operand:
        return WHOLE if type(item) is slice else item
    index = np.asarray(item.miniature())
    return index if index.dtype == bool else np.zeros_like(index)


def _element_by_guards(t: Trace, array: object, index: object) -> object:
    """An element of an array from outside, which the guards can read so long as the graph has written no input.

    Python can then compute with it, and branch on it.
    """
    if not t.heap.is_external(array) or any(memory.is_input for memory in t.recorder.writes):
        return None
    items = [peek(t, item) for item in (t.realize(index) if t.type_of(index) is tuple else (index,))]
    is_known = all(is_number(x) and not (type(x) in SYMBOLIC and depends_on_data(from_torch(x))) for x in items)
    if not is_known or not all(t.type_of(x) is int or issubclass(t.type_of(x), np.integer) for x in items):
        return None
    if len(items) != t.realize(t.heap.field(array, "ndim")):
        return None
    t.inputs.guard_sizes_so_far()
    for item in items:
        array = t.call_native(t.heap.guard_call, operator.getitem, array, source_for(t, item))
    if t.inputs.dynamism.setting is not False and items:
        t.inputs.derived.add(t.heap.source_of(array))  # type: ignore[arg-type]
    return array if items else None


def get_item(t: Trace, array: object, index: object) -> object:
    array = t.realize(array)
    if (element := _element_by_guards(t, array, index)) is not None:
        return element
    whole, items = operand_of(t, array), _items(t, index)
    tensor = whole.tensor(t)
    is_element = len(items) == tensor.ndim and all(type(item) is Operand and item.is_scalar for item in items)
    is_computed = any(type(item) is Operand and type(item.value) is StandIn for item in items)
    view, picks, is_reversed = _select(t, tensor, items, _is_advanced(items) or (is_element and is_computed))
    if picks:
        result = rehearse(operator.getitem, (whole, tuple(map(_miniature_index, items))), {})
        picked = t.recorder.call(aten.index.Tensor, (view, picks), {})
        copy = t.recorder.call(ArrayCall("copy", None, (form_of(result),)), (picked,), {})
        return traced(copy, isinstance(result, np.generic))
    if is_element:
        return traced(copied(t, view), is_scalar=True)
    if is_reversed:
        t.arrays.note_mirror(mirror := t.note_created(traced(view)), tensor)
        return mirror
    return traced(view)


def set_item(t: Trace, array: object, index: object, value: object) -> None:
    tensor, items = t.arrays.shared_tensor_of(array), _items(t, index)
    source = operand_of(t, value)
    view, picks, is_reversed = _select(t, tensor, items, _is_advanced(items))
    if is_reversed:
        raise Unsupported("a reversed view of an array is written")
    has_only_integers = all(type(item) is Operand and item.is_scalar for item in items)
    if has_only_integers and not view.ndim and source.tensor(t).ndim:
        raise Unsupported("an element of an array is set to a sequence")
    if not picks and t.type_of(value) in (list, tuple) and source.tensor(t).ndim > view.ndim:
        raise Unsupported("a list is nested more deeply than the array that it is assigned to")
    if picks:
        values = copied(t, source.tensor(t, view.dtype), view.dtype)
        own = [pick if pick is None else copied(t, pick) for pick in picks]  # an index may be a part of the array
        t.recorder.call(aten.index_put_.default, (view, own, values), {})
    else:
        assign(t, view, source)
