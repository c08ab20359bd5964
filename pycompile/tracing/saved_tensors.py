"""What autograd saves for a backward, and how `torch.utils.checkpoint` drops it and computes it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.graph import Node as GradFn

from pycompile.graph.leafness import is_leaf

C: Any = torch._C


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_tensors(function: GradFn) -> bool:
    """Whether an autograd node holds saved tensors, so that a second backward through it raises."""
    if function.name().endswith("CopySlices"):  # it drops the node that it wraps
        return True
    try:
        fields = [getattr(function, name) for name in _saved_fields(type(function))]
    except RuntimeError:  # a backward has freed a list of them
        return True
    saved = [item for field in fields for item in (field if isinstance(field, tuple) else [field])]
    return any(item is not None and item.data is not None for item in saved)


def following(function: GradFn) -> list[GradFn]:
    return [other for other, _ in function.next_functions if other is not None]


def unpacking_error(function: GradFn) -> str | None:
    """What a backward through the node would raise, if its saved tensors have been freed or written to."""
    try:
        for name in _saved_fields(type(function)):
            getattr(function, "saved_tensors" if hasattr(function, "_forward_cls") else name.removeprefix("_raw"))
    except RuntimeError as error:
        return str(error).replace("StandIn", "Tensor")
    return None


def history_of(tensors: Iterable[torch.Tensor]) -> list[GradFn]:
    """The nodes behind the tensors, each after all that it leads to."""
    order: dict[GradFn, None] = {}
    pending = [x.grad_fn for x in tensors if not is_leaf(x) and x.grad_fn is not None]
    while pending:
        if earlier := [other for other in following(pending[-1]) if other not in order]:
            pending += earlier
        else:
            order[pending.pop()] = None
    return list(order)


def has_hooks() -> bool:
    """Whether tensors that are saved now pass through hooks."""
    return C._autograd._top_saved_tensors_default_hooks(False) is not None


def checkpoint_hook() -> Callable[[torch.Tensor], object] | None:
    """What packs saved tensors, if a `checkpoint` that is not reentrant is in either of its passes."""
    hooks = C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def may_run_twice() -> bool:
    """Whether this may be either pass of a `checkpoint`. A reentrant one is a custom Function like any other."""
    in_custom_forward = not (C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_custom_forward or C._current_graph_task_id() != -1 or checkpoint_hook() is not None


def new_token() -> torch.Tensor:
    """A tensor for a checkpoint to count, which looks the same whichever code makes it."""
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def allow_early_stop() -> None:
    """Saves a token, at which a checkpoint's second pass can end: it raises at the last tensor that it saved.

    That would otherwise be one of the graph's, which are saved before any write or other side effect is made.
    """
    if pack := checkpoint_hook():
        pack(new_token())
