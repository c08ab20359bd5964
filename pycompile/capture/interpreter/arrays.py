"""NumPy's arrays in the trace. One from outside stays itself, and enters the graph as a tensor on its memory."""

from __future__ import annotations

import dataclasses

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.heap import Heap
from pycompile.capture.interpreter.values import TracedArray
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple
from pycompile.tracing.standin import Memory, StandIn


class Mirror(NamedTuple):
    """A copy in place of a view that no tensor can be, such as `a[::-1]`. It serves until either is written."""

    array: TracedArray
    base: Memory
    writes: int  # to the base, when the copy was made


@dataclasses.dataclass(eq=False, repr=False)
class Arrays:
    """Gives the tensors behind arrays."""

    heap: Heap
    mirrors: dict[Memory, Mirror] = dataclasses.field(default_factory=dict)

    def is_array(self, value: object) -> bool:
        """Whether it is an array, or a NumPy scalar that the graph computes. It adds no guard."""
        kind = type(self.heap.real(value))
        return kind is TracedArray or (kind.__module__, kind.__name__) == ("numpy", "ndarray")

    def tensor_of(self, value: object) -> StandIn:
        value = self.heap.realize(value)
        if type(value) is TracedArray:
            if not self._is_current(value.tensor._memory):
                raise Unsupported("an array is written while a reversed or read-only view of it is in use")
            return value.tensor
        if (tensor := self.input_for(value)) is None:
            raise Unsupported("an array is read-only, or has a dtype or strides that no tensor has", "Pass a copy.")
        return tensor

    def input_for(self, array: object) -> StandIn | None:
        """The graph's input for an array from outside, if it can have one."""
        tensor: StandIn | None = self.heap.realize(self.heap.guard_call(queries.array_as_tensor, array))
        return tensor

    def _is_current(self, memory: Memory) -> bool:
        mirror = self.mirrors.get(memory)
        return mirror is None or (mirror.base.writes == mirror.writes and self._is_current(mirror.base))

    def shared_tensor_of(self, value: object) -> StandIn:
        """The tensor of an array that is written, or that torch is given to keep."""
        tensor = self.tensor_of(value)
        if tensor._memory in self.mirrors:
            raise Unsupported("a reversed or read-only view of an array is written, or given to torch", "Copy it.")
        return tensor

    def note_mirror(self, array: TracedArray, base: StandIn) -> None:
        self.mirrors[array.tensor._memory] = Mirror(array, base._memory, base._memory.writes)
