"""Measures one workload under several compilers, each in a process of its own, which take turns."""

import contextlib
import importlib
import multiprocessing
import os
import shutil
import signal
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
from autocast import AUTOCAST
from families import FAMILIES
from memory import megabytes
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

ALL_WORKLOADS = WORKLOADS | FAMILIES | AUTOCAST
ROUNDS = 7
SECONDS_PER_TURN = 0.15
PAUSE_SECONDS = 0.05  # for the last process's threads to stop spinning
# glibc then keeps freed memory, so that page faults favour nobody.
WHILE_TIMING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
CACHES = ("PYCOMPILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

_spawning = threading.Lock()  # a worker takes its environment from this process's
_step = None  # in a worker


class Figures(NamedTuple):
    milliseconds: float
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    peak_megabytes: float | None = None


def _start(workload, compiler):
    """Gives the time from the compiler's import to the end of the second step, and the peak memory."""
    global _step
    seconds = 0.0
    module, _, mode = compiler.partition(":")
    options = {"mode": mode} if mode else {}

    def compile(target):
        nonlocal seconds
        start = time.perf_counter()
        compiled = target if compiler == "eager" else importlib.import_module(module).compile(target, **options)
        seconds += time.perf_counter() - start
        return compiled

    torch.manual_seed(0)
    if workload is None:
        compile(lambda x: (x.cos() + 2).sum())(torch.ones(1000))
        return None
    _step = workload.prepare(compile)
    return seconds + 2 * _time(2), megabytes("VmHWM")


def _now():
    """The time at which all earlier work has ended, a GPU's too."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time(repeats):
    start = _now()
    for _ in range(repeats):
        _step()
    return (_now() - start) / repeats


def results(workload):
    """In a worker: each result of a step on either set of inputs, as one vector."""
    vectors = []
    for _ in range(2):  # a step may overwrite the last one's results
        found = workload.digest(_step()) if workload.digest else _step()
        for result in found if isinstance(found, tuple) else [found]:
            vectors.append(torch.cat([x.detach().double().flatten() for x in tree_leaves(result)]).cpu().numpy())
    return vectors


class Worker(ProcessPoolExecutor):
    """A new process that has made two steps of a workload. It is killed if a call takes over `patience` seconds.

    The compiler is "eager", a module's name, or "module:mode".
    """

    def __init__(self, workload, compiler, cache, environment=(), patience=None):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.patience = patience
        with _spawning, mock.patch.dict(os.environ, dict.fromkeys(CACHES, str(cache)) | dict(environment)):
            pid = self.submit(os.getpid)
        self.pid = pid.result()
        try:
            self.started = self.call(_start, workload, compiler)
        except Exception:
            self.shutdown()
            raise

    def call(self, function, *arguments):
        try:
            return self.submit(function, *arguments).result(self.patience)
        except TimeoutError:
            os.kill(self.pid, signal.SIGKILL)
            raise TimeoutError(f"no answer in {self.patience:.0f} s") from None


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


def require_agreement(name, workload, got, want):
    for ours, theirs in zip(map(torch.from_numpy, got), map(torch.from_numpy, want), strict=True):
        error = float((ours - theirs).norm())
        if not error <= workload.tolerance * theirs.norm():
            raise RuntimeError(f"{name} is {error / theirs.norm():.1e} from eager")


def median_times(workers):
    repeats = {name: max(1, int(SECONDS_PER_TURN / worker.call(_time, 3))) for name, worker in workers.items()}
    times = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name, worker in workers.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(worker.call(_time, repeats[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def _step_milliseconds(title, workers):
    """It raises if a compiler's result is wrong."""
    workload = ALL_WORKLOADS[title]
    expected = workers["eager"].call(results, workload)
    for compiler, worker in workers.items():
        if compiler != "eager":
            require_agreement(f"{title}: {compiler}", workload, worker.call(results, workload), expected)
    return {name: 1e3 * seconds for name, seconds in median_times(workers).items()}


def measure(title, compilers, scratch):
    """The figures of eager and of each compiler, which is named by its module."""
    workload = ALL_WORKLOADS[title]
    starts = {}
    workers = {}
    with contextlib.ExitStack() as stack:
        for compiler in ("eager", *compilers):
            cache = _primed_cache(compiler, scratch)
            workers[compiler] = stack.enter_context(Worker(workload, compiler, cache, WHILE_TIMING))
            with Worker(workload, compiler, cache) as later:
                starts[compiler] = (workers[compiler].started[0], *later.started)
        times = _step_milliseconds(title, workers)
    return {name: Figures(times[name], *starts[name]) for name in workers}


def measure_steps(title, compilers, scratch):
    """Only the step times, so the processes can compile at once and keep their caches between workloads."""
    with contextlib.ExitStack() as stack:

        def start(compiler):
            cache = scratch / f"kept-{compiler}"
            cache.mkdir(mode=0o700, exist_ok=True)
            return stack.enter_context(Worker(ALL_WORKLOADS[title], compiler, cache, WHILE_TIMING))

        names = ("eager", *compilers)
        with ThreadPoolExecutor(len(names)) as threads:
            workers = dict(zip(names, threads.map(start, names), strict=True))
        return {name: Figures(took) for name, took in _step_milliseconds(title, workers).items()}
