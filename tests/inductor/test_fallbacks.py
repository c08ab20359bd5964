"""What `stats().fallbacks` counts."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check, leaf

import pycompile


def write_through_strides(x):
    y = x + 1
    y.as_strided((2, 2), (5, 2)).mul_(2)
    return y


COUNTED = {
    "aten.addmm.default": (lambda x: torch.addmm(x, x, x), torch.ones(4, 4, dtype=torch.int64)),
    "aten.baddbmm.default": (lambda x: torch.baddbmm(x, x, x), torch.ones(2, 4, 4, dtype=torch.complex64)),
    "aten.convolution.default": (lambda x: F.conv2d(x, x), torch.ones(2, 2, 3, 3, dtype=torch.int64)),
    "pycompile.autograd.views.write_strided": (write_through_strides, torch.randn(4, 4)),
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_call_that_has_no_lowering_counts_whatever_its_name(name):
    check(*COUNTED[name], fallbacks=None)
    assert pycompile.stats().fallbacks[name] == 1


def test_library_calls_that_are_chosen_for_speed_do_not_count():
    def function(x):
        return F.conv2d(x, x), x[0, 0] @ x[0, 0].t(), F.scaled_dot_product_attention(x, x, x)

    check(function, leaf(2, 2, 30, 30, dtype=torch.float64), fallbacks=0)
