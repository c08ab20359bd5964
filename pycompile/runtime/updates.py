"""Commits the new values of inputs from Python. `inductor/planning/updates.py` does the same with a plan's steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.errors import FinalFailure
from pycompile.graph.convention import GraphFunction, InputUpdate, Tracking
from pycompile.recipes import storable
from pycompile.runtime.frozen import forget_prepared
from pycompile.runtime.gpu.copies import FOREACH_DTYPES

Write = tuple[torch.Tensor, torch.Tensor]  # an input and its new value, which is the input if it was written in place


def _copy(writes: Sequence[Write]) -> None:
    """On a GPU, `_foreach_copy_` makes one launch for a list of one dtype, and otherwise one for each tensor."""
    groups: dict[tuple[torch.dtype, torch.device], list[Write]] = {}
    had_grad = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `no_grad` takes longer than a small copy
    try:
        for target, value in writes:
            if target.is_cpu or target.dtype not in FOREACH_DTYPES:
                target.copy_(value)
            else:
                groups.setdefault((target.dtype, target.device), []).append((target, value))
        for group in groups.values():
            torch._foreach_copy_([target for target, _ in group], [value for _, value in group])
    finally:
        torch._C._set_grad_enabled(had_grad)


def _commit_with_history(writes: Sequence[Write]) -> None:
    with torch.enable_grad():
        for target, value in writes:
            target.copy_(value)


def _commit_with_version(writes: Sequence[Write]) -> None:
    in_place = [target for target, value in writes if value is target]
    if len(in_place) < len(writes):
        _copy([(target, value) for target, value in writes if value is not target])
    if in_place:
        torch.autograd.graph.increment_version(in_place)


def _commit_untracked(writes: Sequence[Write]) -> None:
    _copy([(target.data, value) for target, value in writes if value is not target])
    forget_prepared([target for target, _ in writes])


COMMITS: dict[Tracking, Callable[[Sequence[Write]], None]] = {
    Tracking.HISTORY: _commit_with_history,
    Tracking.VERSION: _commit_with_version,
    Tracking.NONE: _commit_untracked,
}


def with_updates(compute: GraphFunction, updates: Sequence[InputUpdate]) -> GraphFunction:
    """A function that commits the first results of `compute` to its inputs, and returns the others."""
    return _committing(compute, updates) if updates else compute


@storable
def _committing(compute: Callable[..., Sequence[Any]], updates: Sequence[InputUpdate]) -> GraphFunction:
    groups = [
        (commit, places)
        for tracking, commit in COMMITS.items()
        if (places := [(x.position, result) for result, x in enumerate(updates) if x.tracking is tracking])
    ]

    def run(*inputs: Any) -> Sequence[object]:
        try:
            results = compute(*inputs)
        except FinalFailure:  # it may have written to some of them
            torch.autograd.graph.increment_version(
                [inputs[x.position] for x in updates if x.tracking is not Tracking.NONE]
            )
            raise
        try:
            for commit, places in groups:
                commit([(inputs[position], results[result]) for position, result in places])
        except Exception as error:  # some writes may have been made, and eager would make them again
            raise FinalFailure from error
        return results[len(updates) :]

    return run
