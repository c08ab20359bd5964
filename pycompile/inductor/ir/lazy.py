"""Tensors that are not computed until something needs them in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch

from pycompile.graph import Origin, TensorMeta
from pycompile.graph.convention import InputUpdate
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind, Index
from pycompile.inductor.ir.expressions import Load, Op
from pycompile.inductor.ir.loops import Nest, Step, Store, Strided, new_axes, stride_along
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size

LOAD_COST = 2


class Lazy:
    """A recipe for each element. Consumers inline it, which is how elementwise operators fuse."""

    def __init__(
        self, meta: TensorMeta, recipe: Callable[[Index], Op], parts: Sequence[Lazy] = (), cost: float = 0
    ) -> None:
        self.meta = meta
        self._recipe = recipe
        self._elements: dict[tuple[Size, ...], Op] = {}
        # The work of computing one element again, and the length of the code that does it.
        self.cost: float = cost + sum(part.cost for part in parts)
        self.length: int = 1 + sum(part.length for part in parts)
        self.depth: int = 1 + max((part.depth for part in parts), default=0)
        self.remappings: int = max((part.remappings for part in parts), default=0)  # in a row, that divide or bound
        self.origins: dict[Origin, None] = {origin: None for part in parts for origin in part.origins}
        self.shown: Strided | None = None  # the memory that it is, where that is known without looking at an element

    @staticmethod
    def of(buffer: Buffer) -> Lazy:
        value = Lazy(buffer.meta, lambda index: Load.of(buffer, buffer.address(index)), cost=LOAD_COST)
        value.shown = Strided(buffer, buffer.meta._replace(offset=0))
        return value

    def unpinned(self) -> Lazy:
        """The same elements, in a tensor that is bound to no strides."""
        value = Lazy(self.meta, self.at, cost=self.cost)
        value.length, value.depth, value.remappings = self.length, self.depth, self.remappings
        value.origins, value.shown = dict(self.origins), self.shown
        return value

    def at(self, index: Index) -> Op:
        key = tuple(index)
        if key not in self._elements:
            self._elements[key] = self._recipe(key)
        return self._elements[key]

    def any_element(self) -> Op:
        """The element at the index that loops over the whole tensor make."""
        return self.at(new_axes(self.meta.shape, "i")[1])

    def in_memory(self) -> Strided | None:
        """The view of a buffer that this tensor is, if it is one."""
        if 0 in self.meta.shape:
            return None
        if self.shown:
            buffer, meta = self.shown
            given = [None if size == 1 else step for size, step in zip(meta.shape, meta.strides, strict=True)]
            return Strided(buffer, meta._replace(strides=layout.with_unit_dimensions(meta.shape, given)))
        loops, index = new_axes(self.meta.shape, "i")
        op = self.at(index)
        if not isinstance(op, Load) or next(op.operands(), None):
            return None
        steps: dict[Size, Size | None] = {loop.expr: stride_along(op.address, loop) for loop in loops}
        if any(step is None or not expr.known_le(0, step) for step in steps.values()):
            return None
        strides = layout.with_unit_dimensions(self.meta.shape, [steps.get(i) for i in index])
        offset = expr.substitute(op.address, dict.fromkeys(loops, 0))
        return Strided(op.buffer, self.meta._replace(strides=strides, offset=offset))


class UndoRecord(NamedTuple):
    """What a write in place saves beforehand. It consists of blocks, each of which is a strided view of the target."""

    target: Buffer
    old_values: Buffer  # with the dimensions that count blocks first
    starts: Buffer  # the offset of each block in the target,
    first_start: Size  # from this element on
    strides: tuple[Size, ...]  # within a block


class UndoLog:
    """The records of a program's writes in place. Their starts share a buffer, which one call can then clear."""

    def __init__(self) -> None:
        self.records: list[UndoRecord] = []
        self.starts: dict[torch.device, Buffer] = {}

    def reserve_starts(self, device: torch.device, count: Size) -> tuple[Buffer, Size]:
        """The buffer, and the first of `count` further elements of it."""
        buffer = self.starts.setdefault(device, Buffer(TensorMeta((0,), torch.int64, device, (1,)), BufferKind.INPUT))
        first = buffer.meta.numel
        buffer.meta = buffer.meta.like([first + count])
        return buffer, first


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """Loop nests and calls, in an order in which they can run."""

    inputs: list[Buffer | Size] = dataclasses.field(default_factory=list)
    steps: list[Nest | Step] = dataclasses.field(default_factory=list)
    outputs: list[Strided | Size | None] = dataclasses.field(default_factory=list)
    # The buffers whose memory is an output's, or may be another tensor's too.
    shared: set[Buffer] = dataclasses.field(default_factory=set)
    updates: Sequence[InputUpdate] = ()  # the inputs of which the first outputs are the new values
    # For other outputs that are new values: the input that each is stored into, and that is given in its place.
    stores: Mapping[int, int] = dataclasses.field(default_factory=dict)
    writes_early: bool = False  # as `Target` has it
    undo_log: UndoLog = dataclasses.field(default_factory=UndoLog)

    def write(self, value: Lazy, buffer: Buffer, place: Callable[[Index], Index] = lambda index: index) -> None:
        if 0 not in value.meta.shape:
            loops, index = new_axes(value.meta.shape, "i")
            store = Store(buffer, buffer.address(place(index)), value.at(index))
            self.steps.append(Nest(tuple(loops), 0, (store,), origins=tuple(value.origins)))

    def store(self, value: Lazy, strides: Sequence[Size]) -> Buffer:
        buffer = Buffer(value.meta._replace(strides=tuple(strides), offset=0))
        self.write(value, buffer)
        return buffer

    def realize(self, value: Lazy, order: Sequence[int] | None = None) -> Lazy:
        """Computes the tensor into memory, unless it is there. By default it is laid out like what it reads."""
        if value.in_memory():
            return value
        return Lazy.of(
            self.store(value, value.meta.like(value.meta.shape, order=order or natural_order(value)).strides)
        )


def natural_order(value: Lazy) -> list[int]:
    index = new_axes(value.meta.shape, "i")[1]
    return layout.order_of_reads(value.at(index), index) if 0 not in value.meta.shape else list(range(len(index)))
