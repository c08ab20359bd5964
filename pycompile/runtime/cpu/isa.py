"""The instruction sets, and which one the host has. torch decides that, so `ATEN_CPU_CAPABILITY` lowers it here too."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

import torch

import pycompile._C as _C
from pycompile.options import unknown
from pycompile.records import NamedTuple


class Host(NamedTuple):
    """An instruction set, with the optional features that this processor adds to it."""

    vector_bytes: int
    flags: tuple[str, ...]  # for the C++ compiler
    templates: Path  # the library that `csrc/templates` is built into
    features: tuple[str, ...] = ()  # as torch names them. A micro-kernel's `cpu_feature` is looked up here.
    prefers_library: bool = False  # whether ATen has better instructions for products than the templates

    @property
    def name(self) -> str:
        return "+".join([self.templates.stem.removeprefix("templates_"), *self.features])


def _templates(name: str) -> Path:
    return Path(_C.__file__).with_name(f"templates_{name}.so")


def _present(name: str) -> tuple[str, ...]:
    return tuple(filter(torch.cpu.get_capabilities().get, FEATURES[name]))


FEATURES = {
    "avx512": ("avx512_bf16", "avx512_vnni", "amx_tile"),
    "avx2": ("avx_vnni",),
    "neon": ("dot", "i8mm", "bf16"),
    "portable": (),
}
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
HOSTS = {  # by torch's name for the instruction set
    "AVX512": Host(
        vector_bytes=64,
        flags=(*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        templates=_templates("avx512"),
        features=_present("avx512"),
    ),
    "AVX2": Host(vector_bytes=32, flags=_AVX2_FLAGS, templates=_templates("avx2"), features=_present("avx2")),
}
NEON = Host(vector_bytes=16, flags=(), templates=_templates("neon"), features=_present("neon"))
_GENERIC = Host(vector_bytes=16, flags=(), templates=_templates("portable"), prefers_library=True)
PORTABLE = NEON if os.uname().machine == "aarch64" else _GENERIC  # what every processor of this architecture runs
_other_host: contextvars.ContextVar[Host | None] = contextvars.ContextVar("other_host", default=None)


def host() -> Host:
    return _other_host.get() or HOSTS.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)


@contextlib.contextmanager
def compiling_for(other: Host) -> Iterator[None]:
    """Has this thread compile for another processor. It must not run that code."""
    token = _other_host.set(other)
    try:
        yield
    finally:
        _other_host.reset(token)


def named(name: str) -> Host:
    """The processor of this name, such as "avx512+avx512_bf16", among those that templates are installed for."""
    installed = {x._replace(features=()).name: x for x in (*HOSTS.values(), PORTABLE) if x.templates.exists()}
    base, *features = str(name).split("+")
    if base not in installed:
        raise unknown("target", base, installed)
    for feature in set(features) - set(FEATURES[base]):
        raise unknown(f"feature of {base}", feature, FEATURES[base])
    return installed[base]._replace(features=tuple(x for x in FEATURES[base] if x in features))
