"""Gives a place in autograd to the results that have no compiled backward. `autograd/histories.py` finds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch

from pycompile.recipes import storable


class _Context(Protocol):
    error: str | None


class DeadHistory(torch.autograd.Function):
    """Stands for nodes that lead to no leaf outside the graph, or that raise as their saved tensors are gone."""

    @staticmethod
    def forward(ctx: _Context, anchor: torch.Tensor, tensor: torch.Tensor, error: str | None) -> torch.Tensor:
        ctx.error = error
        return tensor.detach()

    @staticmethod
    def backward(ctx: _Context, *gradients: torch.Tensor) -> tuple[None, None, None]:
        if ctx.error:
            raise RuntimeError(ctx.error)
        return None, None, None


@storable
def with_dead_history(error: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
    def attach(tensor: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            return DeadHistory.apply(torch.empty(0, device="cpu", requires_grad=True), tensor.detach(), error)

    return attach


def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()
