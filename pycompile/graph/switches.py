"""The settings beyond `Modes` that a program may switch as it runs: the current GPU, and the choice of attention.

They only decide which ATen calls a torch call makes, so compiled code never has to switch them. Most belong to the
whole process, so they are touched only where the program itself has switched them, and only for the length of a call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from pycompile.graph.operators import Target, Wrapper

C = torch._C


class Switch(enum.StrEnum):
    GPU = enum.auto()
    FLASH = enum.auto()
    EFFICIENT = enum.auto()
    MATH = enum.auto()
    CUDNN = enum.auto()
    OVERRIDEABLE = enum.auto()
    PRIORITY = enum.auto()  # among those kernels
    NARROW_MATH = enum.auto()  # whether the math kernel may compute in 16 bits


Switched: TypeAlias = tuple[tuple[Switch, object], ...]  # those that differ from what the frame was called with

# Getters and setters. This one for the GPU makes no context on a device that has none.
ACCESSORS: dict[Switch, tuple[Callable[[], object], Callable[..., object]]] = {
    Switch.GPU: (getattr(C, "_cuda_getDevice", torch.cuda.current_device), torch.cuda._maybe_exchange_device),
    Switch.FLASH: (C._get_flash_sdp_enabled, C._set_sdp_use_flash),
    Switch.EFFICIENT: (C._get_mem_efficient_sdp_enabled, C._set_sdp_use_mem_efficient),
    Switch.MATH: (C._get_math_sdp_enabled, C._set_sdp_use_math),
    Switch.CUDNN: (C._get_cudnn_sdp_enabled, C._set_sdp_use_cudnn),
    Switch.OVERRIDEABLE: (C._get_overrideable_sdp_enabled, C._set_sdp_use_overrideable),
    Switch.PRIORITY: (C._get_sdp_priority_order, C._set_sdp_priority_order),
    Switch.NARROW_MATH: (C._get_math_sdp_allow_fp16_bf16_reduction, C._set_math_sdp_allow_fp16_bf16_reduction),
}


def switched_to(values: Switched) -> contextlib.AbstractContextManager[None]:
    return _switched_to(values) if values else contextlib.nullcontext()


@contextlib.contextmanager
def _switched_to(values: Switched) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for switch, value in values:
            get, put = ACCESSORS[switch]
            restore.callback(put, get())
            put(value)
        yield


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class UnderSwitches(Wrapper):
    """Calls a function with some switches changed."""

    values: Switched

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with switched_to(self.values):
            return self.op(*args, **kwargs)


def under_switches(function: Target, values: Switched) -> Target:
    return UnderSwitches(function, values) if values else function
