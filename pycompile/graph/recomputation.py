"""Activation checkpointing of a graph that runs as torch calls. torch's own `checkpoint` would import Dynamo."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from pycompile.graph.modes import Modes
from pycompile.graph.randomness import RandomState

DIFFERENT_TENSORS = "a checkpointed function saved other tensors when the backward ran it again"


def run_checkpointed(
    body: Callable[..., Sequence[object]],
    gpus: Sequence[torch.device],
    arguments: Sequence[torch.Tensor],
    others: Sequence[object],
) -> tuple[object, ...]:
    """Gives `body(*arguments, *others)`, and drops what autograd saves in it until the backward asks for that.

    As in eager, `arguments` are saved tensors, which hooks see and whose versions are checked. `others` are just held.
    """
    is_traced = torch._C._len_torch_dispatch_stack() or not all(isinstance(x, torch.Tensor) for x in arguments)
    if is_traced:  # by a backend, which would not see the generators restored
        return tuple(body(*arguments, *others))
    recomputation = _Recomputation(
        body,
        _Save.apply(torch.empty(0, requires_grad=True), *arguments),
        others,
        Modes.current(),
        gpus,
        RandomState(gpus),
    )
    with saved_tensors_hooks(recomputation.pack, recomputation.unpack):
        return tuple(body(*arguments, *others))


class _Save(torch.autograd.Function):
    """Gives an empty tensor whose `grad_fn` has saved the tensors. `anchor` requires gradients, so there is one."""

    @staticmethod
    def forward(ctx: FunctionCtx, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)


@dataclasses.dataclass(eq=False, repr=False)
class _Slot:
    """What autograd holds in place of a saved tensor."""

    shape: torch.Size
    dtype: torch.dtype
    tensor: torch.Tensor | None = None  # from the second pass until its use


class _AllRecomputed(Exception):
    """Ends the second pass at the last tensor that the first one saved."""


@dataclasses.dataclass(eq=False, repr=False)
class _Recomputation:
    """One call of a checkpointed body, with all that is needed to repeat it."""

    body: Callable[..., Sequence[object]]
    saved_arguments: torch.Tensor
    others: Sequence[object]
    modes: Modes
    gpus: Sequence[torch.device]
    random_state: RandomState
    slots: list[weakref.ref[_Slot]] = dataclasses.field(default_factory=list)  # each dies with its autograd node

    def pack(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(tensor.shape, tensor.dtype)
        self.slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: _Slot) -> torch.Tensor:
        if slot.tensor is None:
            self._run_again()
        tensor = slot.tensor
        assert tensor is not None
        slot.tensor = None
        return tensor

    def _run_again(self) -> None:
        pending = self.slots[::-1]

        def fill(tensor: torch.Tensor) -> None:
            if slot := pending.pop()():
                if (slot.shape, slot.dtype) != (tensor.shape, tensor.dtype):
                    raise CheckpointError(DIFFERENT_TENSORS)
                slot.tensor = tensor.detach()
            if not pending:
                raise _AllRecomputed

        saver = self.saved_arguments.grad_fn
        assert isinstance(saver, BackwardCFunction)
        arguments = saver.saved_tensors
        present = RandomState(self.gpus)
        try:
            with Modes.restored(), saved_tensors_hooks(fill, _never_unpacked), contextlib.suppress(_AllRecomputed):
                self.modes.apply()
                self.random_state.restore()
                self.body(*arguments, *self.others)
        finally:
            present.restore()
        if pending:
            raise CheckpointError(DIFFERENT_TENSORS)


def _never_unpacked(packed: None) -> torch.Tensor:
    raise AssertionError("nothing is differentiated through a checkpoint's second pass")
