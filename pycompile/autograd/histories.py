"""Finds the results that require gradients and yet need no compiled backward.

They arise where a graph runs a backward of its own, which frees saved tensors, or makes leaves of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch.autograd.graph import Node as GradFn

from pycompile.autograd.runtime.histories import as_leaf, with_dead_history
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.gradients import gradients, set_requires_grad
from pycompile.graph.leafness import is_leaf
from pycompile.records import NamedTuple
from pycompile.tracing.saved_tensors import following, history_of, unpacking_error
from pycompile.tracing.standin import StandIn

DETACH = "Return it detached, if nothing is to be backpropagated from it."
FREED = "Trying to backward through the graph a second time. Specify retain_graph=True."


def autograd_calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is gradients or node.target is set_requires_grad]


def watch_freeing(roots: Sequence[torch.Tensor], freed: set[GradFn]) -> None:
    """Has a backward note the writes to views that it frees. Unlike other nodes, theirs cannot be asked afterwards."""
    for node in history_of(roots):
        if node.name().endswith("CopySlices"):
            node.register_prehook(lambda _, node=node: freed.add(node))


class Reach(NamedTuple):
    """What a backward from outside would meet behind a node. The masks are of the leaves behind the inputs."""

    leaves: int = 0
    blocked: int = 0  # those with a node on the way that raises
    error: str | None = None  # the first that is raised


class Histories:
    """The autograd graph behind the results of a traced graph."""

    def __init__(
        self, graph: Graph, values: Mapping[Node, object], results: Sequence[StandIn], freed: Container[GradFn]
    ) -> None:
        self.calls = autograd_calls(graph)
        makers = [node for node in self.calls if node.target is set_requires_grad]
        self.new_leaves = {id(values[node.operand(0)]): node for node in reversed(makers)}
        self.reach: dict[GradFn, Reach] = {}
        has_run = len(makers) < len(self.calls)
        for number, node in enumerate(history_of(results) if self.calls else ()):
            if hasattr(node, "variable"):
                self.reach[node] = Reach(0 if id(node.variable) in self.new_leaves else 1 << number)
                continue
            behind = [self.reach[other] for other in following(node)]
            leaves = functools.reduce(int.__or__, [x.leaves for x in behind], 0)
            blocked = functools.reduce(int.__or__, [x.blocked for x in behind], 0)
            if has_run and (error := FREED if node in freed else unpacking_error(node)):
                self.reach[node] = Reach(leaves, leaves, error)
            else:
                self.reach[node] = Reach(leaves, blocked, next((x.error for x in behind if x.error), None))

    def _reach_of(self, tensor: torch.Tensor) -> Reach | None:
        return self.reach.get(tensor.grad_fn) if self.reach and not is_leaf(tensor) else None  # type: ignore[arg-type]

    def substitute(self, tensor: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """What gives a result its place in autograd, if a compiled backward need not."""
        if not (self.calls and tensor.requires_grad):
            return None
        if id(tensor) in self.new_leaves and tensor.is_leaf:
            return as_leaf
        reach = self._reach_of(tensor)
        return with_dead_history(reach.error) if reach and (reach.error or not reach.leaves) else None

    def is_live(self, tensor: torch.Tensor) -> bool:
        """Whether it needs a compiled backward."""
        return tensor.requires_grad and self.substitute(tensor) is None

    def refuse_lost_paths(self, results: Sequence[StandIn]) -> None:
        """Refuses the graph if eager could backpropagate from a result in a way that the substitutes cannot."""
        reaches = [(x, self._reach_of(x) or Reach()) for x in results if self.calls and x.requires_grad]
        if any(reach.error and reach.leaves != reach.blocked for _, reach in reaches):
            first = next(node for node in self.calls if node.target is gradients)
            raise Unsupported("a backward frees only a part of a result's history", DETACH).at(first.provenance)
        intact = [x for x, reach in reaches if not reach.error]
        substituted = [x for x in intact if not self.is_live(x)]
        behind = {other for node in history_of(intact) for other in following(node)} if substituted else set()
        leaves = {id(node.variable) for node in behind if hasattr(node, "variable")}
        for tensor in substituted:
            if id(tensor) in leaves or (not is_leaf(tensor) and tensor.grad_fn in behind):
                cause = "a new leaf, or a tensor computed from one, outlives the graph beside others that lead to it"
                remedy = "Make the leaf outside the compiled code, or return it detached."
                raise Unsupported(cause, remedy).at(self.new_leaves.get(id(tensor), self.calls[0]).provenance)
