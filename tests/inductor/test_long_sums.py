"""A sum is accurate at any length, whatever length it was compiled for."""

import pytest
import torch
from accuracy import assert_accurate
from helpers import assert_compiled, assert_same, compare

import pycompile
from pycompile.inductor.cpp.printer import NestPrinter

SUMS = {
    "columns": (lambda x: x.sum(0), lambda n: (n, 16)),
    "spread of columns": (lambda x: x.std(0), lambda n: (n, 16)),
    "rows": (lambda x: x.sum(1), lambda n: (2, 8 * n + 3)),
    "products": (lambda x: (x * x).mean(), lambda n: (8 * n + 3,)),
    "exponentials": (lambda x: x.logsumexp(0) - 100, lambda n: (n, 16)),
    "short runs": (lambda x: x.sum((0, 2)), lambda n: (n, 2, 9)),
    "runs shorter than a vector": (lambda x: x[..., 1:].sum(), lambda n: (n, 7)),
}


@pytest.mark.parametrize("first", [16, 700])
@pytest.mark.parametrize("name", SUMS)
def test_accuracy_does_not_depend_on_the_example(name, first):
    function, shape = SUMS[name]
    compiled = pycompile.compile(function)
    for length in (first, first + 1, 300_001, 5, 4096):
        x = torch.rand(shape(length)) / 8 + 100.1
        assert_accurate(compiled(x), function(x), function(x.double()), scale=10)
    assert_compiled(graphs=None)
    assert pycompile.stats().graphs <= 3


def test_several_vectors_of_columns_are_reduced_at_once(monkeypatch):
    def reduce(x, w):
        return (x * w).sum(0), x.amax(0), x[:40].double().sum(0)

    counts, jammed = [], NestPrinter.jammed
    monkeypatch.setattr(NestPrinter, "jammed", lambda self, count: counts.append(count) or jammed(self, count))
    compiled = pycompile.compile(reduce, dynamic=True)
    for rows, columns in ((150, 2011), (1001, 75), (41, 3)):
        compare(reduce, compiled, torch.randn(rows, columns), torch.randn(columns))
    assert_compiled()
    assert counts


def test_columns_that_do_not_fill_a_vector():
    compiled = pycompile.compile(lambda x: x.sum(0), dynamic=True)
    for shape in ((5, 10), (3, 29), (1000, 43)):
        x = torch.randn(shape)
        assert_same(compiled(x), x.sum(0))
    assert_compiled()


def test_columns_with_two_reduced_axes_that_do_not_merge():
    def function(x):
        return x[:, 1:].sum((0, 1))

    x = torch.full((2, 100_000, 16), 100.1)
    assert_accurate(pycompile.compile(function)(x), function(x), function(x.double()))
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_and_nans_pass_through_a_long_sum(dtype):
    compiled, x = pycompile.compile(lambda x: x.sum(0), dynamic=True), torch.ones(1500, 16, dtype=dtype)
    x[0, :2], x[900, 1:3], x[600, 3], x[:2, 4] = torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max
    for rows in (9, 1500):
        assert_same(compiled(x[:rows]), x[:rows].sum(0))
    assert_compiled()
