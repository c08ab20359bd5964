"""Results that fit their dtype, though a step on the way to them does not."""

import pytest
import torch
from accuracy import assert_accurate, widened
from helpers import assert_compiled

import pycompile


def check_accurate(function, *batches, fallbacks=0, **options):
    compiled = pycompile.compile(function, dynamic=True, **options)
    for arguments in batches:
        eager = function(*arguments)
        assert all(x.isfinite().all() for x in eager)
        assert_accurate(compiled(*arguments), eager, function(*widened(arguments)))
    assert_compiled(fallbacks=fallbacks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spread_of_huge_tiny_and_nearly_equal_values(dtype):
    rows = [torch.randn(3, 40) * 1e20, torch.randn(5, 9) * 1e-25, torch.randn(4, 40_001) + 1e6]
    check_accurate(lambda x: (x.std(1), x.std(), *torch.std_mean(x, 0)), *[[x.to(dtype)] for x in rows])


def test_variance_whose_sum_of_squares_overflows():
    check_accurate(lambda x: torch.var_mean(x, 1), [torch.randn(3, 40) * 5e18], [torch.randn(2, 5000) * 1e18])


@pytest.mark.parametrize("mode", ["default", "max-autotune"])
def test_a_float16_product_is_scaled_before_it_is_rounded(mode):
    def scores(bias, a, b):
        return torch.baddbmm(bias, a, b, beta=0, alpha=0.125), torch.addmm(bias, a[0], b[0], alpha=1 / 64)

    def operands(length):
        return [torch.full(shape, 40.0).half() for shape in ((length,), (3, length, 64), (3, 64, length))]

    check_accurate(scores, operands(48), operands(131), fallbacks=2, mode=mode)


@pytest.mark.parametrize("backend", ["prims", "inductor"])
def test_a_scalar_that_fits_only_an_unsigned_integer(backend):
    check_accurate(lambda x: (x * (2**63 + 5), x.int() + (2**64 - 1)), [torch.arange(5)], backend=backend)
