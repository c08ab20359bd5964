"""A plan: what a graph becomes. The extension runs it over two files of registers, integers and Python objects.

A step is `(kind, slots, extra)`. A layout is the registers of a tensor's sizes and then of its strides.

| kind     | slots                           | extra                   | effect                                      |
|----------|---------------------------------|-------------------------|---------------------------------------------|
| compute  |                                 | a size program          | integer arithmetic                          |
| unbox    | integer, object                 |                         | reads an `int`                              |
| box      | object, integer                 |                         | makes an `int`                              |
| address  | integer, tensor                 |                         | reads a tensor's address                    |
| reserve  | address, size                   |                         | checks out the arena                        |
| allocate | tensor, dtype, device           | layout                  | a tensor with storage of its own            |
| wrap     | tensor, dtype, address          | layout                  | a tensor over arena memory                  |
| view     | tensor, base, offset            | layout                  | a view                                      |
| expect   | tensor, dtype, operands...      | layout                  | checks a call's result, and mends its strides |
| call     | result, function, arguments...  |                         | a Python call                               |
| run      | amount of work                  | launches                | kernels, in one parallel region             |
| release  | objects...                      |                         | drops references                            |

Each operand of `expect` is a tensor and the number of bytes that it spans. A result that lies there is copied.

A launch says whether it waits for those before it, and gives the registers of its function and of its arguments, and
its label for the profiler.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.graph.ir import is_sequence
from pycompile.recipes import storable
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.cpu.loader import function_address, load_kernels
from pycompile.runtime.extension import _C, device_code, dtype_code

CODES: dict[type, Callable[[Any], int]] = {int: int, torch.dtype: dtype_code, torch.device: device_code}
FAULT_ADDRESS, THREAD_COUNT = 0, 1  # integer registers that the extension fills in


class Hole(NamedTuple):
    """Where an argument of a call comes from the plan."""

    position: int


class CallTemplate:
    """A function whose constant arguments are filled in."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def __call__(self, *values: Any) -> Any:
        args = [_filled(item, values) for item in self.args]
        kwargs = {name: _filled(item, values) for name, item in self.kwargs.items()}
        return self.function(*args, **kwargs)


def _filled(argument: Any, values: Sequence[object]) -> object:
    """The argument with values in its holes.

    As a closure that calls itself, this would be a cycle, and hold the call's tensors until the collector runs.
    """
    if type(argument) is Hole:
        return values[argument.position]
    if is_sequence(argument):
        return [_filled(item, values) for item in argument]
    return argument


class Plan(NamedTuple):
    integers: list[int]
    objects: list[Any]  # the first are the inputs
    input_count: int
    steps: list[tuple[str, list[Any], list[Any]]]
    outputs: list[int]
    kernels: dict[str, int]  # for each source, the integer register that holds its address
    templates: dict[str, int]  # the same, by name

    def describe(self) -> str:
        lines = []
        for kind, slots, extra in self.steps:
            if kind == "run":
                lines += [kind, *[f"  {'then' if waits else 'with'} {label}" for waits, _, _, label in extra]]
                continue
            if kind == "call":
                extra = [getattr(self.objects[slots[1]], "__name__", self.objects[slots[1]])]
            lines.append(f"{kind:9}{slots} {extra or ''}")
        return "\n".join([*lines, f"return   {self.outputs}"])


@storable
def load_plan(plan: Plan, label: str, prelude: str, consuming: bool) -> Callable[..., Any]:
    integers = list(plan.integers)
    for body, address in load_kernels(plan.kernels, prelude).items():
        integers[plan.kernels[body]] = address
    for name, register in plan.templates.items():
        integers[register] = function_address(ctypes.CDLL(str(host().templates)), name)
    steps = [(kind, [CODES[type(slot)](slot) for slot in slots], extra) for kind, slots, extra in plan.steps]
    run = _C.load_plan(integers, plan.objects, plan.input_count, steps, plan.outputs, label, consuming)
    return functools.partial(run)  # which, unlike a builtin function, can hold a recipe


def itself_if_unshared(tensor: Any) -> Any:
    """Memory that may be overwritten: the tensor's own, if the plan holds the only way to reach it."""
    storage = tensor.untyped_storage()
    # The references are the plan's and this frame's, and the owners of the storage are the tensor and `storage`.
    is_alone = (
        sys.getrefcount(tensor) <= 3 and tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
    )
    is_whole = storage.nbytes() == tensor.nbytes and storage.resizable()
    return tensor if is_alone and is_whole else torch.empty_like(tensor)
