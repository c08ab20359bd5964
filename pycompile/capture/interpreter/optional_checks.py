"""What the graph must check of its optional blocks, and the gradients that eager lacks where it has skipped them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from pycompile.capture.interpreter.recorder import Recorder
from pycompile.graph import Node, nodes_in
from pycompile.graph.assumptions import add_checks
from pycompile.graph.gradients import gradients
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import Condition
from pycompile.tracing.standin import StandIn


@dataclasses.dataclass(eq=False, repr=False)
class OptionalBlocks:
    """Those that a trace has run so far."""

    recorder: Recorder
    is_in_block: bool = False
    checks: list[StandIn] = dataclasses.field(default_factory=list)  # each must be true
    users: dict[Node | None, list[StandIn]] = dataclasses.field(default_factory=dict)  # as the flags of blocks
    nodes: set[Node] = dataclasses.field(default_factory=set)
    at_risk: set[Node | None] = dataclasses.field(default_factory=set)  # of a gradient that is not zeros but NaN
    gated: list[Node] = dataclasses.field(default_factory=list)  # inputs
    flags_at: int = 0  # the output that tells which of those eager has used

    def note_gradients(
        self, tensors: Sequence[StandIn], flag: StandIn, nodes: Sequence[Node], at_risk: set[Node]
    ) -> None:
        """Notes the older tensors to which a block gives gradients."""
        self.nodes.update(nodes)
        self.at_risk.update(at_risk)
        for tensor in tensors:
            self.users.setdefault(tensor._node, []).append(flag)

    def finish(self) -> None:
        """A block without rows gives gradients of zeros, where eager may give none.

        An input that only one block uses, such as an expert's weight, loses them again behind the graph. For any other
        tensor, the graph checks that eager has run one of the blocks that use it, or all if it is at risk.
        """
        graph, call = self.recorder.graph, functools.partial(self.recorder.call, kwargs={})
        if not (self.checks or self.users):
            return
        elsewhere = {x for node in graph.nodes if node not in self.nodes for x in node.operands}
        elsewhere.update(nodes_in(graph.outputs))
        is_backward_outside = all(node.target is not gradients for node in graph.nodes)
        flags = []
        for node, users in self.users.items():
            tensor = self.recorder.stand_ins[node]
            is_own_input = node is not None and node.target is None and not (node in elsewhere or tensor._memory.writes)
            if node and is_own_input and is_backward_outside and len(users) == 1 and self._is_plain(tensor):
                self.gated.append(node)
                flags.append(users[0])
            else:
                self.checks.append(call(torch.all if node in self.at_risk else torch.any, (self._stacked(users),)))
        if self.checks:
            failures = call(torch.sum, (call(torch.logical_not, (self._stacked(self.checks),)),))
            self.recorder.scope.assume(Condition(from_torch(call(torch.Tensor.item, (failures,))), "=="))
            add_checks(graph)
        if flags:
            self.flags_at = len(graph.outputs)
            graph.outputs.append(self._stacked(flags)._node)

    def _is_plain(self, tensor: StandIn) -> bool:
        return self.recorder.inputs.source_of(tensor) is not None and not self.recorder.inputs.changes_flag(tensor)

    def _stacked(self, flags: Sequence[StandIn]) -> StandIn:
        on_cpu = [self.recorder.call(torch.Tensor.cpu, (flag,), {}) for flag in flags]
        stacked: StandIn = self.recorder.call(torch.stack, (on_cpu,), {})
        return stacked
