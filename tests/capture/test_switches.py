"""The choice of attention's kernels, made inside compiled code. tests/gpu has the choice of a GPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, leaf
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile

backends = torch.backends.cuda


def attention(q):
    """Its strides show the kernel: the fused one keeps the query's."""
    q = q.transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q)


def state():
    flags = backends.flash_sdp_enabled(), backends.mem_efficient_sdp_enabled(), backends.math_sdp_enabled()
    return *flags, torch._C._get_sdp_priority_order()


@pytest.fixture(autouse=True)
def restored():
    before = state()
    with sdpa_kernel(list(SDPBackend.__members__.values())[1:], set_priority=False):
        yield
    assert state() == before


def nested(q):
    with sdpa_kernel(SDPBackend.MATH):
        outer = attention(q), state()
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            inner = attention(q), state()
    return outer, inner, attention(q), state()


@pytest.mark.parametrize("backend", ["inductor", "eager", lambda module, examples: module])
def test_each_call_gets_the_kernels_that_are_chosen_around_it(backend):
    q = leaf(2, 9, 4, 16)
    assert nested(q)[0][0].stride() != nested(q)[1][0].stride()
    options = {} if backend == "inductor" else {"backend": backend}
    check(nested, q, fullgraph=True, **options)


def test_a_priority():
    def function(q):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return attention(q), state()

    check(function, torch.randn(2, 9, 4, 16), fullgraph=True)


def test_a_choice_that_is_an_argument_is_guarded():
    def function(q, choice):
        with sdpa_kernel(choice):
            return attention(q).stride(), q + 1

    choices = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    check_story(lambda compile: [compile(function)(torch.ones(2, 9, 4, 16), choice) for choice in choices], graphs=2)


def test_a_choice_outlasts_the_graph():
    def function(q):
        backends.enable_flash_sdp(False)
        return attention(q)

    q = torch.randn(2, 9, 4, 16)
    got = pycompile.compile(function, fullgraph=True)(q)
    assert not backends.flash_sdp_enabled()
    assert_same(got, attention(q))
    assert_compiled()


def test_a_break_inside_the_block_sees_the_choice():
    seen = []

    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            q = q + 1
            pycompile.disable(lambda: seen.append(state()))()
            return attention(q)

    check(function, torch.randn(2, 9, 4, 16), graphs=None, breaks=None, stored=False)
    assert len(seen) == 2 and seen[0] == seen[1] != state()


def test_a_cached_function_sees_the_choice():
    @functools.lru_cache
    def is_flash(key):
        return backends.flash_sdp_enabled()

    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return x + is_flash(0)

    assert pycompile.compile(function, fullgraph=True)(torch.zeros(())) == 0
    assert_compiled()


def test_a_second_derivative_replays_the_choice():
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernel has none
            return attention(q).square().sum()

    def story(compile):
        q = leaf(1, 5, 2, 8)
        [slope] = torch.autograd.grad(compile(function)(q), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)

    check_story(story, graphs=1)


def test_the_precision_of_the_math_kernel_is_guarded(request):
    request.addfinalizer(lambda: backends.allow_fp16_bf16_reduction_math_sdp(False))
    compiled, q = pycompile.compile(attention), torch.randn(2, 9, 4, 16, dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):
        for is_allowed in (False, True):
            backends.allow_fp16_bf16_reduction_math_sdp(is_allowed)
            assert_same(compiled(q), attention(q))
    assert_compiled(graphs=2)
