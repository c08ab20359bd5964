"""A custom autograd Function, as a node's target: its forward and backward are graphs of torch calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol, cast

import torch
from torch.autograd.function import once_differentiable

from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import Graph, HigherOrderOperator

Tensors = tuple[torch.Tensor | None, ...]


@dataclasses.dataclass(eq=False, repr=False)
class CustomFunction(HigherOrderOperator):
    """One call of a `torch.autograd.Function`.

    It takes the Function's tensor arguments, then the other tensors that it uses, then the graph's sizes.
    """

    class_name: str
    forward: Graph  # gives the outputs, then the tensors that the backward uses
    # By the grad mode, and then by which gradients are absent. They take the others, those tensors and the sizes.
    backwards: dict[tuple[bool, ...], Graph]
    differentiable: Sequence[bool]
    materializes: bool
    is_once_differentiable: bool
    argument_count: int
    size_count: int

    def __post_init__(self) -> None:
        self.name = f"{self.class_name}.apply"

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        graphs = {"forward": self.forward}
        for (creates_graph, *are_absent), graph in self.backwards.items():
            role = "differentiable_backward" if creates_graph else "backward"
            absences = [f"_without_{position}" for position, is_absent in enumerate(are_absent) if is_absent]
            graphs[role + "".join(absences)] = graph
        return graphs

    def __call__(self, *inputs: object) -> Tensors:
        # Only the arguments get gradients: autograd never saw the other tensors.
        return _Apply.apply(self, inputs[self.argument_count :], *inputs[: self.argument_count])


class _Context(Protocol):
    """The `ctx` that autograd hands to `_Apply`."""

    function: CustomFunction
    sizes: Sequence[object]
    saved_tensors: Tensors

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None: ...


def _run(subgraph: Graph, *inputs: object) -> Tensors:
    return cast(Tensors, tuple(Interpreter(subgraph)(*inputs)))  # capture admits no other results


class _Apply(torch.autograd.Function):
    """Runs the subgraphs of a `CustomFunction` as one node of autograd."""

    @staticmethod
    def forward(ctx: _Context, function: CustomFunction, rest: Sequence[object], *arguments: object) -> Tensors:
        values = _run(function.forward, *arguments, *rest)
        # An output that is a view would be taken again outside the graph, with the view's backward in place of this.
        outputs = [
            x.clone() if x is not None and (x._is_view() or any(x is given for given in (*arguments, *rest))) else x
            for x in values[: len(function.differentiable)]
        ]
        ctx.function = function
        ctx.sizes = rest[len(rest) - function.size_count :]
        ctx.save_for_backward(*values[len(outputs) :])
        ctx.set_materialize_grads(function.materializes)
        ctx.mark_non_differentiable(
            *[x for x, wanted in zip(outputs, function.differentiable, strict=True) if x is not None and not wanted]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: _Context, *tangents: torch.Tensor | None) -> Tensors:
        run = once_differentiable(_backward) if ctx.function.is_once_differentiable else _backward
        return run(ctx, *tangents)


def _backward(ctx: _Context, *tangents: torch.Tensor | None) -> Tensors:
    function = ctx.function
    creates_graph = torch.is_grad_enabled()
    graph = function.backwards.get((creates_graph, *[tangent is None for tangent in tangents]))
    if graph is None:
        cause = "create_graph=True and the gradients that arrived" if creates_graph else "the gradients that arrived"
        raise RuntimeError(f"the backward of {function.class_name} cannot run with {cause}")
    present = [tangent.contiguous() for tangent in tangents if tangent is not None]
    return None, None, *_run(graph, *present, *ctx.saved_tensors, *ctx.sizes)
