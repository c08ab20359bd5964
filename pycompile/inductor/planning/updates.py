"""Plans the commit of the new values of inputs: copies, and version bumps for those that kernels have written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from pycompile.graph.convention import Tracking
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.planning.buffers import Buffers
from pycompile.prims.core import DTYPES
from pycompile.records import NamedTuple
from pycompile.runtime.frozen import forget_prepared
from pycompile.runtime.plan.steps import BumpVersions, CallTorch, Constant, CopyInto, ForbidRetry, Value, View


class Update(NamedTuple):
    """The new value of an input, in terms of buffers."""

    target: Buffer
    value: Strided
    tracking: Tracking | None  # None if the plan only stores it, and leaves autograd to its caller


def updates_of(program: Program) -> list[Update]:
    committed = [(output, x.position, x.tracking) for output, x in enumerate(program.updates)]
    updates = []
    for output, position, tracking in (*committed, *[(*places, None) for places in program.stores.items()]):
        target, value = program.inputs[position], program.outputs[output]
        assert isinstance(target, Buffer) and isinstance(value, Strided)
        assert tracking is not Tracking.HISTORY, "a plan cannot give a tensor a history"
        updates.append(Update(target, value, tracking))
    return updates


def overwrite_candidates(updates: Sequence[Update]) -> dict[Buffer, Buffer]:
    """The new values that are laid out like their inputs, and so might be computed straight into them."""
    return {
        value.buffer: target for target, value, _ in updates if value.buffer is not target and value.meta == target.meta
    }


class Commit:
    """Emits the steps that commit a plan's updates. Kernels must have been given the inputs that they write to."""

    def __init__(self, buffers: Buffers, updates: Sequence[Update]) -> None:
        self.buffers = buffers
        self.builder = buffers.builder
        self.updates = updates
        self.has_begun = False

    def begin(self) -> None:
        """Before a write that steps may follow which can run out of memory. It is noted even if one of them does."""
        self.has_begun = True
        self.builder.emit(ForbidRetry())
        self._note_writes()

    def finish(self) -> None:
        """The plan's last steps. All their operands are made first, so that nothing fails between two copies."""
        groups: defaultdict[object, list[CopyInto]] = defaultdict(list)
        for update in self.updates:
            if not self._is_in_place(update):
                groups[_group_of(update)].append(CopyInto(self._receiver(update), self.buffers.view(update.value)))
        for copies in groups.values():
            if len(copies) == 1:
                self.builder.emit(copies[0])
            else:
                self._call(torch._foreach_copy_, [x.target for x in copies], [x.source for x in copies])
        if not self.has_begun:
            self._note_writes()

    def _is_in_place(self, update: Update) -> bool:
        tensors = self.buffers.tensors
        return tensors.get(update.value.buffer) == tensors[update.target] and update.value.meta == update.target.meta

    def _receiver(self, update: Update) -> Value:
        """The input or, if its version must not move, an alias with a version counter of its own."""
        tensor = self.buffers.tensor(update.target)
        if update.tracking is Tracking.VERSION:
            return tensor
        alias = self.builder.new_value()
        self.builder.emit(View(alias, tensor, self.builder.size(0), self.builder.layout(update.target.meta)))
        return alias

    def _note_writes(self) -> None:
        tensors = self.buffers.tensors
        tracked = [x for x in self.updates if x.tracking is Tracking.VERSION and self._is_in_place(x)]
        if tracked:
            self.builder.emit(BumpVersions(tuple(tensors[x.target] for x in tracked)))
        if untracked := [tensors[x.target] for x in self.updates if x.tracking is Tracking.NONE]:
            self._call(forget_prepared, untracked)

    def _call(self, function: object, *lists: Iterable[Value]) -> None:
        self.builder.emit(CallTorch(self.builder.new_value(), Constant(function), tuple(map(tuple, lists))))


def _group_of(update: Update) -> object:
    """Equal for copies that a GPU can make in one launch."""
    meta = update.target.meta
    is_regular = layout.is_dense(meta.shape, meta.strides) and update.value.meta.strides == meta.strides
    return (
        (meta.device, meta.dtype)
        if meta.device.type != "cpu" and meta.dtype in DTYPES and is_regular
        else update.target
    )
