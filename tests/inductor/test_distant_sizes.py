"""What was planned for one size is valid at sizes far from it."""

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate, widened
from helpers import assert_compiled, assert_same

import pycompile


@pytest.mark.parametrize("first", [3, 5000])
def test_a_product_whose_depth_changes(first):
    def function(a, b):
        return a.t() @ b, a[:, 0] @ b

    compiled = pycompile.compile(function)
    for depth in (first, first + 1, 2, 7, 200_001):
        pair = torch.rand(depth, 24) + 1, torch.rand(depth, 40) + 1
        assert_accurate(compiled(*pair), function(*pair), function(*widened(pair)), roundings=32)
    assert_compiled(graphs=2)


@pytest.mark.parametrize("first", [2, 900])
@pytest.mark.parametrize("channels", [1, 16])
def test_a_weight_gradient_whose_batch_changes(channels, first):
    def loss(x, weight):
        return F.conv2d(x, weight, padding=1, groups=16 // channels).square().sum()

    compiled, weight = pycompile.compile(loss), torch.rand(16, channels, 3, 3, requires_grad=True)
    for batch in (first, first + 1, 2, 20_001):
        pair = torch.rand(batch, 16, 2, 2), weight
        runs = (compiled, pair), (loss, pair), (loss, widened(pair))
        assert_accurate(*[torch.autograd.grad(run(*args), args[1]) for run, args in runs], roundings=32)
    assert_compiled(graphs=2)


def test_a_size_from_data_may_be_zero():
    def function(x):
        kept = x[x[:, 0] > 0]
        return kept.t().reshape(-1) * 2, kept.sum(0), kept.repeat(3, 1) + 1

    compiled = pycompile.compile(function, fullgraph=True)
    for x in (torch.randn(9, 4), -torch.ones(9, 4), torch.ones(9, 4)):
        assert_same(compiled(x), function(x), strides=False)
    assert_compiled(graphs=None, fallbacks=None)
