"""The grad mode and autocast state that each torch call is recorded with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pycompile.graph.switches import Switched

AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """The thread's state that changes what a torch call does, and that a program may switch as it runs."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # by device
    switched: Switched = ()  # of a node. `current` and `apply` leave these alone.

    @classmethod
    def current(cls) -> Modes:
        autocast = tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES)
        return cls(torch.is_grad_enabled(), autocast)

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


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo to do the skipping
