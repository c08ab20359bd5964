"""The judge of accuracy accepts rounding, and nothing else."""

import pytest
import torch
from accuracy import assert_accurate, widened


def test_another_order_of_summation_is_accepted():
    x = torch.randn(1000, 7)
    assert_accurate(x.flip(0).sum(0), x.sum(0), widened(x).sum(0))


def test_a_running_sum_in_float32_is_refused():
    x = torch.full((100_000,), 0.1)
    running = torch.tensor(x.numpy().cumsum()[-1])
    with pytest.raises(AssertionError, match="from float64"):
        assert_accurate(running, x.sum(), widened(x).sum())


@pytest.mark.parametrize(
    "got",
    [
        [torch.tensor([1.0, torch.nan]), torch.tensor([3]), None],
        [torch.tensor([1.0, 2.0001]), torch.tensor([3]), None],
        [torch.tensor([1.0, 2.0]).double(), torch.tensor([3]), None],
        [torch.tensor([1.0, 2.0]), torch.tensor([4]), None],
        [torch.tensor([1.0, 2.0]), torch.tensor([3]), torch.zeros(1)],
        [torch.tensor([1.0, 2.0]), torch.tensor([3])],
    ],
)
def test_other_differences_are_refused(got):
    eager = [torch.tensor([1.0, 2.0]), torch.tensor([3]), None]
    with pytest.raises(AssertionError):
        assert_accurate(got, eager, widened(eager))


def test_an_overflow_may_be_eagers_or_be_avoided():
    eager, exact = torch.tensor([torch.inf, 1.0]), torch.tensor([1e30, 1.0], dtype=torch.float64)
    assert_accurate(eager, eager, exact)
    assert_accurate(exact.float(), eager, exact)
    with pytest.raises(AssertionError, match="other places"):
        assert_accurate(-eager, eager, exact)
