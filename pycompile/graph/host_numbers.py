"""The operator by which a plan reads tensors on the CPU as numbers, to pass them to a GPU's kernels by value."""

from __future__ import annotations

import torch

from pycompile.graph.operators import Kind, Operator


class ReadNumbers(Operator):
    """Gives the elements of each tensor as Python's numbers, which hold those of every dtype exactly."""

    name = "read_numbers"
    kind = Kind.FUNCTION
    has_effect = True  # later nodes use the symbols that it reveals, and not the node

    def __call__(self, *tensors: torch.Tensor) -> list[object]:
        return [tensor.tolist() for tensor in tensors]

    def __reduce__(self) -> str:
        return self.name


read_numbers = ReadNumbers()
