"""Compiled code in processes that fork, are interrupted, recurse, are debugged, or have many threads."""

import inspect
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same, check, compare, gradients, leaf, measures_resident_memory, run_python

import pycompile
from pycompile.errors import CompileWarning
from pycompile.graph import Modes
from pycompile.tracing.modes import is_foreign_mode_active


def block(x):
    return (x @ x.mT).softmax(-1).cumsum(0) * 2


def test_data_loader_workers_use_and_compile_code_after_a_fork():
    compiled, x = check(block, torch.randn(200, 200)), torch.randn(3, 200, 200)

    def collate(items):
        return compiled(items[0]), pycompile.compile(lambda x: x.cos() * 7)(items[0]), pycompile.stats().graphs

    loader = torch.utils.data.DataLoader(
        x, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    assert_same([list(batch) for batch in loader], [[block(row), row.cos() * 7, 2] for row in x])


def test_an_interruption_at_any_moment_leaves_everything_clean():
    def program(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x @ x.mT
        return (x * y.sum()).tanh()

    def interrupted(after):
        """Raises in the compiler's own code, at the start of so many calls."""
        calls = iter(range(after, 0, -1))

        def tracer(frame, event, argument):
            may_be_closing = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python drops what a finalizer raises
            if "/pycompile/" in frame.f_code.co_filename and not may_be_closing and next(calls, 0) == 1:
                raise KeyboardInterrupt

        pycompile.reset()
        sys.settrace(tracer)
        try:
            pycompile.compile(program, name=f"after {after}")(leaf(4, 4))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    check(program, leaf(4, 4))
    before, after = (Modes.current(), sys.getrecursionlimit()), 30
    while interrupted(after):
        assert (Modes.current(), sys.getrecursionlimit()) == before and not is_foreign_mode_active()
        compare(program, pycompile.compile(program, name=f"after {after}"), leaf(4, 4))
        assert_compiled()
        after = after * 4 // 3
    assert after > 5000


def test_an_interruption_leaves_no_compiler_running(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", f"sh -c 'sleep 99 & echo $! > {tmp_path}/pid; sleep 0.5; kill -INT {os.getpid()}; wait'")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        pycompile.compile(lambda x: x.sin())(torch.ones(2))
    signal.signal(signal.SIGINT, handler)
    time.sleep(0.2)
    status = f"/proc/{int((tmp_path / 'pid').read_text())}/cmdline"
    assert not os.path.exists(status) or not Path(status).read_bytes()


def test_deep_recursion_works_and_deeper_raises():
    script = """
        import sys, threading, torch, pycompile

        def plain(x, depth):
            return plain(x + 1, depth - 1) if depth else x

        @pycompile.compile
        def wrapped(x, depth):
            return wrapped(x + 1, depth - 1) if depth else x

        def report(function, depth):
            try:
                print(int(function(torch.zeros(1), depth)))
            except RecursionError:
                print("RecursionError")

        for function in (pycompile.compile(plain), wrapped):
            report(function, 800)
            report(function, 200_000)
        sys.setrecursionlimit(10**7)
        threading.stack_size(1 << 22)
        thread = threading.Thread(target=report, args=(wrapped, 10**6))
        thread.start(), thread.join()
        print(pycompile.stats().graphs > 0)
        """
    assert run_python("-c", script).split() == ["800", "RecursionError"] * 2 + ["RecursionError", "True"]


def test_under_a_tracer_such_as_a_debuggers():
    lines = []

    def tracer(frame, event, argument):
        lines.append(frame.f_code.co_name)
        frame.f_locals.get("x")
        return tracer if frame.f_code.co_filename == __file__ else None

    def program(x):
        try:
            return x[int(x.sum() * 0) + 99]
        except IndexError:
            return x.cos()

    sys.settrace(tracer)
    try:
        check(program, torch.randn(3), graphs=None, breaks=None)
        assert sys.gettrace() is tracer and "program" in lines
    finally:
        sys.settrace(None)


def test_an_earlier_frame_hook_sees_a_frame_that_runs_in_eager():
    hooks, seen = pytest.importorskip("_testinternalcapi"), []

    def program(x):
        return x.cos()

    compiled, x = check(program, torch.randn(3)), torch.randn(3).double()
    with pycompile.set_stance("eager_on_recompile"):
        hooks.set_eval_frame_record(seen)
        try:
            result = compiled(x)
        finally:
            hooks.set_eval_frame_default()
    assert_same(result, x.cos())
    assert seen.count("program") == 2  # the wrapper has its name too
    assert_compiled()


PRELOADED_OPENMP = """
extern "C" {
int regions;
void GOMP_parallel(void (*body)(void*), void* data, unsigned, unsigned) { regions++, body(data); }
int omp_get_thread_num() { return 0; }
int omp_get_num_threads() { return 1; }
}
"""


def test_kernels_share_a_preloaded_openmp_runtime_with_torch(tmp_path):
    library = tmp_path / "openmp.so"
    subprocess.run(
        ["c++", "-xc++", "-shared", "-fPIC", "-", "-o", library], input=PRELOADED_OPENMP.encode(), check=True
    )
    script = """
        import ctypes, torch, pycompile
        torch.set_num_threads(2)
        regions, x = ctypes.c_int.in_dll(ctypes.CDLL(None), "regions"), torch.ones(2**20)
        compiled = pycompile.compile(lambda x: x + x, fullgraph=True)
        compiled(x)
        for function in (lambda x: x + x, compiled):
            regions.value = 0
            result = function(x)
            print(regions.value, result.sum().item())
        """
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    assert run_python("-c", script, LD_PRELOAD=preloaded).split() == ["1", str(2.0**21)] * 2


def test_the_number_of_threads_may_change():
    compiled, before = check(block, leaf(150, 150)), torch.get_num_threads()
    try:
        for count in (1, 7, 2):
            torch.set_num_threads(count)
            compare(block, compiled, leaf(150, 150))
    finally:
        torch.set_num_threads(before)
    assert_compiled()


def test_many_threads_in_one_function():
    compiled, start = pycompile.compile(block), threading.Barrier(6)

    def work(x):
        start.wait()
        for _ in range(20):
            got, want = compiled(x), block(x)
            assert_same((got, gradients(got, x)), (want, gradients(want, x)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, [(torch.randn(70, 70) / 8).requires_grad_() for _ in range(6)]))
    assert_compiled()


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30, reason="it needs 5 GB")
def test_more_than_two_billion_elements():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.uint8)
    x[-1, -3] = 5
    y, total, place = pycompile.compile(lambda x: (x + 1, x.sum(), x.argmax()))(x)
    assert (y[-1, -4:].tolist(), int(y[0, 0]), int(total), int(place)) == ([1, 6, 1, 1], 1, 5, x.numel() - 3)
    assert_compiled()


def test_a_very_long_loop_that_is_not_rolled_runs_in_eager():
    def program(x):
        steps = 0
        while (steps := steps + 1) <= 100_000:
            x = x + 1
        return x

    with pytest.warns(CompileWarning, match="more than 20000 torch calls"):
        compiled = pycompile.compile(program)
        assert [int(compiled(torch.zeros(()))) for _ in range(2)] == [100_000] * 2
    assert (pycompile.stats().traces, pycompile.stats().eager_frames) == (1, 1)


@measures_resident_memory
def test_training_does_not_grow():
    """In a new process: the resident size of an old heap also rises when its holes are reused."""
    program = """
        import gc, os, pathlib, torch, pycompile
        from helpers import assert_compiled
        from torch import nn

        model = pycompile.compile(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1)))
        optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(4, 8)
        step = pycompile.compile(optimizer.step)

        for steps in (200, 20_000):
            for _ in range(steps):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                step()
            gc.collect()
            print(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        assert_compiled(graphs=2)
    """
    before, after = map(int, run_python("-c", program, cwd=Path(__file__).parents[1]).split())
    assert after - before < 2 * 2**20
