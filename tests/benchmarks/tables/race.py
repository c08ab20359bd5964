"""Measures one workload under several compilers, each in a process of its own, which take turns."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
from families import FAMILIES
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

ALL_WORKLOADS = WORKLOADS | FAMILIES
ROUNDS = 7
SECONDS_PER_TURN = 0.15
PAUSE_SECONDS = 0.05  # for the last process's threads to stop spinning
# glibc then keeps freed memory, so that page faults favour nobody.
WHILE_TIMING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}

_step = None  # in a worker


class Figures(NamedTuple):
    milliseconds: float
    cold_seconds: float
    warm_seconds: float
    peak_megabytes: float


def _start(title, compiler):
    """Gives the time from the compiler's import to the end of the second step, and the peak memory."""
    global _step
    seconds = 0.0

    def compile(target):
        nonlocal seconds
        start = time.perf_counter()
        compiled = target if compiler == "eager" else importlib.import_module(compiler).compile(target)
        seconds += time.perf_counter() - start
        return compiled

    torch.manual_seed(0)
    if title is None:
        compile(lambda x: (x.cos() + 2).sum())(torch.ones(1000))
        return None
    _step = ALL_WORKLOADS[title].prepare(compile)
    return seconds + 2 * _time(2), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _time(repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        _step()
    return (time.perf_counter() - start) / repeats


def _results():
    """Each result of a step on either set of inputs, as one vector."""
    vectors = []
    for results in (_step(), _step()):
        for result in results if isinstance(results, tuple) else [results]:
            vectors.append(torch.cat([x.detach().double().flatten() for x in tree_leaves(result)]).numpy())
    return vectors


class Worker(ProcessPoolExecutor):
    """A new process that has made two steps of a workload."""

    def __init__(self, title, compiler, cache, environment=()):
        super().__init__(1, multiprocessing.get_context("spawn"))
        caches = {"PYCOMPILE_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        with mock.patch.dict(os.environ, caches | dict(environment)):
            self.started = self.call(_start, title, compiler)

    def call(self, function, *arguments):
        return self.submit(function, *arguments).result()


def _primed_cache(compiler, scratch):
    """A cache that holds one unrelated function, so that what is built once a machine is not counted."""
    cache = scratch / compiler
    primed = scratch / f"primed-{compiler}"
    if not primed.exists():
        cache.mkdir(mode=0o700)
        Worker(None, compiler, cache).shutdown()
        shutil.copytree(cache, primed)
    shutil.rmtree(cache)
    return shutil.copytree(primed, cache)


def _require_agreement(title, compiler, got, want):
    for ours, theirs in zip(map(torch.from_numpy, got), map(torch.from_numpy, want), strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= ALL_WORKLOADS[title].tolerance:
            raise RuntimeError(f"{title}: {compiler} is {error:.1e} from eager")


def _median_times(workers):
    repeats = {name: max(1, int(SECONDS_PER_TURN / worker.call(_time, 3))) for name, worker in workers.items()}
    times = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name, worker in workers.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(worker.call(_time, repeats[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def measure(title, compilers, scratch):
    """The figures of eager and of each compiler, which is named by its module. It raises if a result is wrong."""
    starts = {}
    workers = {}
    with contextlib.ExitStack() as stack:
        for compiler in ("eager", *compilers):
            cache = _primed_cache(compiler, scratch)
            workers[compiler] = stack.enter_context(Worker(title, compiler, cache, WHILE_TIMING))
            with Worker(title, compiler, cache) as later:
                starts[compiler] = (workers[compiler].started[0], *later.started)
        expected = workers["eager"].call(_results)
        for compiler in compilers:
            _require_agreement(title, compiler, workers[compiler].call(_results), expected)
        times = _median_times(workers)
    return {name: Figures(1e3 * times[name], *starts[name]) for name in workers}
