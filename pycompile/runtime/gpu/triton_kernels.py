"""Generated Triton kernels as data, and the calls of Triton's compiler. Importing this does not import Triton."""

from __future__ import annotations

import hashlib
import linecache
from types import ModuleType
from typing import TYPE_CHECKING, cast

import torch

from pycompile.errors import ToolchainError
from pycompile.records import NamedTuple, Record

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

POINTERS = {torch.bool: "*u1", torch.uint8: "*u8", torch.bfloat16: "*bf16"}
POINTERS |= {getattr(torch, f"int{bits}"): f"*i{bits}" for bits in (8, 16, 32, 64)}
POINTERS |= {getattr(torch, f"float{bits}"): f"*fp{bits}" for bits in (16, 32, 64)}
# `debug` keeps assertions. Fused multiply-adds would let two computations of one value disagree.
OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False, "enable_reflect_ftz": False}
NARROW_INDICES = 2**31 - 2**16  # below this, 32 bits hold every index, also in the masked part of the last block
MAX_ARGUMENTS = 508  # addresses and sizes: with the few that Triton adds, they fit CUDA's 4 KB
WARP_SIZE = 32
# The kilobytes of shared memory that a program may have, by architecture. All others have 99.
SHARED_MEMORY = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


class Blocks(NamedTuple):
    """A launch configuration: the tile that each program computes, and its number of warps."""

    height: int
    width: int
    warps: int
    stages: int = 3  # of the pipeline that loads a product's operands, if shared memory holds so many
    registers: int | None = None  # the most for each thread


class Variant(NamedTuple):
    """All that machine code is specialized on, apart from its blocks. The extension picks one for each launch."""

    is_aligned: bool  # whether every argument is a multiple of its entry in `multiples`
    is_wide: bool  # whether an index reaches `NARROW_INDICES`


class TritonKernel(Record):
    """A module that defines `kernel(*addresses, *sizes, fault, HEIGHT, WIDTH, INDEX)`, and how to run it."""

    source: str
    dtypes: tuple[torch.dtype, ...]  # of what the addresses point to
    multiples: tuple[int, ...]  # a power of two for each address and each size
    choices: tuple[Blocks, ...]  # if there are several, the first launch times them
    device: torch.device
    likely: Variant  # the one that the example inputs need
    example: tuple[int, ...]  # their numbers of programs, by which the winner among the choices is remembered
    coarser: tuple[Blocks, ...] = ()  # ever larger blocks for Triton's interpreter, whose time goes by the programs

    def __repr__(self) -> str:
        return f"triton_{hashlib.sha256(self.source.encode()).hexdigest()[:32]}"


def import_triton() -> ModuleType:
    try:
        import triton
    except ImportError as error:
        raise ToolchainError("Triton is not installed. pycompile's `triton` extra brings it") from error
    return triton


def is_interpreting() -> bool:
    return bool(import_triton().knobs.runtime.interpret)


def function_of(kernel: TritonKernel) -> JITFunction:
    """The function that the source defines. Triton asks `inspect` for its text, which looks among the cached lines."""
    import_triton()
    file = f"/pycompile/{kernel!r}.py"
    scope: dict[str, object] = {"__name__": repr(kernel)}
    linecache.cache[file] = len(kernel.source), None, kernel.source.splitlines(keepends=True), file
    exec(compile(kernel.source, file, "exec"), scope)
    function = cast("JITFunction", scope["kernel"])
    return import_triton().jit(function.fn, repr=lambda _: repr(kernel))  # the name that profilers show


def constants_for(blocks: Blocks, variant: Variant) -> tuple[object, ...]:
    """The last arguments of a kernel's function."""
    language = import_triton().language
    return blocks.height, blocks.width, language.int64 if variant.is_wide else language.int32


def compile_kernel(
    kernel: TritonKernel, function: JITFunction, blocks: Blocks, variant: Variant, architecture: int
) -> CompiledKernel:
    """Several threads may call it at once. It needs neither a GPU nor a C compiler."""
    triton = import_triton()
    names = function.arg_names
    values = (None, *constants_for(blocks, variant))  # only the interpreter has a fault flag
    constants = dict(zip(names[-len(values) :], values, strict=True))
    types = [POINTERS[dtype] for dtype in kernel.dtypes]
    types += ["i64"] * (len(kernel.multiples) - len(kernel.dtypes))
    types += ["constexpr"] * len(constants)
    multiples = kernel.multiples if variant.is_aligned else ()
    hints = {(at,): [["tt.divisibility", multiple]] for at, multiple in enumerate(multiples) if multiple > 1}
    source = triton.compiler.ASTSource(function, dict(zip(names, types, strict=True)), constants, hints)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, WARP_SIZE)
    options = {"num_warps": blocks.warps, "maxnreg": blocks.registers, **OPTIONS}
    for stages in range(blocks.stages, 0, -1):
        compiled = triton.compile(source, target, {"num_stages": stages, **options})
        if compiled.metadata.shared <= 1024 * SHARED_MEMORY.get(architecture, 99):
            break
    return compiled
