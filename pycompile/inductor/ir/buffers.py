"""The memory that loops read and write."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

import torch

from pycompile.graph import TensorMeta
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import depends_on_data

Index = Sequence[Size]


class BufferKind(enum.StrEnum):
    """Where a buffer's memory comes from."""

    TEMPORARY = enum.auto()  # the arena
    FRESH = enum.auto()  # storage of its own, which may outlive the call
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    RESULT = enum.auto()  # of a call


@dataclasses.dataclass(eq=False, repr=False)
class Buffer:
    """The memory of one tensor."""

    meta: TensorMeta
    kind: BufferKind = BufferKind.TEMPORARY
    value: torch.Tensor | None = None  # a constant's

    @property
    def in_arena(self) -> bool:
        """The arena is laid out before any size that depends on data is known."""
        return self.kind is BufferKind.TEMPORARY and not depends_on_data(self.meta.numel)

    @property
    def padded_bytes(self) -> Size:
        """The room that it takes in the arena: whole cache lines."""
        return expr.ceildiv(self.meta.numel * self.meta.dtype.itemsize, 64) * 64

    def address(self, index: Index) -> Size:
        return expr.recombine(expr.total(i * step for i, step in zip(index, self.meta.strides, strict=True)))
