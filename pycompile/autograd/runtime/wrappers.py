"""What runs around a functional graph: the writes to inputs, the views, and the modes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.errors import FinalFailure
from pycompile.graph.randomness import RandomState
from pycompile.recipes import storable
from pycompile.runtime.frozen import forget_prepared

Compiled = Callable[..., Sequence[Any]]
Staged = Callable[[], Compiled]  # what is left once a graph is traced and lowered, which torch's settings do not affect


class ResultKind(enum.Enum):
    """What a result of a functional graph is to the torch calls, and so where a replay finds it."""

    OUTPUT = enum.auto()
    BASE = enum.auto()  # of an output that is a view
    INPUT = enum.auto()  # after the writes to it


@storable
def with_grad(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(enabled):
            return function(*args, **kwargs)

    call.__name__ = function.__name__
    return call


def copy_unnoticed(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Leaves the version counters alone, as a write through `.data` and batch norm's update of its statistics do."""
    torch._foreach_copy_([target.data for target in targets], values)
    forget_prepared(targets)


def copy_each(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """For values that may be their targets: `copy_` then only moves the version counter, unlike a GPU's fused copy."""
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def copy_each_unnoticed(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    copy_each([target.data for target in targets], values)
    forget_prepared(targets)


@storable
def followed_by(compute: Compiled, epilogue: Compiled, writes: bool) -> Compiled:
    def run(*inputs: Any) -> Sequence[Any]:
        results = compute(*inputs)
        try:
            return epilogue(*inputs, *results)
        except Exception as error:
            if writes:  # some of them may have been made, and eager would make them again
                raise FinalFailure from error
            raise

    return run


@storable
def without_autocast(function: Compiled) -> Compiled:
    """An ATen graph already holds the casts that autocast chose."""

    def call(*args: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args)

    return call


@storable
def keeping_random_state(function: Compiled, gpus: Sequence[torch.device]) -> Compiled:
    """If the graph fails, eager runs in its place, and must draw the same numbers."""

    def run(*inputs: Any) -> Sequence[Any]:
        state = RandomState(gpus)
        try:
            return function(*inputs)
        except Exception as error:
            if not isinstance(error, FinalFailure):
                state.restore()
            raise

    return run


@storable
def in_stages(
    stages: Sequence[tuple[Compiled, Sequence[int], Sequence[int], bool]], results: Sequence[int]
) -> Compiled:
    """Each stage has the numbers of the values that it takes and gives, and says whether an input has been written."""
    last_use = {x: stage for stage, (_, inputs, _, _) in enumerate(stages) for x in inputs if x not in results}

    def run(*arguments: Any) -> list[Any]:
        values = dict(enumerate(arguments))
        for stage, (function, inputs, outputs, has_committed) in enumerate(stages):
            try:
                found = function(*[values.pop(x) if last_use.get(x) == stage else values[x] for x in inputs])
            except Exception as error:
                if has_committed and not isinstance(error, FinalFailure):
                    raise FinalFailure from error
                raise
            values.update(zip(outputs, found, strict=True))
        return [values[x] for x in results]

    return run
