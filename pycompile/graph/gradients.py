"""The calls that stand for a backward inside a graph, for the making of a new leaf, and for `zero_grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from pycompile.graph.operators import Kind, Operator

Tensors = Sequence[torch.Tensor]


def _is_traced() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def run_engine(
    roots: Iterable[torch.Tensor],
    seeds: Iterable[torch.Tensor],
    targets: Iterable[torch.Tensor],
    retain_graph: bool = True,
    create_graph: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """A gradient or None for each target. `torch.autograd.grad` would import sympy to check the shapes."""
    with torch.autograd.set_multithreading_enabled(False) if _is_traced() else contextlib.nullcontext():
        return torch.autograd.Variable._execution_engine.run_backward(
            tuple(roots),
            tuple(seeds),
            keep_graph=retain_graph,
            create_graph=create_graph,
            inputs=tuple(targets),
            allow_unreachable=True,
            accumulate_grad=False,
        )


class Gradients(Operator):
    """Runs autograd's engine, and gives a gradient or None for each target. Capture does the rest of a backward.

    Each of `replaced` is a tensor, and the gradient that flows on from it in place of its own.
    """

    name = "gradients"
    kind = Kind.FUNCTION
    has_effect = True  # it frees saved tensors

    def __call__(
        self,
        roots: Tensors,
        seeds: Tensors,
        targets: Tensors,
        retain_graph: bool,
        create_graph: bool,
        replaced: Sequence[Tensors] = (),
    ) -> tuple[torch.Tensor | None, ...]:
        with contextlib.ExitStack() as stack:
            if not _is_traced():
                stack.enter_context(_unhooked(targets))
            for tensor, gradient in replaced:
                stack.enter_context(tensor.register_hook(lambda _, gradient=gradient: gradient))
            return run_engine(roots, seeds, targets, retain_graph, create_graph)

    def __reduce__(self) -> str:
        return self.name


@contextlib.contextmanager
def _unhooked(tensors: Tensors) -> Iterator[None]:
    """Keeps the engine from calling the tensors' hooks, which have been traced into the graph."""
    tables = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    try:
        for hooks, _ in tables:
            hooks.clear()
        yield
    finally:
        for hooks, entries in tables:
            hooks.update(entries)


class SetRequiresGrad(Operator):
    """`requires_grad_` on a tensor that the graph has computed. The flags of its inputs are never changed by it."""

    name = "set_requires_grad"
    kind = Kind.FUNCTION
    has_effect = True

    def __call__(self, tensor: torch.Tensor, flag: bool) -> None:
        tensor.requires_grad_(flag)

    def __reduce__(self) -> str:
        return self.name


class DropGradients(Operator):
    """Sets the `.grad` of some inputs to None, once other tensors have been computed."""

    name = "drop_gradients"
    kind = Kind.FUNCTION
    has_effect = True

    def __call__(self, owners: Tensors, after: Tensors) -> None:
        for owner in owners:
            object.__setattr__(owner, "grad", None)

    def __reduce__(self) -> str:
        return self.name


drop_gradients = DropGradients()
gradients = Gradients()
set_requires_grad = SetRequiresGrad()


def copy_with_strides(gradient: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
