"""Compiles and starts generated Triton kernels. Triton itself keeps their machine code on disk."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError
from pycompile.runtime import timing
from pycompile.runtime.cache.store import remembered
from pycompile.runtime.cpu.loader import loaded
from pycompile.runtime.gpu import cuda

POINTERS = {torch.bool: "*u1", torch.uint8: "*u8", torch.bfloat16: "*bf16"}
POINTERS |= {getattr(torch, f"int{bits}"): f"*i{bits}" for bits in (8, 16, 32, 64)}
POINTERS |= {getattr(torch, f"float{bits}"): f"*fp{bits}" for bits in (16, 32, 64)}
# `debug` keeps assertions. Fused multiply-adds would let two computations of one value disagree.
OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False, "enable_reflect_ftz": False}
INTERPRETED_BLOCK = 1 << 16  # elements. The interpreter's time goes by the number of programs.
NARROW_INDICES = 2**31 - 2**16  # below this, 32 bits hold every index, also in the masked part of the last block


class Blocks(NamedTuple):
    height: int
    width: int
    warps: int


class Variant(NamedTuple):
    """What machine code is specialized on."""

    blocks: Blocks
    is_wide: bool
    aligned: tuple[bool, ...]  # for each address and size, whether it is a multiple of 16


def import_triton() -> Any:
    try:
        import triton
    except ImportError as error:
        raise ToolchainError("Triton is not installed. pycompile's `triton` extra brings it") from error
    return triton


class TritonKernel:
    """Called with its tensors, the largest index, the extents that programs divide, and then its sizes."""

    def __init__(
        self,
        source: str,
        dtypes: Sequence[torch.dtype],
        choices: Sequence[Blocks],
        device: torch.device,
        example: Sequence[int],
    ) -> None:
        self.__name__ = f"triton_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        self.dtypes, self.choices, self.device, self.example = dtypes, choices, device, example
        self.source = source
        self.is_interpreted = import_triton().knobs.runtime.interpret
        if device.type == "cpu" and not self.is_interpreted:
            raise ToolchainError("Triton runs on the CPU only with TRITON_INTERPRET=1")
        if self.__name__ not in loaded:
            loaded[self.__name__] = _defined(self.__name__, source), {}
            counters.kernels += 1
        self.function, compiled = loaded[self.__name__]
        self.compiled: dict[Variant, Any] = compiled.setdefault((tuple(dtypes), device), {})

    def __reduce__(self) -> tuple[Any, ...]:
        return TritonKernel, (self.source, self.dtypes, self.choices, self.device, self.example)

    def likely_variants(self) -> list[Variant]:
        aligned = (*[True] * len(self.dtypes), *[size % 16 == 0 for size in self.example[3:]])
        return [Variant(blocks, self.example[0] >= NARROW_INDICES, aligned) for blocks in self.choices]

    def compile(self, variant: Variant, target: Any) -> Any:
        triton, names = import_triton(), self.function.arg_names
        types = [
            *map(POINTERS.get, self.dtypes),
            *["i64"] * (len(variant.aligned) - len(self.dtypes)),
            *["constexpr"] * 4,
        ]
        constants = dict(zip(names[-4:], (None, *self._constants(variant.blocks, variant.is_wide)), strict=True))
        hints = {(at,): [["tt.divisibility", 16]] for at, is_aligned in enumerate(variant.aligned) if is_aligned}
        source = triton.compiler.ASTSource(self.function, dict(zip(names, types, strict=True)), constants, hints)
        return triton.compile(source, target, {"num_warps": variant.blocks.warps, **OPTIONS})

    @staticmethod
    def _constants(blocks: Blocks, is_wide: bool) -> tuple[Any, ...]:
        language = import_triton().language
        return blocks.height, blocks.width, language.int64 if is_wide else language.int32

    def __call__(self, *arguments: Any) -> None:
        if len(self.choices) > 1:
            self.choices = [self._race(arguments)]
        self.launch(self.choices[0], *arguments)

    def _race(self, arguments: Sequence[Any]) -> Blocks:
        runs = {str(blocks): functools.partial(self.launch, blocks, *arguments) for blocks in self.choices}
        question = self.__name__, self.dtypes, self.example, self.choices
        winner = remembered((question, timing.machine(self.device)), lambda: timing.fastest(runs, self.device))
        return next((blocks for blocks in self.choices if str(blocks) == winner), self.choices[0])

    def launch(self, blocks: Blocks, *arguments: Any) -> None:
        tensors, (largest, rows, columns, *sizes) = arguments[: len(self.dtypes)], arguments[len(self.dtypes) :]
        while self.is_interpreted and rows > 8 * blocks.height and blocks.height * blocks.width < INTERPRETED_BLOCK:
            blocks = blocks._replace(height=2 * blocks.height)
        programs, is_wide = -(-rows // blocks.height) * -(-columns // blocks.width), largest >= NARROW_INDICES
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

    def _interpret(self, programs: int, arguments: Sequence[Any], constants: Sequence[Any]) -> None:
        import numpy  # which the interpreter needs, and nothing else here

        fault = torch.zeros(1, dtype=torch.int32, device="cpu")
        with numpy.errstate(all="ignore"):
            self.function[programs,](*arguments, fault, *constants)
        if fault:
            raise RuntimeError("an index is out of range, or an integer was divided by zero")


def _defined(name: str, source: str) -> Any:
    """Triton asks `inspect` for a kernel's source, which finds it among the cached lines."""
    file, scope = f"/pycompile/{name}.py", {"__name__": name}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["kernel"]


def compile_ahead(kernels: Iterable[TritonKernel]) -> None:
    """The variants that the first call will need, side by side."""
    jobs = {
        (id(kernel.compiled), variant): (kernel, variant, cuda.target(kernel.device))
        for kernel in kernels
        if not kernel.is_interpreted
        for variant in kernel.likely_variants()
        if variant not in kernel.compiled
    }

    def compile(job: tuple[TritonKernel, Variant, Any]) -> None:
        kernel, variant, target = job
        kernel.compiled[variant] = kernel.compile(variant, target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile, jobs.values()))
