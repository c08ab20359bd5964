"""`torch.cond` and `torch.while_loop`, as targets of nodes.

One is called with its tensors, the graph's sizes, and the shapes of its results. Its bodies take the tensors and the
sizes. They are graphs of torch calls, until the autograd stage puts compiled functions in their place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Protocol, cast

import torch

from pycompile.graph import Graph
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import HigherOrderOperator
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.tracing.standin import StandIn

Layout = tuple[torch.dtype, torch.device, Sequence[int]]  # with the order of dimensions in memory
Tensors = Sequence[torch.Tensor]
Sizes = Sequence[int | torch.SymInt]
Body = Callable[..., Sequence[object]]


@dataclasses.dataclass(eq=False, repr=False)
class ControlFlow(HigherOrderOperator):
    """An operator whose tensors decide which of its bodies run, and how often."""

    roles: ClassVar[tuple[str, ...]]  # of the bodies
    bodies: Sequence[Graph | Body]
    results: Sequence[Layout]
    has_effect = True  # a body may draw random numbers, or fail

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return {role: body for role, body in zip(self.roles, self.bodies, strict=True) if isinstance(body, Graph)}

    def __call__(self, tensors: Tensors, sizes: Sizes, shapes: Sequence[Sizes]) -> Tensors:
        if any(type(x) is StandIn for x in tensors):
            return _Joined.apply(self.results, shapes, None, *tensors)
        functions = [Interpreter(body) if isinstance(body, Graph) else body for body in self.bodies]
        bodies = cast("list[Callable[..., Tensors]]", functions)  # capture admits no other results
        return _Joined.apply(self.results, shapes, len(self.results), *self.run(bodies, tensors, sizes), *tensors)

    def run(self, bodies: Sequence[Callable[..., Tensors]], tensors: Tensors, sizes: Sizes) -> Tensors:
        raise NotImplementedError

    def needs_gradients(self, tensors: Tensors) -> list[bool]:
        return [x.requires_grad for x in tensors]


class Cond(ControlFlow):
    """`torch.cond`. Its first tensor is the predicate."""

    name = "torch.cond"
    roles = ("if_true", "if_false")

    def run(self, bodies: Sequence[Callable[..., Tensors]], tensors: Tensors, sizes: Sizes) -> Tensors:
        return bodies[not tensors[0]](*tensors, *sizes)


class WhileLoop(ControlFlow):
    """`torch.while_loop`. Its first tensors are carried from one step to the next."""

    name = "torch.while_loop"
    roles = ("test", "step")

    def run(self, bodies: Sequence[Callable[..., Tensors]], tensors: Tensors, sizes: Sizes) -> Tensors:
        test, step = bodies
        count = len(self.results)
        carried = [x.contiguous() for x in tensors[:count]]
        while test(*carried, *tensors[count:], *sizes)[0]:
            carried = [x.contiguous() for x in step(*carried, *tensors[count:], *sizes)]
        return carried

    def needs_gradients(self, tensors: Tensors) -> list[bool]:
        """Which inputs of the bodies may require gradients. What is carried may come to depend on any other."""
        carried = tensors[: len(self.results)]
        wanted = any(x.requires_grad for x in tensors)
        flags = [wanted and (x.is_floating_point() or x.is_complex()) for x in carried]
        return flags + super().needs_gradients(tensors[len(carried) :])


class _Context(Protocol):
    """The `ctx` that autograd hands to `_Joined`."""

    count: int
    others: list[tuple[torch.Size, torch.dtype, torch.device]]
    needs_input_grad: tuple[bool, ...]


class _Joined(torch.autograd.Function):
    """Gives new tensors in the promised layouts, whichever way was taken. As in eager, no gradient is absent."""

    @staticmethod
    def forward(
        ctx: _Context, results: Sequence[Layout], shapes: Sequence[Sizes], count: int | None, *tensors: torch.Tensor
    ) -> Tensors:
        ctx.count = count or 0
        ctx.others = [(x.shape, x.dtype, x.device) for x in tensors[ctx.count :]]
        blanks = [
            torch.empty_strided(
                shape, [*map(to_torch, layouts.dense([*map(from_torch, shape)], order))], dtype=dtype, device=device
            )
            for (dtype, device, order), shape in zip(results, shapes, strict=True)
        ]
        return tuple(map(torch.Tensor.copy_, blanks, tensors) if count else blanks)

    @staticmethod
    def backward(ctx: _Context, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        zeros = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if wanted else None
            for (shape, dtype, device), wanted in zip(ctx.others, ctx.needs_input_grad[3 + ctx.count :], strict=True)
        ]
        return None, None, None, *grads[: ctx.count], *zeros
