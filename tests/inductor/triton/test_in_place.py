"""Kernels that write over what they read: the new values of inputs, and results in the memory of dying operands."""

import pytest
import torch
from helpers import assert_compiled, assert_same, check, fresh_copy, leaf
from torch import nn

import pycompile
from pycompile.inductor import compiler
from pycompile.runtime import timing, updates
from pycompile.runtime.plan import load_plan
from pycompile.runtime.plan.steps import Allocate, CopyInto


@pytest.fixture
def steps(monkeypatch):
    found = []
    monkeypatch.setattr(
        compiler, "load_plan", lambda plan, *rest: (found.extend(plan.steps), load_plan(plan, *rest))[1]
    )
    return found


def momentum(x, y):
    y.mul_(0.9).add_(x)
    x.sub_(y, alpha=0.1)


def softmax(x, y):
    x.copy_((x + y).softmax(1))


def old_value_outlives_its_write(x, y):
    x.copy_(y * 2)
    y.copy_(x.sin() + y)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def read_in_a_later_loop(x, y):
    centred = x - (x * 2).amax(1, keepdim=True).tanh().mul(x).amax(1, keepdim=True)
    x.mul_(2)
    return centred


def transposed(x, y):
    x[:, : len(x)] = x[:, : len(x)].t() * 2


# With the most copies that may remain.
PROGRAMS = {momentum: 0, softmax: 0, old_value_outlives_its_write: 2, swap: 2, read_in_a_later_loop: 1, transposed: 1}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_updates(function, dynamic, steps):
    compiled = pycompile.compile(function, dynamic=dynamic)
    for shape in [(20, 48), (3, 9000)][: 1 + dynamic]:
        want = torch.randn(shape), torch.randn(shape)
        got = fresh_copy(want)
        assert_same((compiled(*got), got), (function(*want), want))
    assert sum(isinstance(step, CopyInto) for step in steps) <= PROGRAMS[function] * pycompile.stats().graphs
    assert not pycompile.stats().eager_frames and steps


def test_tuning_does_not_repeat_an_update(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "ROUNDS", 1)
    check(momentum, torch.randn(20, 48), torch.randn(20, 48), mode="max-autotune")


def test_running_statistics_are_stored_by_the_forward(steps, monkeypatch):
    monkeypatch.setattr(updates, "_copy", lambda writes: writes and pytest.fail("a new value was copied"))
    check(nn.BatchNorm1d(6), leaf(40, 6))
    assert not any(isinstance(step, CopyInto) for step in steps)


def test_a_result_takes_the_memory_of_a_product(steps):
    check(lambda x, w: (x @ w).softmax(1), torch.randn(40, 30), torch.randn(30, 50))
    assert not any(isinstance(step, Allocate) for step in steps)


def test_a_lack_of_memory_after_a_write_is_final():
    def function(x, column):
        x[:2].add_(1)
        return column[:, None, None] * column[:, None] * column * x[0]

    compiled, x = pycompile.compile(function, dynamic=True), torch.zeros(50)
    compiled(x, torch.ones(3))
    with pytest.raises(RuntimeError, match="allocate"):
        compiled(x, torch.ones(2**16))
    assert x[:3].tolist() == [2, 2, 0]
    assert_compiled()


def test_a_result_takes_the_memory_of_a_dead_tensor(steps):
    def function(x, w):
        for _ in range(4):
            x = (x @ w).flip(0).sin()
        return x

    check(function, torch.randn(40, 30), torch.randn(30, 30) / 6)
    assert sum(isinstance(step, Allocate) for step in steps) == 1
