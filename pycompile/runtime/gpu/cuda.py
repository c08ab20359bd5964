"""All that needs a GPU to run. It is kept thin, and tests put stand-ins in its place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.errors import ToolchainError

OLDEST_CAPABILITY = (7, 0)


@functools.cache
def target(device: torch.device) -> Any:
    from triton.backends.compiler import GPUTarget

    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < OLDEST_CAPABILITY:
        raise ToolchainError(f"there is no Triton code for {torch.cuda.get_device_name(device)}")
    return GPUTarget("cuda", 10 * capability[0] + capability[1], 32)


def stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def launch(kernel: Any, programs: int, arguments: Sequence[Any], device: torch.device) -> None:
    """Triton loads a kernel onto the current device, and starts it there."""
    before = torch.cuda._exchange_device(device.index)
    try:
        kernel[programs, 1, 1](*arguments, stream=stream(device))
    finally:
        torch.cuda._maybe_exchange_device(before)


def is_recording() -> bool:
    return torch.cuda.is_current_stream_capturing()


def record(function: Callable[[], Any], device: torch.device, sibling: Any) -> tuple[Any, Any]:
    """Gives something to `replay()`, and the function's result. It shares memory with the sibling, if any."""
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
    """Always the same one, because the allocator reuses a block only on the stream that it was made for."""
    return torch.cuda.Stream(device)
