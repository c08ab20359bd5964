"""DTensor's conversions, which are recorded whole. Their handlers are registered once the program has imported it."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from pycompile.capture.interpreter.numbers import constant_fold
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import PLACEMENTS
from pycompile.capture.pytorch import subclasses
from pycompile.capture.registry import handler
from pycompile.graph.wrappers import WithConstants

CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")


def _convert(function: Any, t: Trace, tensor: object, /, *args: object, **kwargs: object) -> object:
    constants = subclasses.real_data(t, args), subclasses.real_data(t, kwargs)
    tensor = subclasses.operand(t, tensor)
    assert isinstance(tensor, torch.Tensor)
    t.wrappers.specialize(tensor.shape, tensor.stride())  # its rules for sharding need numbers
    return t.wrappers.call(WithConstants(function, *constants), (tensor,), {})


@functools.cache
def _register() -> None:
    module = sys.modules["torch.distributed.tensor"]
    for function in (getattr(module.DTensor, name) for name in CONVERSIONS):
        handler(function)(functools.partial(_convert, function))
    for cls in (getattr(module, name) for name in PLACEMENTS):
        handler(cls)(functools.partial(lambda cls, t, /, *args, **kwargs: constant_fold(t, cls, *args, **kwargs), cls))


def register_if_imported() -> None:
    if "torch.distributed.tensor" in sys.modules:
        _register()
