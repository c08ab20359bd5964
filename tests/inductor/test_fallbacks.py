"""What `stats().fallbacks` counts."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, forget_stored_variants, leaf

import pycompile
from pycompile.capture.dispatch.background import workers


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


def in_both_passes(x):
    return x.kthvalue(2).values.digamma()


def count_of_a_step(function, **options):
    pycompile.reset()
    compiled = pycompile.compile(function, **options)
    x = leaf(3, 5)
    compiled(x)
    if options.get("background"):
        workers.latest.result()
    compiled(x).sum().backward()
    assert_compiled(fallbacks=None)
    return pycompile.stats().fallbacks


@pytest.mark.parametrize("options", [{"background": True}, {"verify": True}])
def test_fallbacks_count_once_however_the_code_is_made(options):
    forget_stored_variants()
    want = count_of_a_step(in_both_passes)
    assert want["aten.kthvalue.default"] == 1 and want["aten.polygamma.default"] == 1
    for _ in range(2):  # the second time, from the cache if it was stored
        assert count_of_a_step(in_both_passes, **options) == want


def test_the_fallbacks_of_all_segments_and_subgraphs_count():
    def function(x):
        row = x.kthvalue(1).values
        return torch.cond(x.sum() > 0, lambda x: x.sort().values, lambda x: x.cummax(0).values, (row,))

    check(function, torch.randn(3, 5), fallbacks=None)
    assert pycompile.stats().fallbacks == {f"aten.{name}.default": 1 for name in ("kthvalue", "sort", "cummax")}


def test_a_variant_from_the_background_has_only_its_own_fallbacks():
    def waiting(x):
        return x.sort().values

    forget_stored_variants()
    x = torch.randn(3, 5)
    gate = threading.Event()
    workers.pool.submit(gate.wait, 60)
    try:
        pycompile.compile(waiting, background=True)(x)
        pycompile.compile(lambda x: x.kthvalue(2).values)(x)
    finally:
        gate.set()
    workers.latest.result()
    pycompile.reset()
    assert_same(pycompile.compile(waiting, background=True)(x), waiting(x))
    assert pycompile.stats().traces == 0
    assert pycompile.stats().fallbacks == {"aten.sort.default": 1}
