"""Copies many tensors in few launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pycompile.symbolic import strides as layouts

# `_foreach_copy_` has no kernel for some of the others, such as the uint64 of flash attention's seed.
FOREACH_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def allocate_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors with exactly the same strides."""
    return [x.new_empty_strided(x.shape, x.stride()) for x in tensors]


class Copier:
    """Copies between lists of tensors that are laid out like the examples, in one launch for each dtype.

    `_foreach_copy_` copies one by one if its lists mix dtypes or devices, or hold a tensor with gaps.
    """

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        self.irregular: dict[int, tuple[slice, ...]] = {}  # and the part of each that holds all its elements
        for position, x in enumerate(examples):
            if not x.numel():
                continue
            if x.dtype in FOREACH_DTYPES and layouts.is_dense(x.shape, x.stride()):
                groups.setdefault((x.dtype, x.device), []).append(position)
            else:
                self.irregular[position] = tuple(slice(None if step else 1) for step in x.stride())
        self.groups = list(groups.values())

    def __call__(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        for group in self.groups:
            if len(group) == 1:  # a plain copy takes the GPU a quarter of the time
                targets[group[0]].copy_(sources[group[0]])
            else:
                torch._foreach_copy_([targets[at] for at in group], [sources[at] for at in group])
        for at, part in self.irregular.items():
            targets[at][part].copy_(sources[at][part])


def copies_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    copies = allocate_like(tensors)
    Copier(tensors)(copies, tensors)
    return copies


def call_aligned(function: Callable[..., object], place: slice, *args: object, **kwargs: object) -> object:
    """Calls a library, with a copy of each tensor in that part of the arguments that does not start at 16 bytes."""
    aligned = [x.clone() if isinstance(x, torch.Tensor) and x.data_ptr() % 16 else x for x in args[place]]
    return function(*args[: place.start], *aligned, *args[place.stop :], **kwargs)
