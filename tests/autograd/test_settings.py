"""What is run again, made later or made on another thread has the settings of the call that it is for."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, forget_stored_variants, leaf
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile
from pycompile.autograd import training
from pycompile.capture.dispatch.background import workers
from pycompile.tracing.modes import flushes_denormals


@contextlib.contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


SETTINGS = {
    "flush-denormal": (flushing_denormals, lambda x: x * (x.detach() * 1e-20 * 1e-20 == 0)),
    "attention": (lambda: sdpa_kernel(SDPBackend.MATH), lambda x: F.scaled_dot_product_attention(x, x, x).square()),
    "default dtype": (doubles_by_default, lambda x: (x * (torch.arange(16) / 3 + 1e9 - 1e9)).sin()),
    "autocast": (lambda: torch.autocast("cpu"), lambda x: (x @ torch.full((16, 1), 1.003)).float() - x.sum(-1, True)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_second_derivative_has_the_settings_of_the_forward(name):
    setting, function = SETTINGS[name]

    def story(compile):
        x = leaf(1, 2, 8, 16)
        with setting():
            y = compile(lambda x: function(x) * x[..., :1])(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, torch.get_default_dtype(), torch.backends.cuda.flash_sdp_enabled()

    check_story(story, graphs=1, breaks=0)


def test_the_default_dtype_changes_before_the_background_starts():
    def function(x):
        return x + (torch.arange(4) / 3 + 1e9 - 1e9) + torch.ones(4)

    forget_stored_variants()
    compiled, x, allowed = pycompile.compile(function, background=True), torch.zeros(4), threading.Event()
    workers.pool.submit(allowed.wait)
    try:
        with doubles_by_default():
            compiled(x)
    finally:
        allowed.set()
    workers.latest.result()
    with doubles_by_default():
        assert_same(compiled(x), function(x))
    assert_compiled()


def test_the_background_flushes_denormals_as_its_caller_does():
    with flushing_denormals():
        flushed = workers.start(flushes_denormals)
    assert (flushed.result(), workers.start(flushes_denormals).result()) == (True, False)


def test_a_backward_is_built_under_the_settings_of_its_forward(monkeypatch):
    seen, prune = [], training.pruned

    def spy(*args):
        seen.append((flushes_denormals(), torch.get_default_dtype()))
        return prune(*args)

    forget_stored_variants()
    monkeypatch.setattr(training, "pruned", spy)
    x = leaf(4)
    with flushing_denormals(), doubles_by_default():
        y = pycompile.compile(lambda x: x.sin().sum())(x)
    y.backward()
    assert seen == [(True, torch.float64)] and not flushes_denormals() and torch.get_default_dtype() == torch.float32
    assert_same(x.grad, x.detach().cos())
    assert_compiled()


def test_gradients_that_are_turned_on_inside_inference_mode_stay_off():
    def function(x):
        y = x.sin()
        with torch.enable_grad():
            z = (x * y).sum()
        return z, z.requires_grad

    def story(compile):
        x = leaf(4)
        with torch.inference_mode():
            return compile(function)(x)

    check_story(story, breaks=1)
