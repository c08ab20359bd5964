"""All that needs a GPU to run. It is kept thin, and tests put stand-ins in its place."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from pycompile.errors import ToolchainError
from pycompile.runtime.collector import collector_paused

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE

T = TypeVar("T")

OLDEST_CAPABILITY = (7, 5)  # Turing, the oldest that torch is built for

_known_pools: set[tuple[int, int]] = {(0, 0)}  # the allocator's ordinary one, and ours
_abandoned: list[torch.cuda.CUDAGraph] = []  # failed captures, to which the allocator of pinned memory still points


@functools.cache
def architecture(device: torch.device) -> int:
    """What Triton compiles for on this device, such as 90."""
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < OLDEST_CAPABILITY:
        raise ToolchainError(f"there is no Triton code for {torch.cuda.get_device_name(device)}")
    return 10 * capability[0] + capability[1]


def stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def library_settings() -> tuple[object, ...]:
    """What chooses the kernels of cuBLAS and cuDNN as they are called. No guard covers it, and a recording fixes it."""
    C: Any = torch._C
    return (
        *[C._get_fp32_precision_getter("cuda", operator) for operator in ("matmul", "conv", "rnn")],
        C._get_cublas_allow_fp16_reduced_precision_reduction(),
        C._get_cublas_allow_bf16_reduced_precision_reduction(),
        C._get_cublas_allow_fp16_accumulation(),
        C._get_cudnn_enabled(),
        C._get_cudnn_benchmark(),
        C._get_cudnn_deterministic(),
        C._get_deterministic_algorithms(),
    )


def is_recording() -> bool:
    return torch.cuda.is_current_stream_capturing()


def has_pools() -> bool:
    """Whether memory that is freed in a graph's pool stays where it is, as it does with torch's own allocator."""
    return torch.cuda.get_allocator_backend() == "native"


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep the allocator from using that again."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):  # or a later call could not write to it
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def record(
    function: Callable[[], T], device: torch.device, sibling: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """A CUDA graph of the function's launches, and the function's result. It shares a pool with the sibling, if any.

    If this fails, that pool can take no further graph.
    """
    pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
    _known_pools.add(pool)
    with torch.cuda.device(device), collector_paused():  # no other graph may be destroyed meanwhile
        torch.cuda.synchronize()
        with torch.cuda.stream(_recording_stream(device)), _workspaces_in_the_pool():
            torch.cuda.empty_cache()  # a pool cannot take over what the runs before have left in the cache
            graph = _begin(pool)
            try:
                return graph, function()
            finally:
                _end(graph, device, pool)


@contextlib.contextmanager
def _workspaces_in_the_pool() -> Iterator[None]:
    """Makes cuBLAS's workspace one of a graph's intermediates.

    torch keeps one for each stream, which graphs of different pools would share, though they may run at the same time.
    """
    # Freeing all also frees those of the run before. But a graph of the user's may point to one, and from torch 2.14,
    # destroying a graph frees just that of its stream.
    has_other_graphs = any(segment["segment_pool_id"] not in _known_pools for segment in torch.cuda.memory_snapshot())
    spares_others = has_other_graphs and torch.__version__ >= "2.14"  # which compares as a version
    free = _record_nothing if spares_others else torch._C._cuda_clearCublasWorkspaces
    free()
    try:
        yield
    finally:
        free()


def _record_nothing() -> None:
    graph = _begin(torch.cuda.graph_pool_handle())
    _finish(graph)
    graph.reset()


def _begin(pool: _POOL_HANDLE) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(False):  # the generator makes tensors here that each replay writes to
        # Only this thread is held to the rules of a capture: a data loader may be pinning memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _finish(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: _POOL_HANDLE) -> None:
    try:
        _finish(graph)
    except RuntimeError:
        _recover(graph, device, pool)
        raise
    torch.cuda.synchronize()  # the generator has written those tensors on this stream


def _recover(graph: torch.cuda.CUDAGraph, device: torch.device, pool: _POOL_HANDLE) -> None:
    """Does what older releases of torch skip when a capture fails: their allocators and generator stay in it."""
    try:
        torch._C._cuda_endAllocateToPool(device.index, pool)
    except RuntimeError:  # torch has done so
        return
    torch._C._cuda_releasePool(device.index, pool)
    _abandoned.append(graph)
    _record_nothing()  # only a capture that succeeds releases the generator


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream to record on. It never changes, as the allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)
