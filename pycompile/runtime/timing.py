"""Benchmarks of the candidates in autotuning."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

import torch

from pycompile.diagnostics import log
from pycompile.runtime.cpu.isa import host

ROUNDS = 5
MARGIN = 0.97  # a challenger must be clearly faster than the heuristic's choice
GPU_REPEATS = 10


def machine(device: torch.device) -> object:
    """A key for all that the winner of a benchmark depends on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (host().vector_bytes, host().flags), torch.get_num_threads()


def fastest(runs: Mapping[str, Callable[[], object]], device: torch.device) -> str:
    """The name of the fastest candidate. The first is the heuristic's choice, and wins when it is close."""
    best = dict.fromkeys(runs, math.inf)
    for _ in range(ROUNDS):
        for name, run in runs.items():
            best[name] = min(best[name], seconds(run, device))
    log.stage("autotune", lambda: ", ".join(f"{name}: {1e6 * took:.1f} us" for name, took in best.items()))
    default = next(iter(runs))
    return min(best, key=lambda name: best[name] * (MARGIN if name == default else 1))


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """The time of one call, on the device's own clock.

    On a GPU each call starts with a cold L2 cache. In a model, other kernels have pushed most of its operands out.
    """
    if device.type != "cuda":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        other_data = torch.empty(
            2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device
        )
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(GPU_REPEATS)]
        torch.cuda._sleep(2_000_000)  # cycles, in which the launches queue up, so that Python's time does not count
        for first, last in spans:
            other_data.zero_()
            first.record()
            run()
            last.record()
        last.synchronize()
        return sorted(first.elapsed_time(last) for first, last in spans)[GPU_REPEATS // 2] / 1e3
