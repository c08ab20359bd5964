"""Products and convolutions of 16-bit floats at odd shapes and layouts, with consumers that their kernels may take.

Their elements are small integers, so no sum is rounded. `--fuzz N` makes the sweep longer.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from helpers import assert_compiled
from hypothesis import given, settings
from hypothesis import strategies as st

import pycompile
from pycompile.inductor import tensor_cores
from pycompile.inductor.triton import tiles

sweep = settings(max_examples=settings().max_examples // 12 if settings().derandomize else settings().max_examples)
CONSUMERS = [
    lambda y: y,
    lambda y: y.relu(),
    lambda y: (y + 1, y * 2),
    lambda y: y.transpose(0, -1).contiguous().relu(),
    lambda y: y.flatten().abs(),
    lambda y: y - y.flip(-1),
    lambda y: y * torch.arange(y.shape[1]).remainder(2).view(-1, *[1] * (y.ndim - 2)),
    lambda y: (y.relu(), y.float().sum(0)),
    lambda y: torch.cat([y, -y], 1),
]


def integers(random, dtype, *shape):
    """In any order, and perhaps with gaps."""
    order = random.sample(range(len(shape)), len(shape))
    margin = random.choice((0, 0, 0, 8, 3))
    room = torch.empty_permuted([size + margin for size in shape], order, dtype=dtype).fill_(torch.nan)
    values = torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.4)
    return room[(slice(margin, None),) * len(shape)].copy_(values).requires_grad_()


def judge(random, product, calls):
    """Each call is a list of inputs. With several, the sizes that differ are symbolic."""
    consumer = random.choice(CONSUMERS)
    producer = random.choice((lambda x: x, lambda x: (x * 2 - 1).relu() - x))

    def observed(function, inputs):
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        generator = torch.Generator().manual_seed(0)
        seeds = [(torch.rand(x.shape, generator=generator) < 0.1).to(x.dtype) for x in results]
        return results, torch.autograd.grad(results, inputs, seeds)

    def function(x, *weights):
        return consumer(product(producer(x), *weights))

    for first, *others in zip(*calls, strict=True):
        for dim in range(first.ndim):
            if any(other.shape[dim] != first.shape[dim] for other in others):
                pycompile.mark_dynamic(first, dim)
    pycompile.reset()
    compiled = pycompile.compile(function, fullgraph=True)
    limits = {"MAX_SMALL_WORK": random.choice((0, 1 << 30)), "CACHED_BYTES": random.choice((0, 1 << 22)), "BAND": 2}
    with mock.patch.multiple(tiles, **limits), mock.patch.object(tensor_cores, "PAD_THRESHOLD", 8):
        for inputs in calls:
            got = observed(compiled, inputs)
            exact = observed(function, [x.detach().double().contiguous().requires_grad_() for x in inputs])
            torch.testing.assert_close(got, exact, rtol=0, atol=0, check_dtype=False)
    assert_compiled(graphs=None)


@sweep
@given(st.randoms(use_true_random=True))
def test_products(random):
    dtype = random.choice((torch.bfloat16, torch.float16))
    rows, depth, columns = (random.choice((8, 24, 40, 48, 72, 136, 35, 66, 2)) for _ in range(3))
    weights = [integers(random, dtype, columns, depth), integers(random, dtype, columns)][: random.randint(1, 2)]
    heights = [rows, 203][: random.randint(1, 2)]
    judge(random, F.linear, [[integers(random, dtype, height, depth), *weights] for height in heights])


@sweep
@given(st.randoms(use_true_random=True))
def test_convolutions(random):
    dtype, rank = random.choice((torch.bfloat16, torch.float16)), random.choice((1, 2, 2, 2, 3))
    channels, columns, batch = random.choice((1, 3, 4, 8, 24, 72)), random.choice((3, 8, 40)), random.randint(1, 3)
    sides, stride, dilation = ([random.choice(among) for _ in range(rank)] for among in ((1, 2, 3), (1, 2), (1, 1, 2)))
    options = stride, [random.randint(0, 2) for _ in range(rank)], dilation
    image = [random.randint(0, 4) + step * (side - 1) + 1 for side, step in zip(sides, dilation, strict=True)]
    groups = random.choice((1, 1, channels))
    weight = integers(random, dtype, columns if groups == 1 else channels, channels // groups, *sides)
    images = image, [*image[:-1], 19]
    convolve = getattr(F, f"conv{rank}d")
    calls = [[integers(random, dtype, batch, channels, *size), weight] for size in images[: random.randint(1, 2)]]
    judge(random, lambda x, weight: convolve(x, weight, None, *options, groups), calls)
