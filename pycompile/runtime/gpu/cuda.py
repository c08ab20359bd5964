"""All that needs a GPU to run. It is kept thin, and tests put stand-ins in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from pycompile.errors import ToolchainError

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

T = TypeVar("T")

OLDEST_CAPABILITY = (7, 0)


@functools.cache
def target(device: torch.device) -> GPUTarget:
    """What Triton compiles for on this device."""
    from triton.backends.compiler import GPUTarget

    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < OLDEST_CAPABILITY:
        raise ToolchainError(f"there is no Triton code for {torch.cuda.get_device_name(device)}")
    return GPUTarget("cuda", 10 * capability[0] + capability[1], 32)


def stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def launch(kernel: CompiledKernel, programs: int, arguments: Sequence[int | None], device: torch.device) -> None:
    """Starts a kernel. Triton loads it onto the current device, so that is switched meanwhile."""
    before = torch.cuda._exchange_device(device.index)
    try:
        kernel[programs, 1, 1](*arguments, stream=stream(device))
    finally:
        torch.cuda._maybe_exchange_device(before)


def is_recording() -> bool:
    return torch.cuda.is_current_stream_capturing()


def record(
    function: Callable[[], T], device: torch.device, sibling: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """A CUDA graph of the function's launches, and the function's result. It shares memory with the sibling, if any."""
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream(device)):
            # Only this thread is held to the rules of a capture: a data loader may be pinning memory meanwhile.
            graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream to record on. It never changes, as the allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)
