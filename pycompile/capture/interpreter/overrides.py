"""The state behind `__torch_function__`: the stack of modes, what is switched off, and the instances of subclasses.

Tracing itself runs with every override off, so this is all that the traced program sees of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pycompile.capture.guards import queries
from pycompile.capture.guards.checks import GuardKind
from pycompile.capture.guards.sources import SourceKind
from pycompile.capture.interpreter.heap import Effect, Heap
from pycompile.errors import EagerByDesign
from pycompile.records import NamedTuple
from pycompile.tracing.standin import StandIn

C: Any = torch._C


class Enabled(NamedTuple):
    """Whose `__torch_function__` a torch call goes to."""

    subclasses: bool
    modes: bool


class Overrides:
    """One trace's view of that state.

    An instance of a subclass is a real object of its class, which holds the Python attributes. Its tensor is a
    stand-in that is kept here.
    """

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._real_state = C._get_torch_function_state()
        self._enabled_at_entry = self._enabled = Enabled(*queries.enabled_overrides())
        self._modes_at_entry: list[object] = []
        self.modes: list[object] = []  # the innermost last
        self._tensors: dict[int, tuple[torch.Tensor, StandIn]] = {}  # by the instance's id
        self._instances: dict[int, torch.Tensor] = {}  # by the stand-in's id

    def read_modes(self) -> None:
        """Takes over the modes that the frame is called under."""
        count = self._heap.guard_call(torch._C._len_torch_function_stack)
        self._heap.require_equal(count)
        self._modes_at_entry = [self._heap.guard_call(torch._C._get_function_stack_at, at) for at in range(count.value)]
        self.modes = list(self._modes_at_entry)

    @property
    def enabled(self) -> Enabled:
        guards = self._heap.guards
        source = guards.source(SourceKind.CALL, operand=queries.enabled_overrides)
        guards.add(GuardKind.EQUALS, source, operand=tuple(self._enabled_at_entry))
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: Enabled) -> None:
        self._enabled = enabled

    @property
    def has_mode(self) -> bool:
        """Whether a torch call goes to a mode."""
        return bool(self.modes) and self.enabled.modes

    @property
    def began_with_modes(self) -> bool:
        return bool(self._modes_at_entry)

    @property
    def has_other_modes(self) -> bool:
        """Whether the stack is no longer the one that the frame began with."""
        return [*map(id, self.modes)] != [*map(id, self._modes_at_entry)]

    @contextlib.contextmanager
    def with_modes(self, modes: list[object]) -> Iterator[None]:
        before, self.modes = self.modes, modes
        try:
            yield
        finally:
            self.modes = before

    @contextlib.contextmanager
    def as_at_entry(self) -> Iterator[None]:
        """Really turns the overrides on again, for a native call of the user's code."""
        with torch._C.DisableTorchFunction():
            C._set_torch_function_state(self._real_state)
            yield

    def lasting_effects(self) -> list[Effect]:
        if not self.has_other_modes:
            return []
        pops = [Effect(torch._C._pop_torch_function_stack, ()) for _ in self._modes_at_entry]
        return [*pops, *[Effect(torch._C._push_on_torch_function_stack, (mode,)) for mode in self.modes]]

    def attach(self, instance: torch.Tensor, tensor: StandIn) -> torch.Tensor:
        self._tensors[id(instance)] = instance, tensor
        self._instances[id(tensor)] = instance
        return instance

    def has_tensor(self, instance: object) -> bool:
        return id(instance) in self._tensors

    def tensor_of(self, instance: torch.Tensor) -> StandIn:
        """The stand-in of an instance that holds its own data. For one from outside, the graph takes a plain view."""
        if id(instance) not in self._tensors:
            if not queries.is_dense(instance):
                self._heap.require_equal(self._heap.guard_call(queries.is_dense, instance))
                raise EagerByDesign(f"a {type(instance).__name__} that is not dense and in memory")
            self.attach(instance, self._heap.realize(self._heap.guard_call(queries.plain_view, instance)))
        return self._tensors[id(instance)][1]

    def instance_or_same(self, value: object) -> object:
        """A torch call may give back the very tensor that it was given."""
        return self._instances.get(id(value), value)
