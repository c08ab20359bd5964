"""Writes to inputs on a GPU: they go straight into them, move their versions, and are never made twice."""

import gc

import pytest
import torch
from gpu.stories import assert_value, expecting_replays
from helpers import assert_compiled
from torch import nn

import pycompile
from pycompile.inductor import compiler
from pycompile.runtime import updates
from pycompile.runtime.plan import load_plan
from pycompile.runtime.plan.steps import Allocate, CallTorch, CopyInto, LaunchTriton

pytestmark = pytest.mark.usefixtures("cuda_only")


@pytest.fixture
def steps(monkeypatch):
    """Those of all the plans that are compiled during the test."""
    found = []
    monkeypatch.setattr(
        compiler, "load_plan", lambda plan, *rest: (found.extend(plan.steps), load_plan(plan, *rest))[1]
    )
    return found


def copies_among(steps):
    grouped = [x for x in steps if isinstance(x, CallTorch) and x.function.value is torch._foreach_copy_]
    return [len(x.arguments[0]) for x in grouped] + [1 for x in steps if isinstance(x, CopyInto)]


def test_an_optimizer_writes_into_its_parameters_and_state(device, steps):
    weights = [nn.Parameter(torch.ones(300, 40 + n, device=device)) for n in range(4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW(weights, lr=0.25, weight_decay=0)
    optimizer.step()
    step, version = pycompile.compile(optimizer.step), weights[0]._version
    gc.collect()  # or what earlier tests have left is freed during the step
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    assert torch.cuda.max_memory_allocated() - before < weights[0].nbytes
    assert not copies_among(steps) and weights[0]._version > version
    assert_value(all(torch.allclose(weight, torch.tensor(0.5, device=device)) for weight in weights))
    assert pycompile.stats().graphs and not pycompile.stats().eager_frames


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_token_goes_into_a_cache_without_a_log_and_moves_its_version(mode, device, steps):
    def attend(cache, position, key):
        cache.index_copy_(0, position, key)
        return cache @ key.t()

    compiled, cache = pycompile.compile(attend, mode=mode), torch.zeros(512, 64, device=device)
    with expecting_replays(3 if mode == "reduce-overhead" else 0, device):
        for position in range(5):
            version = cache._version
            compiled(cache, torch.tensor([position], device=device), torch.ones(1, 64, device=device))
            assert cache._version > version
    assert_value(cache.sum() == 5 * 64)
    assert not copies_among(steps) and not any(isinstance(x, Allocate) and x.dtype == torch.int64 for x in steps)
    assert_compiled()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_batch_norm_updates_its_statistics_in_place(mode, device, steps, monkeypatch):
    monkeypatch.setattr(updates, "_copy", lambda writes: writes and pytest.fail("a new value was copied"))
    model = nn.Sequential(nn.BatchNorm2d(8, momentum=0.5), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(device)
    compiled, x = pycompile.compile(model, mode=mode), torch.ones(4, 8, 9, 9, device=device)
    for _ in range(4):
        version = model[0].num_batches_tracked._version
        compiled(x).sum().backward()
        assert model[0].num_batches_tracked._version > version
    assert_value((model[0].running_mean == 15 / 16).all() and model[2].num_batches_tracked == 4)
    assert not copies_among(steps)
    assert_compiled()


def test_copies_that_remain_take_one_launch_for_each_dtype(device, steps):
    def reverse(tensors):
        for x in tensors:
            x.copy_(x.flip(0))

    tensors = [torch.arange(50 + n, device=device).to((torch.float32, torch.int64)[n % 2]) for n in range(6)]
    pycompile.compile(reverse)(tensors)
    assert_value(all(x[0] == len(x) - 1 for x in tensors))
    assert copies_among(steps) == [3, 3]
    assert_compiled()


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x[:2].add_(1)], ids=["whole", "in part"])
def test_running_out_of_memory_after_a_write_does_not_repeat_it(write, device, steps):
    def function(x, column):
        write(x)
        return (column * x[0]) @ column.t()

    compiled, x = pycompile.compile(function, dynamic=True), torch.zeros(50, 8, device=device)
    compiled(x, torch.ones(9, 8, device=device))
    before = x._version
    compiled(x, torch.ones(9, 8, device=device))
    per_call, before = x._version - before, x._version
    with pytest.raises(torch.OutOfMemoryError):
        compiled(x, torch.ones(2**20, 8, device=device))
    assert x._version == before + per_call and any(isinstance(step, LaunchTriton) for step in steps)
    assert_value(x[0, 0] == 3)
    assert not copies_among(steps)
    assert_compiled()


def test_a_write_waits_for_a_call_that_may_raise(device, steps):
    def function(x, weights):
        x.add_(1)
        return torch.multinomial(weights * x.sum(), 1)

    x = torch.zeros(50, device=device)
    pycompile.compile(function)(x, torch.ones(7, device=device))
    assert copies_among(steps) == [1]
    assert_value((x == 1).all())
    assert_compiled(fallbacks=1)
