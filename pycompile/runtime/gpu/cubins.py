"""The machine code of Triton kernels, stored under the GPU's architecture and the hash of all that went into it."""

from __future__ import annotations

import functools
import importlib.util
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from pycompile.errors import ToolchainError
from pycompile.records import NamedTuple
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.cores import usable_cores
from pycompile.runtime.gpu import cuda, triton_kernels
from pycompile.runtime.gpu.triton_kernels import WARP_SIZE, Blocks, TritonKernel, Variant

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

# What the extension's launches do not provide, by the fields of Triton's metadata, with the values that need none.
PLAIN_LAUNCH = {
    "num_ctas": 1,  # more make a cluster
    "global_scratch_size": 0,
    "profile_scratch_size": 0,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
}


class Cubin(NamedTuple):
    image: bytes
    entry: str
    threads: int
    shared_bytes: int
    waits: bool  # for the kernels before it, so that it may be started early


class Build(NamedTuple):
    """What one cubin is made from."""

    kernel: TritonKernel
    blocks: Blocks
    variant: Variant

    def blob(self) -> str:
        kernel = self.kernel
        inputs = kernel.source, kernel.dtypes, kernel.multiples, self.blocks, self.variant
        digest = store.digest(inputs, store.source_digest(), _triton_release())
        return f"cubins/sm_{cuda.architecture(kernel.device)}-{digest}"


@functools.cache
def _triton_release() -> str:
    """A hash of the file that states Triton's version, which takes far less time to read than to import."""
    spec = importlib.util.find_spec("triton")
    return store.digest(spec and spec.origin and Path(spec.origin).read_bytes())


def fetch(builds: Sequence[Build]) -> list[Cubin]:
    """Those that the cache lacks are compiled in parallel."""
    blobs = [build.blob() for build in builds]
    distinct = dict(zip(blobs, builds, strict=True))
    found = {blob: Cubin(*pickle.loads(data)) for blob in distinct if (data := store.read(blob))}
    missing = {blob: build for blob, build in distinct.items() if blob not in found}
    for blob, cubin in zip(missing, _compile_all(list(missing.values())) if missing else (), strict=True):
        found[blob] = cubin
        store.write(blob, pickle.dumps(tuple(cubin)))
    return [found[blob] for blob in blobs]


def _compile_all(builds: Sequence[Build]) -> list[Cubin]:
    if triton_kernels.is_interpreting():
        raise ToolchainError("with TRITON_INTERPRET=1, Triton cannot compile for a GPU")
    functions = {kernel: triton_kernels.function_of(kernel) for kernel in {build.kernel for build in builds}}

    def compile(build: Build) -> Cubin:
        kernel, blocks, variant = build
        architecture = cuda.architecture(kernel.device)
        return _cubin_of(triton_kernels.compile_kernel(kernel, functions[kernel], blocks, variant, architecture))

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(compile, builds))


def _cubin_of(compiled: CompiledKernel) -> Cubin:
    metadata = compiled.metadata
    for field, plain in PLAIN_LAUNCH.items():
        if (value := getattr(metadata, field)) not in (plain, None):
            raise ToolchainError(f"Triton made a kernel with {field}={value}, which pycompile cannot launch")
    waits = "griddepcontrol.wait" in compiled.asm["ptx"]
    return Cubin(compiled.asm["cubin"], metadata.name, metadata.num_warps * WARP_SIZE, metadata.shared, waits)
