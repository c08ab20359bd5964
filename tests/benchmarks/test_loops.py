"""Loops over time, with gradients: how compile time grows with their trips, and their speed beside eager."""

import functools
import uuid

import pytest
import torch
from helpers import assert_compiled, leaf
from torch import nn

import pycompile


def scan(decay, drive):
    state, states = torch.zeros_like(drive[0]), []
    for t in range(len(drive)):
        state = decay[t] * state + drive[t]
        states.append(state.tanh())
    return torch.stack(states)


def scan_step(function, steps):
    inputs = [torch.rand(steps, 4, 64, requires_grad=True) for _ in range(2)]
    return lambda: torch.autograd.grad(function(*inputs).sum(), inputs)


@pytest.mark.parametrize("steps", [32, 4096])
def test_compiling_a_scan(benchmark, steps, monkeypatch, tmp_path):
    benchmark.group, benchmark.name = "compiling a scan", f"{steps} steps"

    def start_afresh():
        monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / uuid.uuid4().hex))
        pycompile.reset()

    pycompile.compile(lambda x: x.cos())(leaf(3)).sum().backward()  # imports
    benchmark.pedantic(lambda: scan_step(pycompile.compile(scan), steps)(), setup=start_afresh, rounds=2)
    assert_compiled()


@pytest.mark.parametrize("runner", ["eager", "pycompile"])
def test_a_scan_of_4096_steps(benchmark, runner):
    benchmark.group, benchmark.name = "a scan of 4,096 steps", runner
    step = scan_step(pycompile.compile(scan) if runner == "pycompile" else scan, 4096)
    benchmark.pedantic(step, warmup_rounds=runner == "pycompile", rounds=5 if runner == "pycompile" else 1)
    assert_compiled(graphs=int(runner == "pycompile"))


@pytest.mark.parametrize("runner", ["eager", "pycompile"])
@pytest.mark.parametrize(("batch", "width"), [(4, 64), (32, 256)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_of_any_length(benchmark, kind, batch, width, runner):
    benchmark.group, benchmark.name = f"{kind.__name__}, 64 steps of {batch} x {width}", runner
    layer, x = kind(width, width), torch.randn(64, batch, width)
    pycompile.mark_dynamic(x, 0)
    run = pycompile.compile(layer) if runner == "pycompile" else layer
    gradients = functools.partial(torch.autograd.grad, inputs=list(layer.parameters()))
    benchmark.pedantic(lambda: gradients(run(x)[0].square().mean()), warmup_rounds=2, rounds=7)
    assert_compiled(graphs=int(runner == "pycompile"))
