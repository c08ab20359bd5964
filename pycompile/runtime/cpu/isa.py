"""The instruction sets, and which one the host has. torch decides that, so `ATEN_CPU_CAPABILITY` lowers it here too."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import torch

import pycompile._C as _C


class Host(NamedTuple):
    """An instruction set, with the optional features that this processor adds to it."""

    vector_bytes: int
    flags: tuple[str, ...]  # for the C++ compiler
    templates: Path  # the library that `csrc/templates` is built into
    features: tuple[str, ...] = ()  # as torch names them. A micro-kernel's `cpu_feature` is looked up here.
    prefers_library: bool = False  # whether ATen has better instructions for products than the templates


def _templates(name: str) -> Path:
    return Path(_C.__file__).with_name(f"templates_{name}.so")


def _present(*features: str) -> tuple[str, ...]:
    return tuple(filter(torch.cpu.get_capabilities().get, features))


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
HOSTS = {  # by torch's name for the instruction set
    "AVX512": Host(
        vector_bytes=64,
        flags=(*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        templates=_templates("avx512"),
        features=_present("avx512_bf16", "avx512_vnni", "amx_tile"),
    ),
    "AVX2": Host(vector_bytes=32, flags=_AVX2_FLAGS, templates=_templates("avx2"), features=_present("avx_vnni")),
}
NEON = Host(vector_bytes=16, flags=(), templates=_templates("neon"), features=_present("dot", "i8mm", "bf16"))
_GENERIC = Host(vector_bytes=16, flags=(), templates=_templates("portable"), prefers_library=True)
PORTABLE = NEON if os.uname().machine == "aarch64" else _GENERIC  # what every processor of this architecture runs


def host() -> Host:
    return HOSTS.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)
