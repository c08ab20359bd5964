"""What the processor can do. torch has already looked, and its `ATEN_CPU_CAPABILITY` lowers the answer for us too."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

import pycompile._C as _C


class Host(NamedTuple):
    vector_bytes: int
    flags: tuple[str, ...]
    templates: Path  # the library that `csrc/templates` is built into
    has_bf16_dot: bool = False
    has_amx: bool = False


def _templates(name: str) -> Path:
    return Path(_C.__file__).with_name(f"templates_{name}.so")


_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
HOSTS = {
    "AVX512": Host(
        64,
        (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        _templates("avx512"),
        torch.cpu._is_avx512_bf16_supported(),
        torch.cpu._is_amx_tile_supported(),
    ),
    "AVX2": Host(32, _AVX2, _templates("avx2")),
}
PORTABLE = Host(16, (), _templates("portable"))


def host() -> Host:
    return HOSTS.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)
