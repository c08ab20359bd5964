"""Measures how fast this processor can compute and read memory, for `explain` to compare kernels with."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from pycompile.records import NamedTuple
from pycompile.runtime.cpu import toolchain
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.cpu.libraries import open_image

SUMS = 12  # independent ones, enough to keep two pipelines of multiply-adds full
STEPS = 4_000_000
MEMORY_BYTES = 1 << 29  # more than any cache holds
ROUNDS = 3
SOURCE = """
#pragma GCC optimize("fp-contract=fast")
#pragma STDC FP_CONTRACT ON
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

extern "C" float compute(long steps) {
  Vector sums[SUMS];
  for (int i = 0; i < SUMS; ++i) sums[i] = Vector{} + float(i + steps);
  for (long step = 0; step < steps; ++step)
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * 0.5f + 0.25f;
  for (int i = 1; i < SUMS; ++i) sums[0] += sums[i];
  return sums[0][0] + sums[0][1];
}

// Four streams, which the hardware prefetches apart.
extern "C" float stream(const Vector* data, long bytes) {
  const long part = bytes / sizeof(Vector) / 4;
  Vector sum = {};
  for (long i = 0; i < part; ++i) sum += (data[i] + data[i + part]) + (data[i + 2 * part] + data[i + 3 * part]);
  return sum[0] + sum[1];
}
"""


class Ceilings(NamedTuple):
    """For each second, on all of torch's threads."""

    multiply_adds: float  # of float32
    bytes: float


@functools.cache
def measure(threads: int) -> Ceilings:
    """It takes about a second, and needs the C++ compiler."""
    lanes = host().vector_bytes // 4
    [image] = toolchain.build_libraries([f"#define VECTOR_BYTES {4 * lanes}\n#define SUMS {SUMS}\n{SOURCE}"])
    library = open_image("ceilings", image)
    share = MEMORY_BYTES // threads // 256 * 256
    memory = torch.zeros(MEMORY_BYTES, dtype=torch.uint8, device="cpu")

    with ThreadPoolExecutor(threads) as pool:

        def best_seconds(work: Callable[[int], object]) -> float:
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                list(pool.map(work, range(threads)))
                times.append(time.perf_counter() - start)
            return min(times)

        computing = best_seconds(lambda _: library.compute(ctypes.c_long(STEPS)))
        reading = best_seconds(
            lambda at: library.stream(ctypes.c_void_p(memory.data_ptr() + at * share), ctypes.c_long(share))
        )
    return Ceilings(threads * STEPS * SUMS * lanes / computing, threads * share / reading)
