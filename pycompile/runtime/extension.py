"""The C++ extension, attached to the torch that this process has loaded."""

from __future__ import annotations

import functools
from pathlib import Path

import torch

import pycompile._C as _C

__all__ = ["_C", "device_code", "dtype_code"]

_C.attach(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_python.*"))))

# Before torch 2.14 the extension relies on how a tensor object is laid out, which torch does not promise.
_probe = torch.ones(2, device="cpu")
if _C.describe(_probe)[2] != _probe.data_ptr():
    raise ImportError(f"pycompile cannot read the tensors of torch {torch.__version__}")


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    return _C.describe(torch.empty(0, dtype=dtype, device="cpu"))[0]


@functools.cache
def device_code(device: torch.device) -> int:
    return _C.describe(torch.empty(0, device=device))[1]
