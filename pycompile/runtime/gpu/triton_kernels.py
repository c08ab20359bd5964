"""Compiles and starts generated Triton kernels. Triton itself keeps their machine code on disk."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError
from pycompile.runtime import timing
from pycompile.runtime.cache.store import remembered
from pycompile.runtime.cpu import loader
from pycompile.runtime.gpu import cuda

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

POINTERS = {torch.bool: "*u1", torch.uint8: "*u8", torch.bfloat16: "*bf16"}
POINTERS |= {getattr(torch, f"int{bits}"): f"*i{bits}" for bits in (8, 16, 32, 64)}
POINTERS |= {getattr(torch, f"float{bits}"): f"*fp{bits}" for bits in (16, 32, 64)}
# `debug` keeps assertions. Fused multiply-adds would let two computations of one value disagree.
OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False, "enable_reflect_ftz": False}
INTERPRETED_BLOCK = 1 << 16  # elements. The interpreter's time goes by the number of programs.
NARROW_INDICES = 2**31 - 2**16  # below this, 32 bits hold every index, also in the masked part of the last block


class Blocks(NamedTuple):
    """A launch configuration: the tile that each program computes, and its number of warps."""

    height: int
    width: int
    warps: int


class Variant(NamedTuple):
    """What machine code is specialized on."""

    blocks: Blocks
    is_wide: bool
    aligned: tuple[bool, ...]  # for each address and size, whether it is a multiple of 16


class _Loaded(NamedTuple):
    """A kernel's function, and its machine code for each set of dtypes and each device."""

    function: JITFunction
    compiled: dict[tuple[tuple[torch.dtype, ...], torch.device], dict[Variant, CompiledKernel]]


_loaded: dict[str, _Loaded] = {}  # by name
loader.on_forget.append(_loaded.clear)


def import_triton() -> ModuleType:
    try:
        import triton
    except ImportError as error:
        raise ToolchainError("Triton is not installed. pycompile's `triton` extra brings it") from error
    return triton


class TritonKernel:
    """A generated Triton kernel.

    It is called with its tensors, the largest index, the two extents that programs divide, and then its sizes.
    `example` holds such numbers for the example inputs.
    """

    def __init__(
        self,
        source: str,
        dtypes: Sequence[torch.dtype],
        choices: Sequence[Blocks],
        device: torch.device,
        example: Sequence[int],
    ) -> None:
        self.__name__ = f"triton_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        self.source = source
        self.dtypes = dtypes
        self.choices = choices
        self.device = device
        self.example = example
        self.is_interpreted = import_triton().knobs.runtime.interpret
        if device.type == "cpu" and not self.is_interpreted:
            raise ToolchainError("Triton runs on the CPU only with TRITON_INTERPRET=1")
        if self.__name__ not in _loaded:
            _loaded[self.__name__] = _Loaded(_defined(self.__name__, source), {})
            counters.kernels += 1
        self.function = _loaded[self.__name__].function
        self.compiled = _loaded[self.__name__].compiled.setdefault((tuple(dtypes), device), {})

    def __reduce__(self) -> tuple[type[TritonKernel], tuple[object, ...]]:
        return TritonKernel, (self.source, self.dtypes, self.choices, self.device, self.example)

    def likely_variants(self) -> list[Variant]:
        """Those that the example inputs need."""
        largest, _, _, *sizes = self.example
        aligned = (*[True for _ in self.dtypes], *[size % 16 == 0 for size in sizes])
        return [Variant(blocks, largest >= NARROW_INDICES, aligned) for blocks in self.choices]

    def compile(self, variant: Variant, target: GPUTarget) -> CompiledKernel:
        triton = import_triton()
        names = self.function.arg_names
        values = (None, *self._constants(variant.blocks, variant.is_wide))  # only the interpreter has a fault flag
        constants = dict(zip(names[-len(values) :], values, strict=True))
        types = [POINTERS[dtype] for dtype in self.dtypes]
        types += ["i64"] * (len(variant.aligned) - len(self.dtypes))
        types += ["constexpr"] * len(constants)
        hints = {(at,): [["tt.divisibility", 16]] for at, is_aligned in enumerate(variant.aligned) if is_aligned}
        source = triton.compiler.ASTSource(self.function, dict(zip(names, types, strict=True)), constants, hints)
        return triton.compile(source, target, {"num_warps": variant.blocks.warps, **OPTIONS})

    @staticmethod
    def _constants(blocks: Blocks, is_wide: bool) -> tuple[object, ...]:
        language = import_triton().language
        return blocks.height, blocks.width, language.int64 if is_wide else language.int32

    def __call__(self, *arguments: object) -> None:
        if len(self.choices) > 1:
            self.choices = [self._autotune(arguments)]
        self.launch(self.choices[0], *arguments)

    def _autotune(self, arguments: Sequence[object]) -> Blocks:
        runs = {str(blocks): functools.partial(self.launch, blocks, *arguments) for blocks in self.choices}
        question = self.__name__, self.dtypes, self.example, self.choices
        winner = remembered((question, timing.machine(self.device)), lambda: timing.fastest(runs, self.device))
        return next((blocks for blocks in self.choices if str(blocks) == winner), self.choices[0])

    def launch(self, blocks: Blocks, *arguments: Any) -> None:
        tensors = arguments[: len(self.dtypes)]
        largest, rows, columns, *sizes = arguments[len(self.dtypes) :]
        while self.is_interpreted and rows > 8 * blocks.height and blocks.height * blocks.width < INTERPRETED_BLOCK:
            blocks = blocks._replace(height=2 * blocks.height)
        programs = -(-rows // blocks.height) * -(-columns // blocks.width)
        is_wide = largest >= NARROW_INDICES
        if programs <= 0:
            return
        if self.is_interpreted:
            self._interpret(programs, [*tensors, *sizes], self._constants(blocks, is_wide))
            return
        numbers = [*[tensor.data_ptr() for tensor in tensors], *sizes]
        variant = Variant(blocks, is_wide, tuple([number % 16 == 0 for number in numbers]))
        if variant not in self.compiled:
            self.compiled[variant] = self.compile(variant, cuda.target(self.device))
        cuda.launch(self.compiled[variant], programs, [*numbers, None, None, None, None], self.device)

    def _interpret(self, programs: int, arguments: Sequence[object], constants: Sequence[object]) -> None:
        import numpy  # which the interpreter needs, and nothing else here

        fault = torch.zeros(1, dtype=torch.int32, device="cpu")
        with numpy.errstate(all="ignore"):
            self.function[programs,](*arguments, fault, *constants)
        if fault:
            raise RuntimeError("an index is out of range, or an integer was divided by zero")


def _defined(name: str, source: str) -> JITFunction:
    """The function that the source defines. Triton asks `inspect` for its text, which looks among the cached lines."""
    file = f"/pycompile/{name}.py"
    scope = {"__name__": name}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["kernel"]


def compile_ahead(kernels: Iterable[TritonKernel]) -> None:
    """Compiles, in parallel, the variants that the first call will need."""
    jobs = {
        (id(kernel.compiled), variant): (kernel, variant, cuda.target(kernel.device))
        for kernel in kernels
        if not kernel.is_interpreted
        for variant in kernel.likely_variants()
        if variant not in kernel.compiled
    }

    def compile(job: tuple[TritonKernel, Variant, GPUTarget]) -> None:
        kernel, variant, target = job
        kernel.compiled[variant] = kernel.compile(variant, target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile, jobs.values()))
