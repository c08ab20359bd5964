"""The packing of temporaries into the arena."""

import itertools
import random

import pytest

from pycompile.inductor.passes.memory import Block, stack_blocks


def offsets(stacked, sizes):
    starts = {}
    for block, below in stacked:
        starts[block.key] = max((starts[other.key] + sizes[other.key] for other in below), default=0)
    return starts


def meet(a, b):
    return a.first <= b.last and b.first <= a.last


@pytest.mark.parametrize("seed", range(30))
def test_blocks_that_live_together_lie_apart_at_any_size(seed):
    draw = random.Random(seed)
    spans = [sorted(draw.choices(range(seed + 1), k=2)) for _ in range(40)]
    blocks = [Block(key, draw.randrange(1, 9), *span) for key, span in enumerate(spans)]
    stacked, sizes = stack_blocks(blocks), [draw.randrange(1, 1000) for _ in blocks]
    starts = offsets(stacked, sizes)
    for a, b in itertools.combinations(blocks, 2):
        is_apart = starts[a.key] + sizes[a.key] <= starts[b.key] or starts[b.key] + sizes[b.key] <= starts[a.key]
        assert is_apart or not meet(a, b)

    first_fit = {}
    for block in sorted(blocks, key=lambda block: -block.size):
        taken = {at + n for other, at in first_fit.items() if meet(block, other) for n in range(other.size)}
        first_fit[block] = next(at for at in itertools.count() if taken.isdisjoint(range(at, at + block.size)))
    assert offsets(stacked, [block.size for block in blocks]) == {block.key: at for block, at in first_fit.items()}


def test_the_plan_of_a_deep_stack_is_linear_in_its_depth():
    stacked = stack_blocks([Block(depth, 64, depth, 4000 - depth) for depth in range(2000)])
    assert sum(len(below) for _, below in stacked) == 1999
