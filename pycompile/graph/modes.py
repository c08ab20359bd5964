"""The grad mode and autocast state that each torch call is recorded with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pycompile.graph.switches import Switched
from pycompile.records import NamedTuple, Record

AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """The thread's state that changes what a torch call does, and that a program may switch as it runs."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # by device
    switched: Switched = ()  # of a node. `current` and `apply` leave these alone.

    @classmethod
    def current(cls) -> Modes:
        enabled = map(torch.is_autocast_enabled, AUTOCAST_DEVICES)
        return _shared(torch.is_grad_enabled(), *enabled, *map(torch.get_autocast_dtype, AUTOCAST_DEVICES))

    @property
    def casts(self) -> bool:
        return any(enabled for enabled, _ in self.autocast)

    def apply(self) -> None:
        torch._C._set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    @classmethod
    @contextlib.contextmanager
    def restored(cls) -> Iterator[None]:
        before = cls.current()
        try:
            yield
        finally:
            before.apply()
            if not before.casts:
                torch.clear_autocast_cache()


@functools.cache
def _shared(grad: bool, on_cpu: bool, on_gpu: bool, cpu_dtype: torch.dtype, gpu_dtype: torch.dtype) -> Modes:
    """One object for all the nodes with these modes, which is then stored and compared once."""
    return Modes(grad, ((on_cpu, cpu_dtype), (on_gpu, gpu_dtype)))


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo to do the skipping


class WithoutOverrides(Record):
    """A function of ours whose torch calls no `__torch_function__` sees, as they are not the program's."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        vars(self)["__name__"] = getattr(self.function, "__name__", "call")  # which a guard's source is known by

    def __call__(self, *args: object) -> Any:
        with torch._C.DisableTorchFunction():
            return self.function(*args)
