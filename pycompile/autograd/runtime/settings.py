"""The settings that decide what an eager call does, which a replay must have as its forward had them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pycompile.tracing.modes import flushes_denormals

C: Any = torch._C
Settings = Sequence[object]  # a value for each row of `SETTINGS`, or none at all to leave them as they are

# Getters and setters. Most choose among kernels, of which only some can be differentiated twice.
SETTINGS: Sequence[tuple[Callable[[], object], Callable[[Any], object]]] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (flushes_denormals, torch.set_flush_denormal),
    (
        lambda: (C._get_deterministic_algorithms(), C._get_deterministic_algorithms_warn_only()),
        lambda pair: C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    (C._get_deterministic_fill_uninitialized_memory, C._set_deterministic_fill_uninitialized_memory),
    (C._get_flash_sdp_enabled, C._set_sdp_use_flash),
    (C._get_mem_efficient_sdp_enabled, C._set_sdp_use_mem_efficient),
    (C._get_cudnn_sdp_enabled, C._set_sdp_use_cudnn),
    (C._get_math_sdp_enabled, C._set_sdp_use_math),
    # No guard checks the rest, so `unguarded_settings` reads them at every forward.
    (C._get_sdp_priority_order, C._set_sdp_priority_order),
    (C._get_mkldnn_enabled, C._set_mkldnn_enabled),
    (C._get_cudnn_enabled, C._set_cudnn_enabled),
)


def current_settings() -> Settings:
    return [get() for get, _ in SETTINGS]


def guarded_settings() -> Settings:
    """Those that are the same whenever one graph runs."""
    return current_settings()[: -len(unguarded_settings())]


def unguarded_settings() -> Settings:
    return C._get_sdp_priority_order(), C._get_mkldnn_enabled(), C._get_cudnn_enabled()


def _apply(values: Settings) -> None:
    for (get, put), value in zip(SETTINGS, values, strict=False):
        if get() != value:
            put(value)


@contextlib.contextmanager
def settings_applied(values: Settings) -> Iterator[None]:
    before = current_settings() if values else ()
    if before == values:
        yield
        return
    try:
        _apply(values)
        yield
    finally:
        _apply(before)
