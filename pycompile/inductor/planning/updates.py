"""Plans the commit of the new values of inputs: copies, and version bumps for those that kernels have written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pycompile.graph.convention import Tracking
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.planning.buffers import Buffers
from pycompile.runtime.frozen import forget_prepared
from pycompile.runtime.plan.steps import BumpVersions, CallTorch, Constant, CopyInto, Value, View


class Update(NamedTuple):
    """An `InputUpdate` in terms of buffers."""

    target: Buffer
    value: Strided
    moves_version: bool


def updates_of(program: Program) -> list[Update]:
    updates = []
    for (position, tracking), value in zip(program.updates, program.outputs, strict=False):
        target = program.inputs[position]
        assert isinstance(target, Buffer) and isinstance(value, Strided)
        assert tracking is not Tracking.HISTORY, "a plan cannot give a tensor a history"
        updates.append(Update(target, value, tracking is Tracking.VERSION))
    return updates


def overwrite_candidates(updates: Sequence[Update]) -> dict[Buffer, Buffer]:
    """The new values that are laid out like their inputs, and so might be computed straight into them."""
    return {
        value.buffer: target for target, value, _ in updates if value.buffer is not target and value.meta == target.meta
    }


def plan_commit(buffers: Buffers, updates: Sequence[Update]) -> None:
    """Emits the last steps of a plan. All their operands are made first, so that nothing fails between two copies."""
    builder = buffers.builder
    copies: list[CopyInto] = []
    written_in_place: list[Value] = []
    untracked: list[Value] = []
    for update in updates:
        target = buffers.tensor(update.target)
        is_in_place = buffers.tensors.get(update.value.buffer) == target and update.value.meta == update.target.meta
        if not is_in_place:
            receiver = target if update.moves_version else _untracked_alias(buffers, update.target)
            copies.append(CopyInto(receiver, buffers.view(update.value)))
        elif update.moves_version:
            written_in_place.append(target)
        if not update.moves_version:
            untracked.append(target)

    for copy in copies:
        builder.emit(copy)
    if written_in_place:
        builder.emit(BumpVersions(tuple(written_in_place)))
    if untracked:
        builder.emit(CallTorch(builder.new_value(), Constant(forget_prepared), (tuple(untracked),), ()))


def _untracked_alias(buffers: Buffers, buffer: Buffer) -> Value:
    """A tensor for all of the buffer, with a version counter of its own."""
    builder = buffers.builder
    alias = builder.new_value()
    builder.emit(View(alias, buffers.tensor(buffer), builder.size(0), builder.layout(buffer.meta)))
    return alias
