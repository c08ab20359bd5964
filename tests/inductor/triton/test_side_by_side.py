"""Horizontal fusion: equal kernels on different tensors share a launch."""

import pytest
import torch
from helpers import assert_compiled, check, compare

import pycompile
from pycompile.inductor.passes import horizontal


def tensors(*shapes):
    return [torch.randn(shape) for shape in shapes]


def test_tensors_of_different_sizes_share_a_launch(listed_kernels):
    check(lambda xs: [x.sin() * 2 for x in xs], tensors((8,), (3000,), (40, 56), (5, 8, 16), (1024,)))
    assert len(listed_kernels) == 1


def test_sizes_that_change(listed_kernels):
    def function(xs, scale):
        return [(x * scale).softmax(1) for x in xs], [x.t().contiguous() + 1 for x in xs]

    compiled = pycompile.compile(function, dynamic=True)
    compare(function, compiled, tensors((20, 33), (50, 70), (19, 18)), 0.5)
    compare(function, compiled, tensors((3001, 5), (2, 2500), (129, 257)), 0.5)
    assert_compiled()
    assert len(listed_kernels) == 2


def test_rows_of_different_lengths(listed_kernels):
    check(lambda xs: [x.exp().sum(1) for x in xs], tensors((16, 24), (8, 400), (200, 16)))
    assert len(listed_kernels) == 1


def test_a_kernel_waits_for_the_equal_one_that_it_depends_on():
    def function(x, y, weight):
        for _ in range(3):
            x, y = (x @ weight).tanh(), (y @ weight).tanh()
        return x, y

    check(function, *tensors((64, 32), (48, 32)), torch.randn(32, 32) / 6)


def test_a_read_stays_before_a_write_in_place():
    def function(table, other, index):
        before = table.exp()
        table[index] = 5.0
        return before, table.exp(), (other @ other).exp()

    check(function, *tensors((64, 8), (32, 32)), torch.tensor([3, 9]))


def test_the_pieces_of_a_concatenation_share_a_launch(listed_kernels):
    check(lambda xs: torch.cat([x.cos() for x in xs])[1:], tensors((16,), (48,), (800,), (24,), (72,)))
    assert len(listed_kernels) <= 2


@pytest.mark.parametrize(("count", "limit", "launches"), [(70, horizontal.MAX_BYTES, 2), (6, 2048, 3)])
def test_a_launch_has_limits(count, limit, launches, monkeypatch, listed_kernels):
    monkeypatch.setattr(horizontal, "MAX_BYTES", limit)
    check(lambda xs: [x + 1 for x in xs], tensors(*[(128,)] * count))
    assert len(listed_kernels) == launches


def test_an_optimizer_step_is_one_launch_that_writes_in_place(listed_kernels):
    def step(parameters, gradients, velocities):
        for parameter, gradient, velocity in zip(parameters, gradients, velocities, strict=True):
            parameter.sub_(velocity.mul_(0.9).add_(gradient), alpha=0.1)

    check(step, *[tensors((16, 8), (4000,), (64,)) for _ in range(3)])
    assert len(listed_kernels) == 1
