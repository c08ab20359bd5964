"""Torch calls that are like an earlier one. Without gradients, they need not be run to know what they give."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from pycompile.graph import TensorMeta
from pycompile.graph.operators import Operator
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer, outline_of

Function = Callable[..., object]
# These give their operand if its metadata shows that there is nothing to do.
CONVERSIONS = (torch.Tensor.to, torch.Tensor.float, torch.Tensor.contiguous, torch.nn.functional.dropout)


class KnownCalls:
    """The results of the calls that have done nothing but give one new tensor on the CPU, or their operand."""

    def __init__(self) -> None:
        self._results: dict[
            Hashable, tuple[Function, TensorMeta | None]
        ] = {}  # with the function, whose id is in the key

    @staticmethod
    def key_of(
        function: Function, args: Sequence[object], kwargs: dict[str, object], flags: list[bool]
    ) -> Hashable | None:
        """None if the call must be run: autograd and autocast keep notes of their own.

        `flags` says which operands require gradients, which some composites go by in any mode.
        """
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or isinstance(function, Operator):
            return None
        outline = outline_of(function, args, kwargs) if flags else None
        return outline and (outline, *flags)

    def result(self, key: Hashable | None, operands: Sequence[StandIn]) -> StandIn | None:
        if (known := self._results.get(key)) is None:
            return None
        return StandIn(known[1]) if known[1] else operands[0]

    def learn(
        self, key: Hashable | None, function: Function, operands: Sequence[StandIn], tracer: Tracer, result: object
    ) -> None:
        if key is None or type(result) is not StandIn or not tracer.has_only_computed or not result.is_cpu:
            return
        if len(operands) == 1 and result is operands[0] and function in CONVERSIONS:
            self._results[key] = function, None
        is_new = result._node is None and result._memory.base is result and result._base is None
        if is_new and not (result.requires_grad or result._memory.is_absent or result._constant is not None):
            self._results[key] = function, result._meta
