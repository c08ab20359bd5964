"""The calling convention of a functional graph, and what compiling a graph gives."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pycompile.graph.ir import TensorMeta
from pycompile.records import NamedTuple

GraphFunction: TypeAlias = Callable[..., Sequence[object]]  # from a graph's inputs to its outputs
Fallbacks: TypeAlias = tuple[str, ...]  # for each call that is left to ATen for want of a lowering, its operator


class Tracking(enum.Enum):
    """How much of a write to an input autograd sees."""

    NONE = enum.auto()  # as with a write through `.data`, or batch norm's update of its statistics
    VERSION = enum.auto()  # the version counter moves
    HISTORY = enum.auto()  # the input also gets a `grad_fn`


class InputUpdate(NamedTuple):
    """A write to an input of a functional graph.

    The graph's first outputs are the new values, one for each of its updates. Compiled code commits them to their
    inputs after the last step that can fail, and returns only the other outputs.
    """

    position: int  # of the input
    tracking: Tracking


class CompiledGraph(NamedTuple):
    """What a back end makes of a functional graph."""

    run: GraphFunction
    layouts: Sequence[TensorMeta | None]  # those that the graph's outputs really have: None for a size
    fallbacks: Fallbacks = ()


class Compilation(NamedTuple):
    """What a backend makes of a graph of torch calls. Whoever puts it to use counts its fallbacks."""

    run: GraphFunction
    fallbacks: Fallbacks = ()


# What is left to do once a graph is traced and lowered. torch's settings do not affect it, so any thread may call it.
Staged: TypeAlias = Callable[[], Compilation]
