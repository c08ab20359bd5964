"""Ways to tell capture how to treat a function or a tensor. They set torch's own markers, which capture also obeys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pycompile.capture.registry import handler
from pycompile.errors import Unsupported


def _marked(function: Any, marker: str) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}")

    @functools.wraps(function, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    setattr(marked, marker, True)
    return marked


def disable(function: Any = None) -> Any:
    """Makes a function, and all that it calls, run as plain Python. Calling it from compiled code is a graph break."""
    if isinstance(function, torch.nn.Module):
        function.forward = disable(function.forward)
        return function
    return disable if function is None else _marked(function, "_torchdynamo_disable")


def allow_in_graph(function: Callable[..., Any]) -> Any:
    """Puts calls of a function of tensors and numbers into the graph, without reading its Python or guarding on it."""
    if not hasattr(function, "__code__"):
        return _marked(function, "_pycompile_in_graph")
    function._pycompile_in_graph = True  # type: ignore[attr-defined]
    return function


def assume_constant_result(function: Callable[..., Any]) -> Any:
    """Has capture call the function once, and use that result on every later call."""
    if not hasattr(function, "__code__"):
        return _marked(function, "_dynamo_marked_constant")
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break() -> None:
    """Ends the graph here. It does nothing in plain Python."""


def is_compiling() -> bool:
    """True in code that is being captured into a graph."""
    return False


def mark_dynamic(tensor: torch.Tensor, dims: int | Iterable[int]) -> None:
    """Makes these sizes of an input symbolic from the first call on."""
    wanted = [dims] if isinstance(dims, int) else list(dims)
    if any(not -tensor.ndim <= dim < tensor.ndim for dim in wanted):
        raise IndexError(f"a tensor with {tensor.ndim} dimensions has no dimension {dims}")
    vars(tensor).setdefault("_dynamo_dynamic_indices", set()).update(dim % tensor.ndim for dim in wanted)


handler(is_compiling)(lambda t: True)


@handler(graph_break)
def _break(t: Any) -> None:
    raise Unsupported("graph_break() is called", "Remove the call.")
