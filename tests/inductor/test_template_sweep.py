"""Every way of computing products, convolutions and attention, at odd shapes and in each dtype, against float64.

Symbolic code is run again at sizes far from those that it was compiled for. `--fuzz N` makes the sweep longer.
"""

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate, widened
from convolutions import convolutions
from forcing import forced
from helpers import assert_compiled
from hypothesis import given, settings
from hypothesis import strategies as st

import pycompile

DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
SIZES = (1, 2, 3, 5, 7, 16, 17, 31, 49, 65, 97, 130, 385, 643)
randoms = st.randoms(use_true_random=True)
sweep = settings(max_examples=settings().max_examples // 4 if settings().derandomize else settings().max_examples)


@pytest.fixture(params=["native", "bf16 dot"])
def dtypes(request):
    """Those to draw from. The second host has bfloat16's dot product and no AMX, so the dot product must be chosen."""
    if request.param == "native":
        yield DTYPES
        return
    request.getfixturevalue("avx512")("avx512_bf16")
    lowered = request.getfixturevalue("lowered")
    yield (torch.bfloat16,)
    assert lowered & {"Gemm in bf16 dot", "Attention in bf16 dot"}


def observed(function, inputs, dtype):
    """The result and the gradients, for a seed that `dtype` holds exactly."""
    result = function(*inputs)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(result.dtype)
    return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], seed)


def judge(function, way, *calls, roundings=16):
    """Each call is a list of inputs. With several, the sizes that differ are symbolic."""
    dtype = calls[0][0].dtype
    for position, first in enumerate(calls[0]):
        for dim in range(first.ndim):
            if any(call[position].shape[dim] != first.shape[dim] for call in calls):
                pycompile.mark_dynamic(first, dim)
    with forced(way, or_library=True):
        compiled = pycompile.compile(function, mode="max-autotune", fullgraph=True)
        for inputs in calls:
            got, exact = observed(compiled, inputs, dtype), observed(function, widened(inputs), dtype)
            # Eager's own kernels for 16-bit floats go wrong on some of these shapes, so it computes in float32.
            wide = [x.detach().float().requires_grad_(x.requires_grad) if x.itemsize == 2 else x for x in inputs]
            eager = tuple(x.to(dtype) for x in observed(function, wide, dtype))
            assert_accurate(got, eager, exact, roundings=2 if dtype.itemsize == 2 else roundings, scale=1.0)
    assert_compiled(graphs=None)


def laid_out(random, x):
    """Dense or with gaps, its dimensions in any order."""
    order = random.sample(range(x.ndim), x.ndim) if random.random() < 0.3 else list(range(x.ndim))
    if random.random() < 0.3:
        order[-2:] = order[-1], order[-2]
    margin = random.choice((0, 0, 1, 3))
    room = torch.empty_permuted([size + margin for size in x.shape], order, dtype=x.dtype).fill_(torch.nan)
    return room[(slice(margin, None),) * x.ndim].copy_(x).requires_grad_()


@sweep
@given(randoms)
def test_products(dtypes, random):
    dtype, batch = random.choice(dtypes), random.choice([(), (), (1,), (3,), (2, 2)])
    calls = [[random.choice(SIZES) for _ in range(3)]]
    if random.random() < 0.4:
        changing = random.randrange(3)
        calls = [[*calls[0][:changing], size, *calls[0][changing + 1 :]] for size in random.sample((2, 37, 5003), 3)]
    layouts, operands = random.random(), []
    for rows, depth, columns in calls:
        random.seed(layouts)
        a, b = torch.randn(*batch, rows, depth), torch.randn(*batch, depth, columns) / depth**0.5
        operands.append([laid_out(random, x.to(dtype)) for x in (a, b)])
    judge(torch.matmul, random.randrange(6), *operands)


@sweep
@given(convolutions(ranks=(1, 2, 2, 2, 2, 3)), randoms)
def test_convolutions(dtypes, case, random):
    dtype, cases = random.choice(dtypes), [case]
    if random.random() < 0.3:
        cases.append(case._replace(image=(case.image[0] + 2, *case.image[1:-1], case.image[-1] + 70)))
        random.shuffle(cases)
    # Only the templates take 16-bit floats in layouts that are not swept in the library.
    lay_out = laid_out if dtype.itemsize > 2 else lambda random, x: x.requires_grad_()
    layouts, operands = random.random(), []
    for each in cases:
        random.seed(layouts)
        operands.append([lay_out(random, x) for x in each.operands(dtype)])
    judge(
        lambda x, weight: torch.convolution(x, weight, None, *case.options),
        random.randrange(6),
        *operands,
        roundings=32,
    )


@sweep
@given(randoms)
def test_attention(dtypes, random):
    dtype, width, mask = (
        random.choice(dtypes),
        random.choice(SIZES[:-2]),
        random.choice(["none", "causal", "bool", "added"]),
    )
    batch, key_heads, group = random.choice((1, 2)), random.choice((1, 2)), random.choice((1, 1, 3))
    lengths = [(random.choice(SIZES[:-1]), random.choice(SIZES[:-1])) for _ in range(random.choice((1, 1, 2)))]

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=mask == "causal", enable_gqa=True)

    def inputs(queries, keys):
        shapes = [(batch, queries, key_heads * group, width), *[(batch, keys, key_heads, width)] * 2]
        masks = {"bool": [torch.rand(batch, 1, queries, keys) > 0.4], "added": [torch.randn(queries, keys).to(dtype)]}
        return [
            *[torch.randn(shape).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes],
            *masks.get(mask, []),
        ]

    judge(attend, 0, *[inputs(*each) for each in lengths])


LONG_SUMS = {
    "product": (lambda x, w: x.flatten(2)[0].mT @ w.flatten(1), (24, 1, 3, 3)),
    "convolution": (F.conv2d, (8, 24, 1, 1)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=24), (24, 1, 2, 2)),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_gradient_compiled_for_a_small_image_is_accurate_on_a_large_one(name):
    """The terms are positive and alike, so that the roundings of a running total add up."""
    function, shape = LONG_SUMS[name]
    compiled, weight = pycompile.compile(function, dynamic=True), torch.nn.Parameter(torch.randn(shape))
    for height, width in ((5, 7), (500, 700)):
        x = torch.full((1, 24, height, width), 0.1)
        result = compiled(x, weight)
        [got] = torch.autograd.grad(result, weight, torch.ones_like(result))
        terms = result.numel() // (9 if name == "product" else shape[0])
        torch.testing.assert_close(got, torch.full(shape, 0.1 * terms), rtol=3e-5, atol=0)
    assert_compiled()
