"""Gives a plan's Triton kernels their machine code, which the extension then launches without Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch

from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError
from pycompile.runtime import timing
from pycompile.runtime.cache.store import remembered
from pycompile.runtime.cpu import loader
from pycompile.runtime.extension import _C
from pycompile.runtime.gpu import cubins, cuda, triton_kernels
from pycompile.runtime.gpu.cubins import Build, Cubin
from pycompile.runtime.gpu.triton_kernels import TritonKernel, Variant

FEW_PROGRAMS = 8  # for the interpreter

_launchers: dict[TritonKernel, Launcher] = {}
_counted: set[object] = set()
loader.on_forget += [_launchers.clear, _counted.clear]


def _count(kernel: TritonKernel, variant: Variant) -> None:
    """Each variant counts once, however many blocks it is tuned with and devices it runs on."""
    key = kernel.source, kernel.dtypes, kernel.multiples, variant
    counters.kernels += key not in _counted
    _counted.add(key)


@functools.cache
def _loaded(cubin: Cubin, device: torch.device) -> _C.CudaFunction:
    return _C.CudaFunction(device.index, *cubin)


class Launcher(_C.CudaKernel):
    """A kernel in this process. The extension calls `missed` for a variant whose code has not been installed."""

    def __init__(self, kernel: TritonKernel) -> None:
        super().__init__(kernel.multiples, triton_kernels.NARROW_INDICES)
        self.kernel = kernel
        self.choice = 0 if len(kernel.choices) == 1 else None

    def missed(self, is_aligned: bool, is_wide: bool, programs: Sequence[int], arguments: Sequence[int]) -> None:
        """Launches the kernel. `programs` holds their number for each of its blocks."""
        variant = Variant(is_aligned, is_wide)
        if self.choice is None and not (self.kernel.device.type == "cuda" and cuda.is_recording()):
            self.choice = self._autotune(variant, programs, arguments)
        self.launch(self.choice or 0, variant, programs, arguments)

    def launch(self, choice: int, variant: Variant, programs: Sequence[int], arguments: Sequence[int]) -> None:
        raise NotImplementedError

    def _autotune(self, variant: Variant, programs: Sequence[int], arguments: Sequence[int]) -> int:
        kernel = self.kernel
        runs = {
            str(blocks): functools.partial(self.launch, choice, variant, programs, arguments)
            for choice, blocks in enumerate(kernel.choices)
        }
        question = kernel, kernel.dtypes, kernel.example, kernel.choices, timing.machine(kernel.device)
        winner = remembered(question, lambda: timing.fastest(runs, kernel.device))
        return list(runs).index(winner) if winner in runs else 0


class GpuLauncher(Launcher):
    def __init__(self, kernel: TritonKernel) -> None:
        super().__init__(kernel)
        self.functions: dict[Build, _C.CudaFunction] = {}

    def likely_builds(self) -> list[Build]:
        return [Build(self.kernel, blocks, self.kernel.likely) for blocks in self.kernel.choices]

    def launch(self, choice: int, variant: Variant, programs: Sequence[int], arguments: Sequence[int]) -> None:
        build = Build(self.kernel, self.kernel.choices[choice], variant)
        if build not in self.functions:
            _load([(self, build)])
            _count(self.kernel, variant)
        if choice == self.choice:
            self.install(*variant, self.functions[build], choice)
        self.functions[build].launch(programs[choice], arguments)


class InterpretingLauncher(Launcher):
    """Runs a kernel on the CPU, in Triton's interpreter."""

    def __init__(self, kernel: TritonKernel) -> None:
        if not triton_kernels.is_interpreting():
            raise ToolchainError("Triton runs on the CPU only with TRITON_INTERPRET=1")
        super().__init__(kernel)
        self.function = triton_kernels.function_of(kernel)

    def launch(self, choice: int, variant: Variant, programs: Sequence[int], arguments: Sequence[int]) -> None:
        import numpy  # which the interpreter needs, and nothing else here

        kernel = self.kernel
        blocks = (*kernel.choices, *kernel.coarser)
        ladder = [choice, *range(len(kernel.choices), len(blocks))]
        chosen = next((rung for rung in ladder if programs[rung] <= FEW_PROGRAMS), ladder[-1])
        pointers = map(_pointer, arguments, kernel.dtypes)
        sizes = arguments[len(kernel.dtypes) :]
        fault = torch.zeros(1, dtype=torch.int32, device="cpu")
        constants = triton_kernels.constants_for(blocks[chosen], variant)
        with numpy.errstate(all="ignore"):
            self.function[programs[chosen],](*pointers, *sizes, fault, *constants)
        if fault:
            raise RuntimeError("an index is out of range, or an integer was divided by zero")


def _pointer(address: int, dtype: torch.dtype) -> torch.Tensor:
    """The interpreter takes a pointer as a tensor, of which it uses only the address. An empty tensor's is null."""
    if not address:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def _load(wanted: Sequence[tuple[GpuLauncher, Build]]) -> None:
    for (launcher, build), cubin in zip(wanted, cubins.fetch([build for _, build in wanted]), strict=True):
        launcher.functions[build] = _loaded(cubin, build.kernel.device)


def launchers_for(kernels: Sequence[TritonKernel]) -> dict[TritonKernel, Launcher]:
    """Each is ready for the variant that its example needs."""
    found = {kernel: _launchers.get(kernel) for kernel in kernels}
    new = [
        GpuLauncher(kernel) if kernel.device.type == "cuda" else InterpretingLauncher(kernel)
        for kernel, launcher in found.items()
        if launcher is None
    ]
    _load([(x, build) for x in new if isinstance(x, GpuLauncher) for build in x.likely_builds()])
    for kernel in found:
        _count(kernel, kernel.likely)
    made = {launcher.kernel: launcher for launcher in new}
    _launchers.update(made)
    return {kernel: launcher or made[kernel] for kernel, launcher in found.items()}
