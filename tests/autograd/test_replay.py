"""`create_graph` runs the forward again, which must then be as it was the first time."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, leaf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile


def penalize(y, x):
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope, x.grad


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
def test_the_forwards_settings_hold(name):
    setting, function = SETTINGS[name]

    def story(compile):
        x = leaf(1, 2, 8, 16)
        with setting():
            y = compile(lambda x: function(x) * x[..., :1])(x)
        return penalize(y, x), torch.get_default_dtype(), torch.backends.cuda.flash_sdp_enabled()

    check_story(story, graphs=1, breaks=0)


@pytest.mark.parametrize("at_first", [False, True])
def test_weights_that_are_frozen_or_thawed_after_the_forward(at_first):
    def story(compile):
        critic = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)).requires_grad_(at_first)
        y = compile(critic)(x := leaf(4, 8))
        critic.requires_grad_(not at_first)
        return penalize(y, x), [(p.requires_grad, p.grad) for p in critic.parameters()]

    check_story(story, graphs=1, breaks=0)


DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "channel dropout": lambda x: F.dropout1d(x),
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "uniform_": lambda x: x * torch.empty_like(x).uniform_(),
    "normal_": lambda x: x * torch.empty_like(x).normal_(),
    "bernoulli_": lambda x: x * torch.empty_like(x).bernoulli_(),
    "out": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5), out=torch.empty_like(x)),
    "factories": lambda x: x * torch.rand(x.shape) * torch.randn_like(x) * torch.randint(9, x.shape),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_same_random_numbers_are_drawn(name):
    x = leaf(16, 8)
    y = pycompile.compile(lambda x: DRAWS[name](x.sin()))(x).sum()
    plain, state = torch.autograd.grad(y, x, retain_graph=True)[0], torch.get_rng_state()
    assert_same(torch.autograd.grad(y, x, create_graph=True)[0].detach(), plain)
    assert torch.equal(torch.get_rng_state(), state)
    assert_compiled(fallbacks=None)


def test_a_value_is_written_after_a_graph_break():
    def story(compile):
        first, second = nn.Linear(8, 8), nn.Linear(8, 1)

        def critic(x):
            hidden = first(x.sin())
            pycompile.graph_break()
            skip = hidden * 2
            pycompile.graph_break()
            hidden += x
            return second(hidden.tanh() * skip)

        return penalize(compile(critic)(x := leaf(4, 8)), x), first.weight.grad

    check_story(story, graphs=3, breaks=2)


def test_only_inputs_that_the_gradient_depends_on_must_stay_unchanged():
    def story(compile):
        x, offset, other = leaf(4), torch.randn(4), leaf(4)
        y, _ = compile(lambda x, offset, other: (x.sin() + offset, other.cos()))(x, offset, other)
        with torch.no_grad():
            offset.zero_(), other.zero_()
        return penalize(y, x)

    check_story(story, graphs=1, breaks=0)
