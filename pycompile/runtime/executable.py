"""An encoded plan, and its linking to kernels and templates. This is all that a warm start needs of plans."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch

from pycompile.errors import AssumptionFailed, FinalFailure
from pycompile.graph.randomness import draw_seed
from pycompile.recipes import storable
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.cpu.loader import function_address, load_kernels
from pycompile.runtime.extension import _C, device_of

if TYPE_CHECKING:
    from pycompile.runtime.gpu.triton_kernels import TritonKernel

PlanFunction = Callable[..., Sequence[object]]


class Executable(NamedTuple):
    image: bytes
    constants: tuple[object, ...]  # the image refers to them by position
    kernels: tuple[str, ...]  # their sources
    templates: tuple[str, ...]  # their names
    triton_kernels: tuple[int, ...]  # their positions among the constants


@storable
def link(executable: Executable, label: str, prelude: str) -> PlanFunction:
    """A function that runs the plan. Kernels that are not in the cache are built."""
    functions = list(load_kernels(executable.kernels, prelude).values())
    if executable.templates:
        library = ctypes.CDLL(str(host().templates))
        functions += [function_address(library, name) for name in executable.templates]
    constants = executable.constants
    if triton_kernels := {at: cast("TritonKernel", constants[at]) for at in executable.triton_kernels}:
        from pycompile.runtime.gpu.launchers import launchers_for  # late, to shorten the CPU's warm start

        launchers = launchers_for(list(triton_kernels.values()))
        constants = tuple(
            launchers[triton_kernels[at]] if at in triton_kernels else x for at, x in enumerate(constants)
        )
    run = _C.load_plan(executable.image, functions, constants, label)
    return functools.partial(run)  # which, unlike a builtin function, can hold a recipe


def _owns_storage(tensor: torch.Tensor) -> bool:
    """Whether the tensor fills its storage, and nothing in C++ shares either."""
    storage = tensor.untyped_storage()
    storage_owners = torch._C._storage_Use_Count(storage._cdata) - 1  # less `storage` itself
    is_alone = tensor._use_count() == 1 and storage_owners == 1  # type: ignore[attr-defined]
    return is_alone and storage.nbytes() == tensor.nbytes and storage.resizable()


_C.prepare_plans(
    draw_seed=lambda device: draw_seed(device_of(device)),
    bump_versions=torch.autograd.graph.increment_version,
    owns_storage=_owns_storage,
    assumption_failed=AssumptionFailed,
    final_failure=FinalFailure,
)
