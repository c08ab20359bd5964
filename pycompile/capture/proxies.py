"""Classes whose instances the traced program holds in place of objects that capture cannot make.

Their methods are interpreted like the user's, so stored guards name them. Hence they stand apart from the interpreter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from pycompile.errors import Unsupported


class ObjectId:
    """The `id` of an object. It serves as a key and in comparisons with its like, though its number is not known."""

    def __init__(self, target: object) -> None:
        self.target = target


class FunctionContext:
    """The `ctx` of a custom Function while it is traced."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._non_differentiable: tuple[Tensor | None, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Forward-mode autograd runs in eager."""

    def mark_non_differentiable(self, *tensors: Tensor | None) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value


@dataclasses.dataclass
class PaddedBatch:
    """Stands for the nested tensor that an encoder makes of a padded batch, on its way through the layers.

    It cannot be rebuilt, so any other use of it moves a graph break to before the real one is made.
    """

    values: Tensor  # batch, length, width
    is_token: Tensor  # batch, length
    is_nested = True
    requires_grad = False

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dim(self) -> int:
        return 3

    def to_padded_tensor(self, padding: float, size: Sequence[int]) -> Tensor:
        return self.values.masked_fill(~self.is_token[..., None], padding).view(size)

    def __getattr__(self, name: str) -> object:
        raise AttributeError(name)


@dataclasses.dataclass
class TruePositions:
    """Stands for an iterator over the `nonzero` of a vector. Each of the vector's positions is an optional trip."""

    mask: Tensor
    is_of_rows: bool  # each item is then a vector of one element

    def __next__(self) -> None:
        """It has a handler."""


class OverridesOff:
    """Stands for torch's `DisableTorchFunction` or `DisableTorchFunctionSubclass`. Its methods have handlers."""

    def __init__(self, keeps_modes: bool) -> None:
        self.keeps_modes = keeps_modes
        self.before: object = None

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...


class DispatchOff:
    """Stands for torch's `_DisableTorchDispatch` or `_DisableFuncTorch`, in whose block no call may be recorded."""

    def __init__(self, before: Unsupported | None) -> None:
        self.before = before  # the recorder's `no_calls`

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...
