"""What runs around a functional graph: the views among its outputs, the modes, and the other segments."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence

import torch

from pycompile.errors import FinalFailure
from pycompile.graph import Graph
from pycompile.graph.convention import GraphFunction
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.randomness import RandomState
from pycompile.recipes import Deferred, storable
from pycompile.records import NamedTuple


class ResultKind(enum.Enum):
    """What a result of a functional graph is to the torch calls, and so where a replay finds it."""

    OUTPUT = enum.auto()
    BASE = enum.auto()  # of an output that is a view
    INPUT = enum.auto()  # after the writes to it


def base_or_self(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


@contextlib.contextmanager
def requiring_grad(inputs: Sequence[object], wanted: Sequence[bool]) -> Iterator[None]:
    """Thaws or freezes the leaves that were frozen or thawed since the forward.

    A detached twin would not do: where eager saves the leaf itself, a second derivative reaches it once it is thawed.
    """
    changed = [
        x
        for x, flag in zip(inputs, wanted, strict=True)
        if isinstance(x, torch.Tensor) and x.is_leaf and x.requires_grad != flag
    ]
    try:
        for leaf in changed:
            leaf.requires_grad_(not leaf.requires_grad)
        yield
    finally:
        for leaf in changed:
            leaf.requires_grad_(not leaf.requires_grad)


@storable
def with_grad(function: Callable[..., object], enabled: bool) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        with torch.set_grad_enabled(enabled):
            return function(*args, **kwargs)

    call.__name__ = function.__name__
    return call


def copy_with_gaps(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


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


class Segment(NamedTuple):
    """A compiled part of a graph, with the numbers of the values that it takes and gives."""

    run: GraphFunction
    inputs: Sequence[int]
    outputs: Sequence[int]
    follows_a_write: bool  # to an input, after which the frame cannot start again in eager
    calls: Deferred[Graph] | None  # its torch calls, if they may then run a second time

    def eager_error(self, arguments: Sequence[object]) -> Exception | None:
        """Runs a segment that has failed in eager, which makes eager's writes up to the failure."""
        try:
            if self.calls:
                Interpreter(self.calls.get())(*arguments)
        except Exception as error:
            return error
        return None


@storable
def in_segments(segments: Sequence[Segment], results: Sequence[int]) -> GraphFunction:
    """Runs the segments in order, and drops each value after its last use."""
    last_use = {x: position for position, segment in enumerate(segments) for x in segment.inputs if x not in results}

    def run(*inputs: object) -> list[object]:
        values = dict(enumerate(inputs))
        for position, segment in enumerate(segments):
            arguments = [values.pop(x) if last_use.get(x) == position else values[x] for x in segment.inputs]
            try:
                found = segment.run(*arguments)
            except Exception as error:
                if segment.follows_a_write and not isinstance(error, FinalFailure):
                    raise FinalFailure from segment.eager_error(arguments) or error
                raise
            values.update(zip(segment.outputs, found, strict=True))
        return [values[x] for x in results]

    return run
