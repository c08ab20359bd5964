"""The C++ extension, attached to the torch that this process has loaded."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path

import torch

import pycompile._C as _C
from pycompile import versions

__all__ = ["_C", "device_code", "device_of", "dtype_code"]

if complaint := versions.python_complaint():
    raise ImportError(complaint)
if complaint := versions.torch_complaint(torch.__version__):
    warnings.warn(f"{complaint}. `python -m pycompile check` tries it out.", stacklevel=1)
_bindings = next(path for path in (Path(torch.__file__).parent / "lib").iterdir() if path.stem == "libtorch_python")
_C.attach(str(_bindings), torch.ones(1, device="cpu"))


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    return _C.describe(torch.empty(0, dtype=dtype, device="cpu"))[0]


@functools.cache
def device_code(device: torch.device) -> int:
    """The device's type and index in one number, as the extension knows it."""
    return _C.describe(torch.empty(0, device=device))[1]


@functools.cache
def device_of(code: int) -> torch.device:
    """The inverse of `device_code`."""
    return _C.empty_on(code).device
