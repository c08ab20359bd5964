"""Verifies an installation. Each check imports what it needs, since that may be the very thing that is broken."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import subprocess
from collections.abc import Callable

from pycompile import versions
from pycompile.errors import ToolchainError
from pycompile.records import NamedTuple


def _unless(complaint: str | None, finding: str) -> str:
    if complaint:
        raise ToolchainError(complaint)
    return finding


def _torch() -> str:
    import torch

    return str(torch.__version__)


def _extension() -> str:
    import pycompile.runtime.extension  # noqa: F401

    return importlib.metadata.version("pycompile")


def _compiler() -> str:
    from pycompile.runtime.cpu import toolchain

    toolchain.build_libraries(["int answer() { return 42; }"])
    command = [*toolchain.find_compiler(), "--version"]
    return subprocess.run(command, capture_output=True, errors="replace", check=True).stdout.partition("\n")[0]


def _openmp() -> str:
    import torch

    from pycompile.runtime.extension import _C

    return _unless(None if _C.has_openmp() else "torch has no OpenMP runtime", f"{torch.get_num_threads()} threads")


def _vectors() -> str:
    import torch

    from pycompile.runtime.cpu.isa import host

    return f"{8 * host().vector_bytes} bits ({torch.backends.cpu.get_cpu_capability()})"


def _cache() -> str:
    from pycompile.runtime.cache import store

    store.limit()
    return _unless(store.permission_problem() or store.obstacle(), str(store.directory()))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _triton() -> str:
    if importlib.util.find_spec("triton") is None:
        return _unless("it is not installed" if _has_gpu() else None, "not installed, and needed only for a GPU")
    return importlib.metadata.version("triton")


def _gpu() -> str:
    import torch

    return f"{torch.cuda.get_device_name()}: {_training('cuda')}" if _has_gpu() else "none"


def _training(device: str = "cpu") -> str:
    import torch

    from pycompile import api
    from pycompile.diagnostics.comparison import difference

    layers = torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96), torch.nn.Linear(96, 8)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(40, 64, device=device)
    api.reset()
    losses = [function(x).square().mean() for function in (api.compile(model, fullgraph=True), model)]
    got, want = [(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses]
    complaint = difference(got, want)
    is_compiled = api.stats().kernels and not api.stats().eager_frames
    return _unless(complaint or (None if is_compiled else "it ran in eager"), "forward and backward agree with eager")


class Check(NamedTuple):
    run: Callable[[], str]
    remedy: str
    is_vital: bool = True


CHECKS = {
    "Python": Check(lambda: _unless(versions.python_complaint(), platform.python_version()), "Use such a Python."),
    "torch": Check(_torch, "Install it: pip install torch"),
    "torch release": Check(
        lambda: _unless(versions.torch_complaint(_torch()), "tested"), "If anything fails, install one of those.", False
    ),
    "pycompile": Check(_extension, "Install pycompile again, with this Python."),
    "C++ compiler": Check(_compiler, "Install g++ or clang++, or name a working one in CXX."),
    "OpenMP": Check(_openmp, "Kernels will use one thread. torch's official builds have one.", False),
    "vectors": Check(_vectors, "Unset ATEN_CPU_CAPABILITY, or install pycompile again."),
    "cache": Check(_cache, "Set PYCOMPILE_CACHE_DIR to a folder of your own, or each process compiles anew.", False),
    "CPU": Check(_training, "Mend any failure above. Otherwise, PYCOMPILE_LOG=failures shows the cause."),
    "Triton": Check(_triton, "Install pycompile's `triton` extra."),
    "GPU": Check(_gpu, "It takes an NVIDIA GPU from Turing on, and Triton. PYCOMPILE_LOG=failures shows the cause."),
}


def run() -> int:
    failures = 0
    for name, check in CHECKS.items():
        try:
            print(f"ok       {name:15}{check.run()}", flush=True)
        except Exception as error:
            print(f"{'FAILED' if check.is_vital else 'warning':9}{name:15}{error}\n{'':24}{check.remedy}", flush=True)
            failures += check.is_vital
    return int(failures > 0)
