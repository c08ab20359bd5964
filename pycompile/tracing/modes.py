"""torch's modes and settings, which tracing depends on."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pycompile.graph import Modes

C: Any = torch._C

# Under any of these, torch calls mean something that a graph of ours would not do.
FOREIGN_MODES = (
    C._len_torch_dispatch_stack,
    C._are_functorch_transforms_active,
    C._is_tracing,
)
# Process-wide switches that choose which operators a torch call runs, or what those give.
DETERMINISM = (
    C._get_deterministic_algorithms,
    C._get_deterministic_algorithms_warn_only,
    C._get_deterministic_fill_uninitialized_memory,
)
ATTENTION = (
    C._get_flash_sdp_enabled,
    C._get_mem_efficient_sdp_enabled,
    C._get_math_sdp_enabled,
    C._get_cudnn_sdp_enabled,
)


def flushes_denormals() -> bool:
    """Whether `torch.set_flush_denormal` is on in this thread. It also governs the constants that compilation folds."""
    return sys.float_info.min / 2 == 0


# What every torch call depends on, so every graph is guarded by it.
AMBIENT = (
    torch.is_grad_enabled,
    C._is_any_autocast_enabled,
    torch.get_default_dtype,
    flushes_denormals,
    *DETERMINISM,
    *ATTENTION,
)
# The extension can tell, without calling them, that their answers are the same as last time.
STAMPED_MODES = (*AMBIENT, *FOREIGN_MODES, torch.is_inference_mode_enabled, C._len_torch_function_stack)


def is_foreign_mode_active() -> bool:
    return any(map(operator.call, FOREIGN_MODES))


@contextlib.contextmanager
def tracing_state() -> Iterator[None]:
    """Keeps the caller's state away from stand-ins, and what tracing does to that state away from the caller."""
    modes = Modes.current()
    caches_casts = torch.is_autocast_cache_enabled()
    was_tracing = C._autograd._saved_tensors_hooks_set_tracing(True)  # hooks on saved tensors wait for real ones
    try:
        # In inference mode, composite operators would reach the tracer whole. Anomaly detection would look for values.
        with torch.inference_mode(False), torch.autograd.set_detect_anomaly(False):
            modes.apply()
            yield
    finally:
        C._autograd._saved_tensors_hooks_set_tracing(was_tracing)
        modes.apply()
        torch.set_autocast_cache_enabled(caches_casts)
        torch.clear_autocast_cache()
