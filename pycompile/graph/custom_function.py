"""A custom autograd Function, as a node's target: its forward and backward are graphs of torch calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import Graph


@dataclasses.dataclass(eq=False, repr=False)
class CustomFunction:
    """Called with the Function's tensor arguments, then the other tensors that it uses, then the graph's sizes."""

    name: str
    forward: Graph  # gives the outputs, then the tensors that the backward uses
    # By the grad mode, and then by which gradients are absent. They take the others, those tensors and the sizes.
    backwards: dict[tuple[bool, ...], Graph]
    differentiable: Sequence[bool]
    materializes: bool
    is_once_differentiable: bool
    argument_count: int
    size_count: int

    has_custom_backward = True

    def __repr__(self) -> str:
        return f"{self.name}.apply"

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        # Only the arguments get gradients: autograd never saw the other tensors.
        return _Apply.apply(self, inputs[self.argument_count :], *inputs[: self.argument_count])


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: CustomFunction, rest: Sequence[Any], *arguments: Any) -> tuple[Any, ...]:
        values = Interpreter(function.forward)(*arguments, *rest)
        # An output that is a view would be taken again outside the graph, with the view's backward in place of this.
        outputs = [
            x.clone() if x is not None and (x._is_view() or any(x is given for given in (*arguments, *rest))) else x
            for x in values[: len(function.differentiable)]
        ]
        ctx.function, ctx.sizes = function, rest[len(rest) - function.size_count :]
        ctx.save_for_backward(*values[len(outputs) :])
        ctx.set_materialize_grads(function.materializes)
        ctx.mark_non_differentiable(
            *[x for x, wanted in zip(outputs, function.differentiable, strict=True) if x is not None and not wanted]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        run = once_differentiable(_backward) if ctx.function.is_once_differentiable else _backward
        return run(ctx, *tangents)


def _backward(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    function, creates_graph = ctx.function, torch.is_grad_enabled()
    graph = function.backwards.get((creates_graph, *[tangent is None for tangent in tangents]))
    if graph is None:
        cause = "create_graph=True and the gradients that arrived" if creates_graph else "the gradients that arrived"
        raise RuntimeError(f"the backward of {function.name} cannot run with {cause}")
    present = [tangent.contiguous() for tangent in tangents if tangent is not None]
    return None, None, *Interpreter(graph)(*present, *ctx.saved_tensors, *ctx.sizes)
