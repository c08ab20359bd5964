"""Branches and loops that sizes which depend on data decide, and whose results may have such sizes too.

A plan cannot hold these, so each is one call, which runs its bodies of torch calls with eager's kernels.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, cast

import torch

from pycompile.graph.custom_operators import call_in_block
from pycompile.graph.ir import Graph, HigherOrderOperator, is_custom_operator
from pycompile.graph.modes import Modes
from pycompile.graph.operators import Kind, Operator
from pycompile.graph.straight_line import as_function
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, Symbol, evaluate
from pycompile.symbolic.scope import RELATIONS


class Result(NamedTuple):
    """A contiguous tensor that a block gives."""

    shape: tuple[Size | None, ...]  # None where only the call reveals the size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclasses.dataclass(eq=False, repr=False)
class Block(HigherOrderOperator):
    """Its operands are what decides, then tensors, and then the values of `symbols`. Each body takes them all.

    A call is functional: the new values of the operands that the bodies write follow its results.
    """

    roles: ClassVar[tuple[str, ...]]  # of the bodies
    bodies: Sequence[Graph]
    symbols: Sequence[Symbol]
    results: Sequence[Result]
    written: Mapping[int, bool]  # operands, and whether each gets a history by that
    modes: Modes  # of all its calls
    kind = Kind.CUSTOM  # since a body may call such an operator
    has_effect = True

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return dict(zip(self.roles, self.bodies, strict=True))

    def __call__(self, *operands: object) -> list[torch.Tensor]:
        return self.outputs(self.own_operands(operands))

    def outputs(self, operands: Sequence[object]) -> list[torch.Tensor]:
        with Modes.restored():
            self.modes.apply()
            return [*self.run(operands), *[cast(torch.Tensor, operands[at]) for at in self.written]]

    def own_operands(self, operands: Sequence[object]) -> list[object]:
        """Those on which `run` leaves no trace."""
        detached = [x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in operands]
        return [cast(torch.Tensor, x).clone() if at in self.written else x for at, x in enumerate(detached)]

    def run(self, operands: Sequence[object]) -> Sequence[torch.Tensor]:
        """Does what eager does: it writes in place, and autograd follows. The caller sets the modes."""
        raise NotImplementedError

    def sizes(self, operands: Sequence[object]) -> dict[Symbol, int]:
        return dict(zip(self.symbols[::-1], cast("Sequence[int]", operands[::-1]), strict=False))

    @functools.cached_property
    def _functions(self) -> list[Callable[..., Sequence[torch.Tensor]]]:
        copies = [Graph.of(body.inputs, body.nodes, body.outputs) for body in self.bodies]
        for node in (node for body in copies for node in body.nodes):
            if node.target is not None and is_custom_operator(node.target):
                node.target = functools.partial(call_in_block, node.target)
        return cast("list[Callable[..., Sequence[torch.Tensor]]]", [*map(as_function, copies)])


@dataclasses.dataclass(eq=False, repr=False)
class Fork(Block):
    """Runs one of two bodies, by how its first operand, a size or a tensor of one element, compares with zero."""

    relation: str
    name = "fork"
    roles = ("if_true", "if_false")

    def run(self, operands: Sequence[object]) -> Sequence[torch.Tensor]:
        return self._functions[not RELATIONS[self.relation](cast(int, operands[0]), 0)](*operands)


@dataclasses.dataclass(eq=False, repr=False)
class ForEach(Block):
    """Runs its body as often as its first operand says, and stacks the results.

    In place of that operand the body gets the trip's number, and one row of each of the next `scanned` operands.
    """

    scanned: int
    name = "for_each"
    roles = ("trip",)

    def run(self, operands: Sequence[object]) -> Sequence[torch.Tensor]:
        count, shared = cast(int, operands[0]), operands[1 + self.scanned :]
        rows = zip(range(count), *cast("Sequence[torch.Tensor]", operands[1 : 1 + self.scanned]), strict=True)
        trips = (self._functions[0](*row, *shared) for row in rows)
        if any(x.requires_grad for x in self.results) and count:
            return [torch.stack(pieces) for pieces in zip(*trips, strict=True)]
        # Each piece is copied while it is in the cache, and its memory serves the next trip.
        sizes = self.sizes(operands)
        stacks = [
            torch.empty([evaluate(cast(Size, size), sizes) for size in x.shape], dtype=x.dtype, device=x.device)
            for x in self.results
        ]
        for position, pieces in enumerate(trips):
            for stack, piece in zip(stacks, pieces, strict=True):
                stack[position] = piece
        return stacks


@dataclasses.dataclass(eq=False, repr=False)
class BlockBackward(Operator):
    """Runs a block again under autograd, and gives the gradients of the operands that are `wanted`."""

    block: Block
    wanted: Sequence[int]
    name = "block_backward"
    kind = Kind.FUNCTION

    def __call__(self, grads: Sequence[torch.Tensor | None], *operands: object) -> list[torch.Tensor]:
        own = self.block.own_operands(operands)
        for at in self.wanted:
            own[at] = cast(torch.Tensor, own[at]).detach().requires_grad_()
        leaves = [cast(torch.Tensor, own[at]) for at in self.wanted]
        pairs = [(x, grad) for x, grad in zip(self.block.outputs(own), grads, strict=True) if grad is not None]
        results, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
        return [x.clone(memory_format=torch.contiguous_format) for x in found]
