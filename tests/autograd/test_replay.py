"""`create_graph` runs the forward again, which must then be as it was the first time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, leaf, outcome
from torch import nn

import pycompile


def penalize(y, x):
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope, x.grad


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


@torch.library.custom_op("pycompile_tests::replayed_noise", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise_like.register_fake(lambda x: torch.empty_like(x))


def test_a_custom_operator_draws_the_same_random_numbers():
    def story(compile):
        y = compile(lambda x: x.sin() * noise_like(x.detach()))(x := leaf(8))
        return penalize(y, x), torch.rand(2)

    check_story(story, graphs=1, fallbacks=None)


def slope_without_gradients(ctx, gradient):
    with torch.no_grad():
        slope = 2 * ctx.saved_tensors[0]
    return gradient * slope


def slope_by_grad_mode(ctx, gradient):
    (x,) = ctx.saved_tensors
    return gradient * 2 * (x if torch.is_grad_enabled() else x.detach())


BACKWARDS = {
    "no_grad": slope_without_gradients,
    "is_grad_enabled": slope_by_grad_mode,
    "once_differentiable": torch.autograd.function.once_differentiable(slope_by_grad_mode),
}


@pytest.mark.parametrize("outer", [torch.sin, torch.neg])  # whether the Function's gradient requires one itself
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_custom_backward_has_eagers_grad_mode(name, outer):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        backward = staticmethod(BACKWARDS[name])

    def story(compile):
        y = compile(lambda x: outer(Square.apply(x.sin())))(x := leaf(8))
        return outcome(penalize, y, x)

    check_story(story, graphs=1, eager_frames=int(name == "once_differentiable" and outer is torch.sin))


def test_a_custom_backward_that_cannot_be_differentiated_stays_in_the_graph():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return torch.mul(gradient * 2, ctx.saved_tensors[0], out=torch.empty_like(gradient))

    def story(compile):
        function, x = compile(lambda x: Square.apply(x.sin()).sum()), leaf(8)
        return torch.autograd.grad(function(x), x), outcome(penalize, function(x), x)[0]

    check_story(story, graphs=1, eager_frames=1)


def test_only_the_written_inputs_that_matter_are_copied_for_a_replay():
    def function(x, count, average, scale, position, table):
        count += 1
        average.lerp_(x.detach().mean(0), 0.1)
        y = (x + scale).sin() + table[position]
        scale.mul_(2), position.add_(1)
        return y

    def story(compile):
        state = [torch.tensor(0), torch.zeros(8), torch.randn(8), torch.tensor([2])]
        y = compile(function)(x := leaf(4, 8), *state, torch.randn(3, 8))
        if snapshot := getattr(y.grad_fn, "snapshot", None):
            are_copied.extend(all(kept is not tensor for kept in snapshot.inputs) for tensor in state)
        return penalize(y, x), state

    are_copied = []
    check_story(story, graphs=1)
    assert are_copied == [False, False, True, True]
