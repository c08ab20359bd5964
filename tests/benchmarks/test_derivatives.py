"""Toy steps, per-sample gradients and `create_graph`: `pytest tests/benchmarks/test_derivatives.py`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled
from torch import nn
from torch.func import functional_call, grad, vmap

import pycompile


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def forward_and_backward(loss, parameters):
    """A step whose `backward()` is outside the compiled function."""

    def step():
        for parameter in parameters:
            parameter.grad = None
        loss().backward()
        return parameters[0].grad

    return step


def three_layers(compile):
    model, x = mlp(16, 32, 32, 1), torch.randn(8, 16)
    return forward_and_backward(compile(lambda: model(x).square().mean()), list(model.parameters()))


def three_operators(compile):
    x = torch.randn(16, requires_grad=True)
    return forward_and_backward(compile(lambda: x.sin().square().sum()), [x])


def attention_over_tiny_matrices(compile):
    q, k, v = parameters = [torch.randn(512, 16, 16, requires_grad=True) for _ in range(3)]
    return forward_and_backward(compile(lambda: ((q @ k.mT / 4).softmax(-1) @ v).square().sum()), parameters)


def clipped_per_sample_gradients(compile):
    model, batch = mlp(64, 128, 128, 10), (torch.randn(128, 64), torch.randint(10, (128,)))
    weights = {name: x.detach() for name, x in model.named_parameters()}
    each = vmap(grad(lambda weights, x, y: F.cross_entropy(functional_call(model, weights, x), y)), (None, 0, 0))

    @compile
    def clipped_sum(x, y):
        flat = [gradient.flatten(1) for gradient in each(weights, x, y).values()]
        scale = sum(rows.square().sum(1) for rows in flat).rsqrt().clamp(max=1)
        return [scale @ rows for rows in flat]

    return lambda: clipped_sum(*batch)


def second_derivatives_from_outside(compile):
    model, x = mlp(2, 64, 64, 64, 1), torch.rand(2048, 2, requires_grad=True)
    field = compile(model)

    def step():
        (slope,) = torch.autograd.grad(field(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((slope[:, 1] - curvature[:, 0]).square().mean(), model[0].weight)

    return step


WORKLOADS = [
    three_layers,
    three_operators,
    attention_over_tiny_matrices,
    clipped_per_sample_gradients,
    second_derivatives_from_outside,
]


@pytest.mark.parametrize("compiler", ["eager", "pycompile"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_step(benchmark, workload, compiler):
    benchmark.group, benchmark.name = workload.__name__, compiler
    step = workload(pycompile.compile if compiler == "pycompile" else lambda function: function)
    result = step()
    benchmark.pedantic(step, rounds=30, iterations=3, warmup_rounds=2)
    if compiler == "pycompile":
        torch.manual_seed(0)
        torch.testing.assert_close(result, workload(lambda function: function)(), rtol=1e-3, atol=1e-4)
        assert_compiled()
