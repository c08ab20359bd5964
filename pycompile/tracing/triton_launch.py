"""The launch of a user's Triton kernel, on stand-ins."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.utils._python_dispatch import _pop_mode_temporarily

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, map_leaves
from pycompile.graph.operators import Wrapper
from pycompile.graph.triton_launch import FunctionalLaunch, Launch, Placement, Pointer
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer


class TracedLaunch(Wrapper):
    """A `Launch` in a graph of torch calls. As in eager, autograd and version counters see nothing of it."""

    op: Launch

    def __call__(self, handle: Any, grids: Any, *arguments: object) -> None:
        if not any(isinstance(argument, StandIn) for argument in arguments):
            return self.op(handle, grids, *arguments)
        with _pop_mode_temporarily() as tracer:
            assert isinstance(tracer, Tracer)
            _trace(tracer, self.op, handle, grids, arguments)


def _placement(meta: TensorMeta) -> Placement:
    return meta.shape, meta.strides, meta.offset


def _owner(tensor: StandIn, written: Sequence[StandIn]) -> StandIn:
    """The tensor that stands for all the memory that a pointer leads to."""
    base = tensor._memory.base
    is_written = any(x._memory is tensor._memory for x in written)
    is_whole = base._meta == tensor._memory.layout and base.dtype == tensor.dtype
    owner = base if is_whole else tensor
    if is_written and not is_whole:
        raise Unsupported(
            "a Triton kernel writes to a tensor that is viewed as another dtype, or was reshaped in place"
        )
    if is_written and not layouts.is_dense(owner._meta.shape, owner._meta.strides):
        raise Unsupported("a Triton kernel writes to an input with gaps or overlaps", "Pass the tensor that it views.")
    return owner


def _trace(tracer: Tracer, launch: Launch, handle: object, grids: object, arguments: Sequence[object]) -> None:
    tensors = {position: x for position, x in enumerate(arguments) if isinstance(x, StandIn)}
    targets = [tensors[position] for position in launch.written]
    memories: list[StandIn] = []
    numbers: dict[int, int] = {}  # of the memories, by id
    pointers = []
    views = []
    for position, tensor in tensors.items():
        owner = _owner(tensor, targets)
        if id(owner) not in numbers:
            numbers[id(owner)] = len(memories)
            memories.append(owner)
        pointers.append(Pointer(position, numbers[id(owner)]))
        views.append(_placement(tensor._meta._replace(offset=tensor._meta.offset - owner._meta.offset)))
    written = sorted({pointer.memory for pointer in pointers if pointer.position in launch.written})

    values = [None if at in tensors else map_leaves(from_torch, x) for at, x in enumerate(arguments)]
    floats = {at: x.bits for at, x in enumerate(values) if isinstance(x, SymbolicFloat)}
    functional = FunctionalLaunch(
        dataclasses.replace(launch, bits=tuple(floats)), pointers, [x.dtype for x in memories], written
    )
    placements = [_placement(x._meta._replace(offset=0)) for x in memories]
    operands = memories, placements, views, handle, grids, *[floats.get(at, x) for at, x in enumerate(values)]
    tracer.record_writes(functional, operands, [memories[number] for number in written])
