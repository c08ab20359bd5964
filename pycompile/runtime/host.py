"""What the processor can do. torch has already looked, and its `ATEN_CPU_CAPABILITY` lowers the answer for us too."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Host(NamedTuple):
    vector_bytes: int
    flags: tuple[str, ...]


_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
HOSTS = {
    "AVX512": Host(64, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")),
    "AVX2": Host(32, _AVX2),
}
PORTABLE = Host(16, ())


def host() -> Host:
    return HOSTS.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)
