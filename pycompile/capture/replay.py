"""The functions that frame code calls to replay side effects and to rebuild objects.

Stored variants name them, so they stand apart from the interpreter, which a warm start does not import.
"""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import torch

from pycompile.capture.guards.accumulators import thawed
from pycompile.capture.guards.sources import MISSING
from pycompile.graph.convention import GraphFunction
from pycompile.recipes import storable
from pycompile.records import NamedTuple

AnySet: TypeAlias = set[object] | frozenset[object]
SetOperation: TypeAlias = tuple[Callable[..., Any], tuple[object, ...]]  # a method or a constructor, and its arguments


class SetHistory(NamedTuple):
    """How a set was made: the last operation, and those before it."""

    operation: SetOperation
    earlier: SetHistory | None
    length: int  # with the histories of its operands

    def operations(self) -> list[SetOperation]:
        found = [self.operation]
        link = self
        while link.earlier:
            link = link.earlier
            found.append(link.operation)
        return found[::-1]


def rebuild_set(history: Sequence[SetOperation]) -> AnySet:
    """The set that these operations make, with the same hash table as the program's own."""
    (construct, arguments), *rest = history
    current: AnySet = construct(*_rebuild_operands(arguments))
    for method, arguments in rest:
        if (result := method(current, *_rebuild_operands(arguments))) is not None:
            current = result
    return current


def _rebuild_operands(arguments: Sequence[object]) -> list[object]:
    return [rebuild_set(x.operations()) if isinstance(x, SetHistory) else x for x in arguments]


def set_cell(cell: types.CellType, value: object) -> None:
    """Stores a value in a closure cell. `MISSING` empties it."""
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def set_entries(store: Callable[..., None], mapping: object, keys: Sequence[object], values: Sequence[object]) -> None:
    """Fills a mapping through `store`, the `__setitem__` of its builtin base."""
    for key, value in zip(keys, values, strict=True):
        store(mapping, key, value)


def set_tensor_field(tensor: torch.Tensor, name: str, value: object) -> None:
    """Sets an attribute such as `grad`, past any `__setattr__` of a subclass."""
    object.__setattr__(tensor, name, value)


@storable
def with_thawed_inputs(graph: GraphFunction, positions: Sequence[int]) -> GraphFunction:
    """Runs a graph that expects these inputs to require gradients, as the program has them do at some point."""

    def run(*inputs: object) -> Sequence[object]:
        with thawed(cast(torch.Tensor, inputs[position]) for position in positions):
            return graph(*inputs)

    return run


class _Gate(torch.autograd.Function):
    """Passes on the gradient of each input only if its flag is true. The flags arrive after the forward."""

    @staticmethod
    def forward(ctx: Any, flags: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.flags = flags
        return tuple(x.detach() for x in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *[grad if is_used else None for grad, is_used in zip(grads, ctx.flags[0].tolist(), strict=True)]


@storable
def with_gated_gradients(graph: GraphFunction, positions: Sequence[int], flags_at: int) -> GraphFunction:
    """Runs a graph of which one output tells which of these inputs eager has used. The others get no gradient."""

    def run(*inputs: object) -> Sequence[object]:
        flags: list[object] = []
        with torch.enable_grad():
            gated = dict(zip(positions, _Gate.apply(flags, *[inputs[at] for at in positions]), strict=True))
        outputs = graph(*[gated.get(at, value) for at, value in enumerate(inputs)])
        flags.append(outputs[flags_at])
        return outputs

    return run


def as_numpy(tensor: torch.Tensor, is_scalar: bool) -> object:
    """The array or the NumPy scalar that an output of the graph stands for."""
    with torch._C.DisableTorchFunction():
        array = tensor.numpy()
    return array[()] if is_scalar else array


def advance(iterator: Iterator[object], count: int) -> None:
    """Skips the items that the traced code has already taken."""
    collections.deque(itertools.islice(iterator, count), maxlen=0)


def blank_wrapper(
    cls: Any, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """An instance of a wrapper subclass, without its attributes."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
