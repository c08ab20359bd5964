"""The launch of a user's own Triton kernel, as a node's target.

A graph does not hold the kernel. The guards find it as eager would, and pass it in as a *handle*, an integer input. So
a stored graph needs nothing of the user's code, and the kernel's own object compiles, tunes and starts it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch

from pycompile.graph.operators import Kind, Operator
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size
from pycompile.symbolic.real import from_bits

if TYPE_CHECKING:
    from triton.runtime import KernelInterface

Grid = Sequence[int]

MAX_REPEATS = 64  # for one launch. Each set of sizes and floats has its own.

_handled: dict[int, object] = {}  # they are kept for good, since a backward may need one at any time


def handle_of(value: object) -> int:
    _handled[id(value)] = value
    return id(value)


def _as_tuple(items: list[object]) -> tuple[object, ...]:
    """A plan gives a tuple that holds sizes as a list."""
    return tuple([_as_tuple(item) if isinstance(item, list) else item for item in items])


class _Repeat(NamedTuple):
    """The machine code and the grid of an earlier launch, and the kernel's parameters but for the tensors."""

    start: Callable[..., object]
    parameters: Sequence[object]


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class Launch(Operator):
    """Starts a kernel. It takes the kernel's handle, a grid for each of the `choices`, and the kernel's arguments."""

    name: str
    keywords: tuple[str, ...]  # the names of the last arguments
    written: tuple[int, ...]  # the positions of the tensors that it may write to
    handles: tuple[int, ...]  # those of Triton's own objects, such as dtypes
    tuned: tuple[str, ...]  # the parameters that an autotuner sets, if the grid depends on them
    choices: tuple[tuple[object, ...], ...]  # their possible values
    device: torch.device
    tensors: tuple[tuple[int, int], ...]  # the position of each, and its place among the kernel's parameters
    has_heuristics: bool  # which may look at anything
    bits: tuple[int, ...] = ()  # the positions of floats that are given as their bits

    kind = Kind.FUNCTION

    def __post_init__(self) -> None:
        self.earlier: dict[Hashable, _Repeat] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"earlier": {}}

    def __call__(self, handle: int, grids: Sequence[Grid], *arguments: object) -> None:
        values = [_as_tuple(x) if type(x) is list else x for x in arguments]
        # Triton chooses its machine code by the numbers, and by whether each address is a multiple of 16.
        key: list[object] = [*[x.hex() if type(x) is float else x for x in values], handle, *map(tuple, grids)]
        for position, _ in self.tensors:
            key[position] = cast(torch.Tensor, values[position]).data_ptr() % 16
        # It launches on the current device. For the CPU, in its interpreter, -1 changes nothing.
        previous = torch.cuda._exchange_device(-1 if self.device.index is None else self.device.index)
        try:
            if repeat := self.earlier.get(tuple(key)):
                repeat.start(*self._with_tensors(repeat.parameters, values))
            elif repeat := self._run(cast("KernelInterface", _handled[handle]), grids, values):
                if len(self.earlier) >= MAX_REPEATS:
                    self.earlier.clear()
                self.earlier[tuple(key)] = repeat
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def _with_tensors(self, parameters: Iterable[object], values: Sequence[object]) -> list[object]:
        result = list(parameters)
        for position, place in self.tensors:
            result[place] = values[position]
        return result

    def _run(self, kernel: KernelInterface, grids: Sequence[Grid], values: list[object]) -> _Repeat | None:
        """Launches as eager does. It gives a quicker way to do so again, if there is one."""
        for position in self.handles:
            values[position] = _handled[cast(int, values[position])]
        for position in self.bits:
            values[position] = from_bits(cast(int, values[position]))
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        parameters: dict[str, object] = {}

        def grid(chosen: Mapping[str, object]) -> Grid:
            parameters.update(chosen)  # an autotuner's last launch is the real one
            return tuple(grids[self.choices.index(tuple([chosen[name] for name in self.tuned]))])

        compiled = kernel.run(*values[:count], grid=grid, warmup=False, **keywords)
        if compiled is None or self.has_heuristics:  # the interpreter compiles nothing
            return None
        start = compiled[(*grid(parameters), 1, 1)[:3]]
        return _Repeat(start, self._with_tensors(parameters.values(), [None] * len(values)))


class Pointer(NamedTuple):
    """A tensor among a kernel's arguments."""

    position: int
    memory: int  # which of the launch's memories it is a view of


# How the operands of a `FunctionalLaunch` give a tensor's place in memory: its shape, its strides and its offset.
Placement = tuple[Sequence[Size], Sequence[Size], Size]
RealPlacement = tuple[Sequence[int], Sequence[int], int]  # once the sizes are known


@dataclasses.dataclass(eq=False, repr=False)
class FunctionalLaunch(Operator):
    """A launch that gives the new values of the memories that it writes, and leaves its operands as they are.

    A kernel sees addresses, so it gets whole memories, laid out as in eager, and its tensors are views of those.
    The operands are the memories, their placements, those of the pointers, and then the operands of `launch`, with
    None for the tensors. A memory is None if it is uninitialized.
    """

    launch: Launch
    pointers: Sequence[Pointer]
    dtypes: Sequence[torch.dtype]  # of the memories
    written: Sequence[int]  # which of them
    in_place: Sequence[int] = ()  # those of these that are inputs which a back end may overwrite

    kind = Kind.LAUNCH

    def __post_init__(self) -> None:
        self.name = self.launch.name

    @property
    def has_effect(self) -> bool:
        return not self.written  # it can only be there to print or to assert

    def __call__(
        self,
        memories: Sequence[torch.Tensor | None],
        layouts: Sequence[RealPlacement],
        views: Sequence[RealPlacement],
        handle: int,
        grids: Sequence[Grid],
        *arguments: object,
    ) -> list[torch.Tensor]:
        bases = []
        for number, (memory, (shape, strides, _)) in enumerate(zip(memories, layouts, strict=True)):
            if memory is None or number in self.written or memory.stride() != tuple(strides):
                memory = self._laid_out(memory, shape, strides, self.dtypes[number])
            bases.append(memory)
        values = list(arguments)
        for (position, number), (shape, strides, offset) in zip(self.pointers, views, strict=True):
            values[position] = bases[number].as_strided(shape, strides, bases[number].storage_offset() + offset)
        self.launch(handle, grids, *values)
        return [bases[number] for number in self.written]

    def _laid_out(self, values: torch.Tensor | None, shape: Grid, strides: Grid, dtype: torch.dtype) -> torch.Tensor:
        result = torch.empty_strided(shape, strides, dtype=dtype, device=self.launch.device)
        if values is not None:
            distinct = tuple(slice(None if step else 1) for step in strides)
            result[distinct] = values[distinct]
        return result
