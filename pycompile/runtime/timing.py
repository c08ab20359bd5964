"""Races between candidates."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.extension import _C

ROUNDS = 5
MARGIN = 0.97  # a challenger must be clearly faster than the rule's choice
GPU_REPEATS = 10


@contextlib.contextmanager
def kernel_times() -> Iterator[Counter[str]]:
    """The seconds that each label's plans or kernels take on the CPU meanwhile."""
    totals: Any = Counter()

    @contextlib.contextmanager
    def timed(label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        totals[label] += time.perf_counter() - start

    _C.observe(timed)
    try:
        yield totals
    finally:
        _C.observe(None)


def machine(device: torch.device) -> Any:
    """What the winner of a race depends on."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else (host()[:2], torch.get_num_threads())


def fastest(runs: Mapping[str, Callable[[], Any]], device: torch.device) -> str:
    """The first is the rule's choice."""
    rounds = [[seconds(run, device) for run in runs.values()] for _ in range(ROUNDS)]
    best = dict(zip(runs, map(min, zip(*rounds, strict=True)), strict=True))
    log.stage("autotune", lambda: ", ".join(f"{name}: {1e6 * took:.1f} us" for name, took in best.items()))
    return min(best, key=lambda name: best[name] * (MARGIN if name == next(iter(best)) else 1))


def seconds(run: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # cycles, in which the launches queue up, so that Python's time does not count
        first.record()
        for _ in range(GPU_REPEATS):
            run()
        last.record()
        last.synchronize()
        return first.elapsed_time(last) / 1e3 / GPU_REPEATS
