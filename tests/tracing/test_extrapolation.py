"""Operators without a shape rule keep their sizes symbolic."""

import operator_sweep
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, compare, leaf, outcome

import pycompile
from pycompile.graph import TensorMeta, leaves_of
from pycompile.symbolic.expr import evaluate
from pycompile.tracing.dry_run import DryRun, infer_by_running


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
    "inexact scales": lambda x: (
        F.interpolate(x[None], scale_factor=1.7, mode="linear"),
        F.interpolate(x[None, None], scale_factor=(1.3, 0.6), recompute_scale_factor=True),
    ),
    "matrices": lambda x: (torch.block_diag(x, x[0], x.T), torch.linalg.multi_dot([x, x.T, x, x.T])),
    "norms": lambda x: (torch.linalg.matrix_norm(x, 1), torch.linalg.matrix_norm(x[None], -torch.inf, (2, 1), True)),
    "differences": lambda x: (torch.gradient(x, spacing=[2, 0.5]), torch.gradient(x, spacing=None, edge_order=2)),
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


@pytest.fixture
def dry_runs(monkeypatch):
    """The name and the tensors' shapes of each that is made at a point."""
    seen, at = [], DryRun.at

    def noting(run, point):
        tensors = leaves_of(TensorMeta, (run.args, run.kwargs))
        seen.append((str(run.op), [[evaluate(size, point) for size in x.shape] for x in tensors]))
        return at(run, point)

    monkeypatch.setattr(DryRun, "at", noting)
    return seen


def test_the_equal_sizes_of_an_earlier_call_stay_equal_in_the_probes_of_a_later_one(dry_runs):
    def function(a, b):
        return torch.linalg.solve_triangular(a, b, upper=True), torch.fft.fft(b.T).real * 1

    compiled = pycompile.compile(function, dynamic=True, backend="prims")
    for n, k in ((5, 6), (31, 9)):
        compare(function, compiled, torch.eye(n) * 2, torch.randn(n, k))
    assert_compiled(fallbacks=None)
    solved = [shapes for name, shapes in dry_runs if "solve" in name]
    assert len(solved) > 2 and all(a[0] == a[1] == b[0] for a, b in solved)


def test_a_size_that_was_found_equal_to_another_does_not_enter_a_guard():
    def function(x, sizes):
        return F.adaptive_max_pool3d(x, sizes)

    compiled = pycompile.compile(function, dynamic=True, backend="prims")
    for shape in ((3, 4, 4, 6), (3, 31, 31, 9)):
        compare(function, compiled, leaf(*shape), (2, 3, None))
    assert_compiled(graphs=None, fallbacks=None)


def test_a_backward_kernel_is_probed_only_behind_its_forward(dry_runs):
    def direct(x, distances):
        return torch.ops.aten._pdist_backward(distances, x, 2.0, distances)

    compare(direct, pycompile.compile(direct, dynamic=True, backend="prims"), torch.randn(4, 9), torch.ones(6))
    assert not dry_runs
    compare(F.pdist, pycompile.compile(lambda x: F.pdist(x), dynamic=True, backend="prims"), leaf(4, 9))
    assert_compiled(graphs=2, fallbacks=None)
    probes = [shapes for name, shapes in dry_runs if "backward" in name]
    assert len(probes) > 1 and all([rows * (rows - 1) // 2] == pairs for pairs, (rows, _), _ in probes)


def test_a_formula_names_no_symbol_that_the_call_has_fixed():
    def pool(x, sizes):
        return F.adaptive_max_pool3d(x, sizes)

    compare(pool, pycompile.compile(pool, dynamic=True, backend="prims"), leaf(3, 4, 4, 6), (3, None, 2))
    assert_compiled()


def test_a_dry_run_has_valid_pivots():
    square = TensorMeta((4, 4), torch.float64, torch.device("cpu"), (4, 1))
    results = infer_by_running(torch.ops.aten.lu_unpack.default, (square, square.like((4,), torch.int32)), {}, False)
    assert [x.shape for x in results] == [(4, 4)] * 3


def test_the_sweep_tells_which_operators_specialize():
    assert [operator_sweep.judge_sizes(name) for name in ("fft.rfft", "unbind")] == ["symbolic", "specialized"]
