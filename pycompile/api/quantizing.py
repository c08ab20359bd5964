"""`quantize`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch

from pycompile.api.modules import is_compiled
from pycompile.options import PRECISIONS

NAMES_SHOWN = 4  # for each reason that layers are left

Model = TypeVar("Model", bound=torch.nn.Module)


def _some(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def quantize(model: Model, precision: str, *, skip: str | Iterable[str] | None = None) -> Model:
    """Replaces the model's float weights with "int8" or "int4" ones, in place, and returns it.

    `skip` names modules to leave, with all that is inside them: a name's last parts are enough, and `*` is a wildcard.
    """
    from pycompile.quantization import conversion

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, and was given a {type(model).__name__}")
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; the precisions are {', '.join(map(repr, PRECISIONS))}")
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("skip takes the names of modules, as `named_modules()` gives them")
    with torch.inference_mode(False), torch.no_grad():
        ties, left = conversion.plan(model, precision, patterns, is_compiled)
        if left:
            lines = "".join(f"\n  {_some(names)}: {reason}" for reason, names in left.items())
            warnings.warn(f"quantize leaves these layers as they are:{lines}", stacklevel=2)
        conversion.convert(model, ties, precision)
    return model
