"""Loads and starts generated Triton kernels."""

from __future__ import annotations

import hashlib
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch

from pycompile.diagnostics.stats import counters
from pycompile.runtime.kernel_cache import cache_directory, loaded


class TritonKernel:
    def __init__(self, source: str) -> None:
        self.__name__ = f"triton_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        if self.__name__ not in loaded:
            path = cache_directory() / "kernels" / f"{self.__name__}.py"  # Triton reads a kernel's source from its file
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, encoding="utf-8", delete=False) as file:
                file.write(source)
            loaded[self.__name__] = runpy.run_path(str(Path(file.name).replace(path)))["kernel"]
            counters.kernels += 1
        self.function = loaded[self.__name__]

    def __call__(self, programs: int, *arguments: Any) -> None:
        fault = torch.zeros(1, dtype=torch.int32, device="cpu")
        self.function[programs,](fault, *arguments)
        if fault:
            raise RuntimeError("an index is out of range, or an integer was divided by zero")
