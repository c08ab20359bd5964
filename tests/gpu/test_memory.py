import gc

import pytest
import torch
from gpu.models import encoder_layer
from helpers import assert_compiled

import pycompile

pytestmark = pytest.mark.usefixtures("cuda_only")


@pytest.fixture(autouse=True)
def no_collector():
    """Memory that only the cyclic collector would free is a leak: it does not know that the GPU is full."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def training_step(model, x):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(x).float().square().mean()
    loss.backward()


def peak_of(function, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*arguments)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_memory_stays_flat_over_many_steps(mode, device):
    model = pycompile.compile(encoder_layer(dropout=0.1).to(device), mode=mode)
    held = []
    for _ in range(60):
        training_step(model, torch.randn(16, 128, 64, device=device))
        held.append(torch.cuda.memory_allocated())
    assert max(held[30:]) <= max(held[10:30]), held
    assert_compiled(fallbacks=None)


def test_a_training_step_needs_about_eagers_memory(device):
    model, x = encoder_layer(dropout=0.1).to(device), torch.randn(64, 512, 64, device=device)
    peaks = []
    for each in (pycompile.compile(model), model):
        training_step(each, x)
        peaks.append(peak_of(training_step, each, x))
    assert peaks[0] <= 1.1 * peaks[1]
    assert_compiled(fallbacks=None)


def test_running_out_of_memory_in_a_backward_is_eagers_error(device):
    vast = torch.zeros(1, device=device, requires_grad=True).expand(2**38)  # its gradient would take a terabyte
    function = pycompile.compile(lambda x: x[:8].sin().sum())
    loss = function(vast)
    assert_compiled(fallbacks=None)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
