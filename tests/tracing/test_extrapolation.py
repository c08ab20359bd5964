"""Operators without a shape rule keep their sizes symbolic."""

import operator_sweep
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, compare, leaf, outcome

import pycompile


def definite(x):
    return x @ x.T + torch.eye(len(x))


CALLS = {
    "fourier": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2) + torch.fft.rfft2(x).abs().mean(),
    "factors": lambda x: (torch.linalg.cholesky(definite(x)), torch.linalg.solve(definite(x), x)),
    "singular values": lambda x: torch.linalg.svdvals(x),
    "pairs": lambda x: F.pdist(x.detach()),
    "padding": lambda x: F.unfold(F.pad(x[None, None], (1, 2, 0, 1), "reflect"), 3, stride=2),
    "moments": lambda x: (x.var(), x.std(0, False), *torch.var_mean(x, -1, keepdim=True), (x * 0).std(correction=1.5)),
    "selection": lambda x: (x.masked_select(x[0] > 0), x.sgn() * x, torch.kron(x[:2], x)),
    "spectrogram": lambda x: torch.stft(x, 8, 3, 5, x.new_ones(5).cumsum(0), normalized=True, return_complex=True),
    "resampling": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="nearest-exact"),
    "pooling": lambda x: F.adaptive_avg_pool1d(x, 4),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_distant_sizes(name):
    compiled = pycompile.compile(CALLS[name], dynamic=True, fullgraph=True, backend="prims")
    for shape in ((5, 9), (6, 11), (40, 103)):
        compare(CALLS[name], compiled, leaf(*shape, dtype=torch.float64))
    assert_compiled(fallbacks=None)


def test_a_wrong_formula_costs_a_graph_and_a_bad_size_raises():
    """The number of singular values is the smaller size, and a reflection must be shorter than its row."""

    def function(x):
        return torch.linalg.svdvals(x) * 2, F.pad(x, (3, 3), "reflect")

    for _ in range(2):  # and from the cache
        pycompile.reset()
        compiled = pycompile.compile(function, dynamic=True)
        for x in map(torch.randn, ((5, 20), (7, 30), (20, 5), (30, 8))):
            compare(function, compiled, x)
        assert_compiled(graphs=2, fallbacks=None)
    assert pycompile.stats().traces == 0
    assert_same(outcome(compiled, torch.ones(9, 3)), outcome(function, torch.ones(9, 3)))


def test_the_sweep_tells_which_operators_specialize():
    assert [operator_sweep.judge_sizes(name) for name in ("fft.rfft", "unbind")] == ["symbolic", "specialized"]
