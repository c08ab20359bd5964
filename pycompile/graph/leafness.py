"""What autograd makes of a tensor, also where torch refuses to say: the views that it protects."""

from __future__ import annotations

import torch
from torch._C import _autograd
from torch._C._autograd import CreationMeta


def is_leaf(tensor: torch.Tensor) -> bool:
    """`tensor.is_leaf` raises for a view that autograd protects, once its base has been written.

    Such a view is still of use without gradients, as is `weight[0]` after `weight[0] += 1` under `no_grad`.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        return is_untracked_view(tensor)


def is_untracked_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view taken without gradients, or a view of such a one. Autograd protects it against writes."""
    modes = CreationMeta.NO_GRAD_MODE, CreationMeta.INFERENCE_MODE
    return tensor._is_view() and _autograd._get_creation_meta(tensor) in modes


def is_piece(tensor: torch.Tensor) -> bool:
    """Whether it is one of several views that a call has made, as `unbind` does, or a view of such a one."""
    return tensor._is_view() and _autograd._get_creation_meta(tensor) == CreationMeta.MULTI_OUTPUT_NODE


def as_piece(view: torch.Tensor) -> torch.Tensor:
    """Has autograd protect a new view as it does one of several."""
    if view._is_view():
        _autograd._set_creation_meta(view, CreationMeta.MULTI_OUTPUT_NODE)
    return view


def is_stale_piece(tensor: torch.Tensor) -> bool:
    """Whether it is a piece of a tensor that has since been written, so that any use of it with gradients raises."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return is_piece(tensor)
    return False
