"""A backward with `create_graph` is compiled, and so are its own backwards."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, leaf, outcome
from torch import nn

import pycompile
from pycompile.autograd.rerun import RerunBuilder
from pycompile.autograd.runtime import replay


@pytest.fixture
def builds(monkeypatch):
    """The requests that are compiled. A replay fails the test."""
    requests, build = [], RerunBuilder.__call__

    def listed(self, calls, request, sizes):
        requests.append(request)
        return build(self, calls, request, sizes)

    monkeypatch.setattr(RerunBuilder, "__call__", listed)
    monkeypatch.delattr(replay, "run_again")
    return requests


def slope(y, x):
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


def test_to_the_third_order_at_any_size_and_from_the_cache(builds):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def derivatives(function, rows):
        torch.manual_seed(0)
        x = leaf(rows, 2, dtype=torch.float64)
        curvature = slope(slope(function(x), x), x)
        return curvature, torch.autograd.grad(curvature.square().sum(), [x, *model.parameters()])

    counts = []
    for _ in range(2):
        pycompile.reset()
        compiled = pycompile.compile(model, dynamic=True)
        for rows in (5, 300):
            assert_same(derivatives(compiled, rows), derivatives(model, rows), strides=False)
            counts.append(len(builds))
        assert_compiled()
    assert len(set(counts)) == 1 and len(builds[0].leaves) == 1, "the weights' gradients were not asked for"


def test_sizes_that_only_a_second_derivative_fixes(builds):
    def story(compile):
        function = compile(lambda x: x.prod(0).sum() + x.roll(1, 0).cumsum(0).square().mean(), dynamic=True)
        results = []
        for rows in (4, 2, 9, 4):
            x = leaf(rows, 3)
            results.append(torch.autograd.grad(slope(function(x), x).square().sum(), x))
        return results

    check_story(story, graphs=None, fallbacks=None, backend="aot_eager")
    assert builds


def test_running_statistics_are_updated_once(builds):
    def story(compile):
        critic = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, inplace=True))
        x = leaf(3, 2, 5, 5)
        slope(compile(critic)(x), x).square().sum().backward()
        return critic.state_dict(), critic[0].weight.grad, critic[1].weight.grad

    check_story(story, graphs=1, fallbacks=None, backend="prims")
    assert builds


@pytest.mark.parametrize("at_first", [False, True])
def test_a_weight_that_is_toggled_between_all_passes(builds, at_first):
    def story(compile):
        x, weight = leaf(4), torch.randn(4).requires_grad_(at_first)
        y = compile(lambda x, weight: (x * weight).tanh() * weight.exp())(x, weight)
        weight.requires_grad_(not at_first)
        curvature = slope(slope(y, x), x)
        return torch.autograd.grad(curvature.sum(), [x, weight.requires_grad_()])

    check_story(story, graphs=1, backend="aot_eager")
    assert builds


def test_what_cannot_be_compiled_is_replayed_and_counted():
    def story(compile):
        q = leaf(1, 2, 4, 8)
        first = slope(compile(lambda q: F.scaled_dot_product_attention(q, q, q))(q), q)
        return first, outcome(first.sum().backward)  # eager has no second derivative of this kernel

    check_story(story, graphs=1, eager_frames=1)


def test_anomaly_detection_replays_by_design():
    def story(compile):
        y = compile(torch.tanh)(x := leaf(4))
        with torch.autograd.set_detect_anomaly(True):
            return slope(y, x)

    check_story(story, graphs=1)
