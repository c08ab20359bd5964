"""Torch calls that are like an earlier one. Without gradients, they need not be run to know what they give."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch

from pycompile.graph import TensorMeta
from pycompile.graph.modes import DispatchMode
from pycompile.graph.operators import Operator
from pycompile.records import NamedTuple
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer, outline_of

Function = Callable[..., object]
# These give their operand if its metadata shows that there is nothing to do.
CONVERSIONS = (torch.Tensor.to, torch.Tensor.float, torch.Tensor.contiguous, torch.nn.functional.dropout)


class _Known(NamedTuple):
    function: Function  # kept alive, as its id is in the key
    meta: TensorMeta | None  # None if the call gives its operand
    is_view: bool = False


class _GivesView(DispatchMode):
    """Answers a call with a view whose metadata is known."""

    meta: TensorMeta

    def __torch_dispatch__(
        self, func: object, types: object, args: Sequence[StandIn] = (), kwargs: object = None
    ) -> StandIn:
        return StandIn(self.meta, args[0]._memory)

    def view(self, tensor: StandIn, meta: TensorMeta) -> StandIn:
        """Autograd gives it its base and version counter, which is all that a view made without gradients has."""
        self.meta = meta
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return cast(StandIn, aten.alias.default(tensor))
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class KnownCalls:
    """The results of the calls that have only given a new tensor on the CPU, their operand or a view of it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, _Known] = {}
        self._views = _GivesView()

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
        if known.meta is None:
            return operands[0]
        return self._views.view(operands[0], known.meta) if known.is_view else StandIn(known.meta)

    def learn(
        self, key: Hashable | None, function: Function, operands: Sequence[StandIn], tracer: Tracer, result: object
    ) -> None:
        if key is None or type(result) is not StandIn or not tracer.has_only_computed or not result.is_cpu:
            return
        if len(operands) == 1 and result is operands[0] and function in CONVERSIONS:
            self._results[key] = _Known(function, None)
        if result._node is not None or result._memory.is_absent or result._constant is not None:
            return
        if result._memory.base is result and result._base is None and not result.requires_grad:
            self._results[key] = _Known(function, result._meta)
        elif len(operands) == 1 and _is_plain_view(result, operands[0]):
            self._results[key] = _Known(function, result._meta, is_view=True)


def _is_plain_view(view: StandIn, tensor: StandIn) -> bool:
    """Not one that is detached, nor one as another dtype, whose alignment is guarded for each input."""
    shares = view._memory is tensor._memory and view._base is (tensor if tensor._base is None else tensor._base)
    return shares and view._meta.dtype == tensor._meta.dtype == tensor._memory.layout.dtype
