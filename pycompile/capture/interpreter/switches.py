"""The trace's view of torch's switches. As with the heap, a read adds a guard and a write goes to an overlay."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.heap import Effect, Heap
from pycompile.errors import Unsupported
from pycompile.graph.switches import ACCESSORS, Switch, Switched, under_switches


class Switches:
    """What the traced code has switched. Nothing is really switched, except around the calls that it makes."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._initial: dict[Switch, object] = {}
        self._changed: dict[Switch, object] = {}

    @property
    def changed(self) -> Switched:
        return tuple(sorted(self._changed.items())) if self._changed else ()

    def read(self, switch: Switch) -> object:
        if switch not in self._initial:
            self._initial[switch] = self._guard(switch)
        return self._changed.get(switch, self._initial[switch])

    def write(self, switch: Switch, value: object) -> None:
        self.read(switch)
        self._changed[switch] = value
        if value == self._initial[switch]:
            del self._changed[switch]

    def _guard(self, switch: Switch) -> object:
        if switch is Switch.GPU and not torch.cuda.is_available():
            raise Unsupported("there is no GPU")
        if switch is Switch.PRIORITY:
            self.heap.once(queries.settle_attention_priority, ())
        state = self.heap.guard_call(ACCESSORS[switch][0])
        self.heap.require_equal(state)
        return tuple(state.value) if isinstance(state.value, list) else state.value

    def around(self, function: Callable[..., object]) -> Callable[..., object]:
        """A function to call for real, which sees the switches as the traced code has left them."""
        return under_switches(function, self.changed)

    def lasting_effects(self) -> list[Effect]:
        return [Effect(ACCESSORS[switch][1], (value,)) for switch, value in self.changed]
