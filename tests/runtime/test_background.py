"""`background=True`: a child process compiles, or else a thread."""

import os
import socket
import time

import pytest
import torch
from helpers import assert_compiled, assert_same, gradients, leaf
from torch import nn

import pycompile
from pycompile.capture.convert import FrameConversion
from pycompile.capture.dispatch import cache, forking
from pycompile.capture.dispatch.background import workers
from pycompile.errors import CompileWarning
from pycompile.runtime.cpu import toolchain


@pytest.fixture(autouse=True)
def idle_worker():
    """After a slow load in an earlier test, it rests and takes no job."""
    workers.wait()


@pytest.fixture
def gate(monkeypatch, tmp_path):
    """Holds compilation back, in any process, until it is called. It then waits for the job to end."""
    finish, path = FrameConversion.finish, tmp_path / "open"

    def held_back(conversion):
        while not path.exists():
            time.sleep(0.01)
        return finish(conversion)

    monkeypatch.setattr(FrameConversion, "finish", held_back)
    yield lambda: (path.touch(), workers.latest.result())
    path.touch()


def until_compiled(compiled, *args):
    """Calls it until a call has left nothing to do in the background."""
    while True:
        job, result = workers.latest, compiled(*args)
        if workers.latest is job and not workers.are_busy:
            return result
        workers.latest.exception()


def test_a_large_variant_is_bound_by_one_call_and_adopted_by_a_later_one(gate, monkeypatch):
    monkeypatch.setattr(cache, "QUICK_ADOPTION_STEPS", 0)
    monkeypatch.setattr(cache, "MAX_REST_SECONDS", 0.1)
    compiled, x = pycompile.compile(lambda x: x.sin() * 2, background=True), torch.randn(5)
    compiled(x)
    gate()
    assert_same(compiled(x), x.sin() * 2)
    assert (pycompile.stats().kernels, pycompile.stats().graphs) == (1, 0)
    workers.wait()
    assert_same(compiled(x), x.sin() * 2)
    assert_compiled()


@pytest.mark.parametrize("can_fork", [True, False])
def test_eager_runs_until_the_code_is_ready(gate, monkeypatch, can_fork):
    def no_memory():
        raise OSError("no memory")

    if not can_fork:
        monkeypatch.setattr(os, "fork", no_memory)
    model, x = nn.Sequential(nn.Linear(5, 7), nn.Tanh()), leaf(3, 5)
    compiled = pycompile.compile(model, background=True)
    for _ in range(3):
        assert type(compiled(x).grad_fn) is type(model(x).grad_fn)
    assert pycompile.stats().traces == (not can_fork)
    gate()
    monkeypatch.setattr(toolchain, "build_libraries", None)  # the backward is ready too
    result = compiled(x)
    assert_same(gradients(result, x), gradients(model(x), x))
    assert type(result.grad_fn) is not type(model(x).grad_fn) and pycompile.stats().traces == 1
    assert_compiled()


def test_state_that_the_call_changes_is_traced_as_it_was(gate):
    def step(x, history):
        history.append(x)
        return torch.stack(history).sum(0)

    compiled, x, history = pycompile.compile(step, background=True), torch.randn(3), []
    for count in (1, 2, 3):
        assert_same(compiled(x, history), x * count)
    gate()
    assert_same(compiled(x, []), x)
    assert_compiled()


def test_the_child_keeps_no_connection_open(gate):
    ours, theirs = socket.socketpair()
    compiled, x = pycompile.compile(lambda x: x.sin(), background=True), torch.randn(3)
    with ours, theirs:
        compiled(x)
        ours.close()
        theirs.settimeout(120)
        assert theirs.recv(1) == b"" and workers.are_busy
    gate()
    assert_same(compiled(x), x.sin())
    assert_compiled()


def test_breaks_and_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    def function(x):
        x = x.sin()
        print(end="")
        return x.cos()

    (tmp_path / "file").touch()
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(cache.log, "warn_once", lambda *_: None)
    x = torch.randn(3)
    assert_same(until_compiled(pycompile.compile(function, background=True), x), function(x))
    assert_compiled(graphs=2, breaks=1)


def test_what_cannot_be_stored_is_traced_by_the_caller():
    double, x = pycompile.allow_in_graph(lambda x: x * 2), torch.randn(3)
    assert_same(until_compiled(pycompile.compile(lambda x: double(x) + 1, background=True), x), x * 2 + 1)
    assert_compiled()


def test_code_that_asks_for_the_number_of_threads_is_traced_by_the_caller():
    before, x = torch.get_num_threads(), torch.randn(3)
    torch.set_num_threads(2)
    try:
        assert_same(until_compiled(pycompile.compile(lambda x: x * torch.get_num_threads(), background=True), x), x * 2)
    finally:
        torch.set_num_threads(before)
    assert pycompile.stats().traces == 1
    assert_compiled()


def test_a_failure_in_the_child_is_reported_by_the_parent(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    x = torch.randn(3)
    with pytest.warns(CompileWarning, match="status 1"):
        assert_same(until_compiled(pycompile.compile(lambda x: x.sin(), background=True), x), x.sin())
    assert_compiled(graphs=0, eager_frames=1)


@pytest.mark.parametrize("is_large", [False, True])
def test_stored_code_is_not_traced_again_and_only_small_code_is_waited_for(monkeypatch, is_large):
    monkeypatch.setattr(cache, "QUICK_LOAD_BYTES", 0 if is_large else cache.QUICK_LOAD_BYTES)
    compiled, x = pycompile.compile(lambda x: x.sin(), background=True), torch.randn(3)
    until_compiled(compiled, x)
    pycompile.reset()
    compiled(x)
    assert pycompile.stats().graphs == (not is_large)
    assert_same(until_compiled(compiled, x), x.sin())
    assert pycompile.stats().traces == 0
    assert_compiled()


def test_code_that_no_call_fits_counts_towards_the_limit():
    compiled = pycompile.compile(lambda x: x.sin(), background=True, dynamic=False, recompile_limit=2)
    for size in (2, 3):
        compiled(torch.ones(size))
        workers.latest.result()
    with pytest.warns(CompileWarning, match=r"recompile_limit.*dynamic=False"):
        compiled(torch.ones(4))
    assert_same(compiled(torch.ones(2)), torch.ones(2).sin())
    assert_compiled(eager_frames=1)


def policy():
    return os.sched_getscheduler(0)


def test_a_child_works_in_idle_time_unless_it_starves(monkeypatch):
    def starving():
        while policy() == os.SCHED_IDLE:
            time.sleep(1)
        return policy()

    monkeypatch.setattr(forking, "CHECK_SECONDS", 0.05)
    assert forking.in_child(starving)() == policy()
    monkeypatch.setattr(forking, "MIN_SHARE", 0)
    assert forking.in_child(policy)() == os.SCHED_IDLE
