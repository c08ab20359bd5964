"""The parts of an input that a forward read before writing to it in place, from which a replay gets that input back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pycompile.records import NamedTuple


class Read(NamedTuple):
    """Elements that were read from a view of the input. Its fields hold positions among the forward's outputs."""

    shape: list[int]
    strides: list[int]
    offset: int
    axes: dict[int, int]  # for each dimension of the view that is not indexed, the dimension of the values along it
    indices: dict[int, int]  # for each of the others, its indices
    values: int

    def positions(self) -> list[int]:
        return [*self.shape, *self.strides, self.offset, *self.indices.values(), self.values]


class _History(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient on to where the tensor's goes now."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class Footprint:
    """Stands for an input as it was before one call of the forward."""

    def __init__(self, tensor: torch.Tensor, reads: Sequence[Read], outputs: Sequence[Any]) -> None:
        self.layout = tensor.shape, tensor.stride()
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.history = _History.apply(tensor) if tensor.requires_grad else None
        self.reads = reads
        self.outputs = {position: outputs[position] for read in reads for position in read.positions()}

    def restored(self) -> torch.Tensor:
        """The old input, with zeros wherever the forward did not look."""
        tensor = torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device).zero_()
        if self.history is not None:
            with torch.enable_grad():
                tensor.copy_(self.history)
        for read in reversed(self.reads):  # so that an element ends up with the earliest value that was seen
            self._put(tensor.data, read)
        return tensor

    def _put(self, tensor: torch.Tensor, read: Read) -> None:
        shape, strides = ([self.outputs[position] for position in field] for field in (read.shape, read.strides))
        view = tensor.as_strided(shape, strides, self.outputs[read.offset])
        values = self.outputs[read.values]
        if not read.indices and list(read.axes.values()) == list(range(values.ndim)) and view.shape == values.shape:
            view.copy_(values)
            return
        indices = {dim: self.outputs[position] for dim, position in read.indices.items()}
        for dim, axis in read.axes.items():
            along = [-1 if other == axis else 1 for other in range(values.ndim)]
            indices[dim] = torch.arange(values.shape[axis], device=self.device).view(along)
        view.index_put_(tuple(indices[dim].expand(values.shape) for dim in range(view.ndim)), values)
