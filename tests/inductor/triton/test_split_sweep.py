"""A seeded sweep of split reductions: compiled for a long example, and run where pieces are short, exact or empty."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, compare

import pycompile

REDUCTIONS = [
    lambda x: x.sum(0),
    lambda x: x.mean(0),
    lambda x: (x / 64 + 1).prod(0),
    lambda x: x.amax(0),
    lambda x: x.argmin(0),
    lambda x: x.logsumexp(0),
    lambda x: x.softmax(0),
    lambda x: x.norm(dim=0),
    lambda x: (x > 2).any(0),
    lambda x: (x < 2).all(0),
    lambda x: x.to(torch.int8).amin(0),
    lambda x: x.half().amax(0),
    lambda x: (x - x.mean(0)).square().sum(0),
    lambda x: F.batch_norm(x, None, None, training=True),
]


@pytest.mark.parametrize("seed", range(4))
def test_pieces_of_any_length(seed, listed_kernels):
    rng = random.Random(seed)
    chosen, columns = REDUCTIONS[seed::4], rng.randint(2, 9)

    def function(x):
        return [reduction(x) for reduction in chosen]

    compiled = pycompile.compile(function, dynamic=True)
    for rows in (1500, 2, 16 * rng.randint(1, 20), rng.randint(3, 400), 4001):
        compare(function, compiled, torch.randn(rows, columns) * 3 - 1)
    assert_compiled()
    assert any("tl.minimum(" in kernel for kernel in listed_kernels)  # the length of a piece
