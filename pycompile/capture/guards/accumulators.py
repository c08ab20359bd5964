"""What guards ask about autograd's graph outside a frame, before a backward may run inside the frame's graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node as GradFn


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def thawed(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Has the tensors require gradients for a while."""
    frozen = [tensor for tensor in tensors if not tensor.requires_grad]
    try:
        for tensor in frozen:
            tensor.requires_grad_(True)
        yield
    finally:
        for tensor in frozen:
            tensor.requires_grad_(False)


class _Probe(torch.autograd.Function):
    """A node whose edges lead to the accumulators of its arguments, which no attribute of a tensor gives."""

    @staticmethod
    def forward(ctx: FunctionCtx, *leaves: torch.Tensor) -> torch.Tensor:
        return leaves[0].detach()


def _accumulators(leaves: Sequence[torch.Tensor]) -> list[GradFn]:
    probe = _Probe.apply(*leaves)  # in torch 2.11, its `grad_fn` does not outlive it
    return [node for node, _ in probe.grad_fn.next_functions]


def _notes(node: GradFn) -> dict[object, object]:
    return cast("dict[object, object]", node.metadata)  # torch's stub has it as a method


def _has_hooks(node: GradFn) -> bool:
    """A hook's handle is the only way to the others. Those in C++, such as DDP's, cannot be seen."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref() or ()) + len(before.hooks_dict_ref() or ()) > 2


def accumulate_plainly(*leaves: torch.Tensor) -> bool:
    """Whether the nodes that add to the `.grad` of these leaves do nothing else.

    Such a node lives only while something holds it, so one with hooks is one that outlasts our own reference.
    """
    with torch._C.DisableTorchFunction(), torch.enable_grad(), thawed(leaves):
        nodes = _accumulators(leaves)
        if None in nodes or any([leaf.grad_dtype is not leaf.dtype for leaf in leaves]):
            return False
        mark = object()
        while nodes:
            _notes(nodes.pop())[mark] = True
        held = [node for node in _accumulators(leaves) if _notes(node).pop(mark, False)]
    is_distributed = held and torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (is_distributed or any(map(_has_hooks, held)))


def leads_to_targets(target_count: int, *tensors: torch.Tensor) -> bool:
    """Whether any of the tensors has been computed from one of the first `target_count` of them."""
    pending = [node for tensor in tensors if (node := tensor.grad_fn) is not None]
    if not pending:
        return False
    targets = tensors[:target_count]
    leaves = {id(target) for target in targets}
    edges = {(target.grad_fn, target.output_nr) for target in targets}
    seen = set(pending)
    while pending:
        for node, number in pending.pop().next_functions:
            if node is None:
                continue
            if (node, number) in edges or id(getattr(node, "variable", None)) in leaves:
                return True
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return False
