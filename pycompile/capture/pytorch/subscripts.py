"""Subscripts with an integer that changes between calls. torch's own would fix it, so it is recorded as `select`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.graph.assumptions import add_checks
from pycompile.graph.literals import from_numbers
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import Condition, depends_on_data
from pycompile.tracing.blocks import is_slice_by_data, subscript_by_data
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import StandIn

POSITIONS = (torch.int64, torch.int32)


def _is_position(t: Trace, item: object) -> bool:
    """Whether the item is an integer whose value the trace does not know. Eager reads one from a scalar tensor."""
    if type(item) is StandIn and not t.recorder.transforms.are_active:
        return not item.ndim and item.dtype in POSITIONS and known_value(item) is None
    return type(item) is torch.SymInt


def _is_list_of_positions(item: object) -> bool:
    kinds = set(map(type, item)) if type(item) is list else set()
    return torch.SymInt in kinds and kinds <= {int, torch.SymInt}


def _dimensions_taken(item: object) -> int | None:
    """None for an item that is left to torch."""
    if type(item) is StandIn:
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    if type(item) is list:
        return 1 if all(type(x) is int for x in item) else None
    return {int: 1, torch.SymInt: 1, slice: 1, bool: 0, type(None): 0, type(...): 0}.get(type(item))


def _select(t: Trace, tensor: StandIn, dim: int, item: object) -> StandIn:
    position = t.recorder.call(torch.Tensor.item, (item,), {}) if type(item) is StandIn else item
    if isinstance(position, torch.SymInt) and depends_on_data(size := from_torch(position)):
        for margin in (size, from_torch(tensor.shape[dim]) - 1 - size):  # which a guess might not meet
            t.scope.assume(Condition(margin, ">="))
        add_checks(t.recorder.graph)
    selected: StandIn = t.recorder.call(torch.select, (tensor, dim, position), {})
    return selected


def _without_positions(t: Trace, tensor: StandIn, items: Sequence[object]) -> tuple[StandIn, list[object]] | None:
    """The view that the changing integers select, and the other items. Eager too takes integers before tensors."""
    taken = [count for count in map(_dimensions_taken, items) if count is not None]
    gaps = [place for place, item in enumerate(items) if item is ...]
    if len(taken) < len(items) or sum(taken) > tensor.ndim or len(gaps) > 1:
        return None
    if gaps:
        taken[gaps[0]] = tensor.ndim - sum(taken)
    rest: list[object] = []
    dim = 0
    for item, count in zip(items, taken, strict=True):
        if _is_position(t, item):
            tensor = _select(t, tensor, dim, item)
        else:
            rest.append(item)
            dim += count
    return tensor, rest


def _are_rows_by_data(tensor: StandIn, items: Sequence[object], value: object) -> bool:
    """Whether an assignment scatters a number of rows that depends on data. torch would ask whether that is 1."""
    if type(value) is not StandIn or not value.ndim or not depends_on_data(value._meta.shape[0]):
        return False
    are_tensors = all(type(item) is StandIn and item.ndim for item in items)
    return bool(items) and are_tensors and (value.dtype, value.device) == (tensor.dtype, tensor.device)


def subscript(function: Callable[..., object], t: Trace, /, tensor: object, index: object, *value: object) -> object:
    """Records `function`, which is a tensor's `__getitem__` or `__setitem__`."""
    if t.arrays.is_array(index):
        index = t.arrays.shared_tensor_of(index)
    given = t.recorder.arguments({"tensor": tensor, "index": index})
    if given is None or type(given["tensor"]) is not StandIn:
        return t.recorder.call(function, (tensor, index, *value), {})
    items = given["index"] if type(given["index"]) is tuple else (given["index"],)
    if t.block_depth and (value or any(map(is_slice_by_data, items))) and all(type(x) is slice for x in items):
        return t.recorder.call(subscript_by_data, (tensor, items, *value), {})
    if any(map(_is_list_of_positions, items)):
        literal = functools.partial(t.recorder.literal, from_numbers)
        index = items = tuple(literal(x, torch.int64, None) if _is_list_of_positions(x) else x for x in items)
    if any(_is_position(t, item) for item in items) and (found := _without_positions(t, given["tensor"], items)):
        tensor, rest = found
        if not rest and not value:
            return tensor
        index = tuple(rest) or ...
    elif value and _are_rows_by_data(given["tensor"], items, rows := t.heap.real(value[0])):
        for mask in (item for item in items if item.dtype == torch.bool):
            t.recorder.call(torch.nonzero, (mask,), {})  # or only the backward would learn how many it selects
        t.recorder.call(torch.Tensor.index_put_, (tensor, items, rows), {})
        return None
    return t.recorder.call(function, (tensor, index, *value), {})


for _function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
    handler(_function)(functools.partial(subscript, _function))
