"""Rolls back a plan's writes in place when it fails, so that eager can run in its place from the same state."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from pycompile.errors import FinalFailure
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, Symbol, evaluate

NOT_WRITTEN = -1  # in place of a start, until the plan has reached the write


class LoggedWrite(NamedTuple):
    """Where the undo log holds one write. It consists of blocks, each of which is a strided view of the input."""

    target: int  # among the plan's inputs
    old_values: int  # among the log's tensors, with the dimensions that count blocks first
    starts: int  # among the log's tensors: the offset of each block in the input,
    first_start: Size  # from this element on
    strides: tuple[Size, ...]  # within a block


@dataclasses.dataclass(eq=False, repr=False)
class Undoable:
    """A plan whose further inputs are its undo log, in which it saves what it is about to overwrite."""

    allocate: Callable[..., Sequence[torch.Tensor]]  # gives the log, from the plan's own inputs
    run: Callable[..., Sequence[object]]
    writes: Sequence[LoggedWrite]
    starts: Sequence[int]  # the log's tensors that hold starts
    symbols: Mapping[Symbol, int]  # the positions of the size inputs

    def __call__(self, *inputs: torch.Tensor | int) -> Sequence[object]:
        log = self.allocate(*inputs)
        for position in self.starts:
            log[position].fill_(NOT_WRITTEN)
        try:
            return self.run(*inputs, *log)
        except FinalFailure:  # eager will not run
            raise
        except Exception:
            sizes = {symbol: int(inputs[position]) for symbol, position in self.symbols.items()}
            for write in reversed(self.writes):
                target = inputs[write.target]
                assert isinstance(target, torch.Tensor)
                _undo(write, target, log, sizes)
            raise


def _undo(write: LoggedWrite, target: torch.Tensor, log: Sequence[torch.Tensor], sizes: Mapping[Symbol, int]) -> None:
    old_values = log[write.old_values]
    leading = old_values.ndim - len(write.strides)
    blocks, block = old_values.shape[:leading], old_values.shape[leading:]
    offsets = log[write.starts].narrow(0, evaluate(write.first_start, sizes), math.prod(blocks)).view(blocks)
    if old_values.numel() == 0 or bool((offsets == NOT_WRITTEN).any()):
        return
    for size, step in zip(block, write.strides, strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size, device=target.device) * evaluate(step, sizes)
    span = 1 + sum((size - 1) * step for size, step in zip(target.shape, target.stride(), strict=True))
    with torch.inference_mode():  # `.data` has a version counter of its own
        target.data.as_strided((span,), (1,)).index_put_((offsets.flatten(),), old_values.flatten())
