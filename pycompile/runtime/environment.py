"""What stored code depends on and guards do not check: the software, and the processor."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import sys

import torch

from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import Host


def software() -> dict[str, str]:
    """Under the names that messages use. A bundle's manifest has these keys, so none may change its meaning."""
    return {
        "pycompile": store.source_digest()[:16],
        "torch": f"{torch.__version__} ({torch.version.git_version})",
        "Python": platform.python_version() + " -O" * sys.flags.optimize,
        "machine": platform.machine(),
        "C library": " ".join(platform.libc_ver()),
        **{name: os.environ.get(name) or "unset" for name in ("PYCOMPILE_TARGET", "TRITON_INTERPRET")},
    }


@functools.cache
def templates_digest(isa: Host) -> str:
    """Of an instruction set's templates, whose table of micro-kernels stored plans refer to by row."""
    return hashlib.sha256(isa.templates.read_bytes()).hexdigest()[:16]


def environment_digest(isa: Host) -> str:
    return store.digest(software(), isa.vector_bytes, isa.flags, isa.features, templates_digest(isa))
