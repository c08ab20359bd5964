"""What runs around a functional graph: the views among its outputs, the modes, and the other segments."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import torch

from pycompile.errors import FinalFailure
from pycompile.graph.convention import GraphFunction
from pycompile.graph.randomness import RandomState
from pycompile.recipes import storable


class ResultKind(enum.Enum):
    """What a result of a functional graph is to the torch calls, and so where a replay finds it."""

    OUTPUT = enum.auto()
    BASE = enum.auto()  # of an output that is a view
    INPUT = enum.auto()  # after the writes to it


@storable
def with_grad(function: Callable[..., object], enabled: bool) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        with torch.set_grad_enabled(enabled):
            return function(*args, **kwargs)

    call.__name__ = function.__name__
    return call


@storable
def followed_by(compute: GraphFunction, epilogue: GraphFunction, writes: bool) -> GraphFunction:
    def run(*inputs: object) -> Sequence[object]:
        results = compute(*inputs)
        try:
            return epilogue(*inputs, *results)
        except Exception as error:
            if writes:  # they have been committed, and eager would make them again
                raise FinalFailure from error
            raise

    return run


@storable
def without_autocast(function: GraphFunction) -> GraphFunction:
    """An ATen graph already holds the casts that autocast chose."""

    def call(*args: object) -> Sequence[object]:
        with torch._C._DisableAutocast():
            return function(*args)

    return call


@storable
def keeping_random_state(function: GraphFunction, gpus: Sequence[torch.device]) -> GraphFunction:
    """If the graph fails, eager runs in its place, and must draw the same numbers."""

    def run(*inputs: object) -> Sequence[object]:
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
    stages: Sequence[tuple[GraphFunction, Sequence[int], Sequence[int], bool]], results: Sequence[int]
) -> GraphFunction:
    """Each stage has the numbers of the values that it takes and gives, and says whether an input has been written."""
    last_use = {x: stage for stage, (_, inputs, _, _) in enumerate(stages) for x in inputs if x not in results}

    def run(*arguments: object) -> list[object]:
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
