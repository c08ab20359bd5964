"""Each decomposition's symbolic graph, used in ways that its example did not show, and judged against float64."""

import functools
import random

import pytest
import torch
from accuracy import assert_accurate, widened
from decomposition_cases import CASES, inputs
from helpers import assert_compiled, check, compare, leaf
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import pycompile

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")

ODD, HUGE = (5, 4, 13, 7), (2001, 4, 6, 7)
SMALLEST_SHAPES = [(1, 4, 6, 7), (2, 1, 6, 7), (2, 4, 1, 7), (3, 2, 2, 1), (5, 12, 2, 7)]  # each case takes two


def backward(result, leaves, **options):
    roots = [x for x in tree_leaves(result) if x is not None and x.requires_grad]
    seeds = [(torch.arange(x.numel()) % 7 / 4 - 0.5).view(x.shape).to(x) for x in roots]
    return torch.autograd.grad(roots, leaves, seeds, allow_unused=True, materialize_grads=True, **options)


def once(function, x, y):
    result = function(x, y)
    return result, backward(result, (x, y))


def overlapping(function, x, y):
    both = torch.cat([x, y])
    result = function(both[: len(x)], both[1 : len(x) + 1])
    return result, backward(result, (x, y))


def same_tensor(function, x, y):
    result = function(x, x)
    return result, backward(result, (x, y))


def several_backward_passes(function, x, y):
    first, second = function(x, y), function(y, x)
    passes = [backward(result, (x, y), retain_graph=True) for result in (first, second, first)]
    return first, second, passes, backward(first, (x, y))


def second_derivative(function, x, y):
    slopes = backward(function(x, y), (x, y), create_graph=True)
    return slopes, backward([(slopes[0] * y + slopes[1] * x).sum()], (x, y))


def checkpointed(function, x, y):
    return once(functools.partial(checkpoint, function, use_reentrant=False), x, y)


def judge(use, function, compiled, arguments):
    """Returns whether eager takes the arguments. If it does not, compiled code must raise the same."""
    try:
        eager = use(function, *arguments)
    except (RuntimeError, IndexError, ValueError) as error:
        with pytest.raises(type(error)):
            use(compiled, *arguments)
        return False
    assert_accurate(use(compiled, *arguments), eager, use(function, *widened(arguments)), roundings=32, scale=1)
    return True


@pytest.mark.parametrize("name", CASES)
def test_generated_code(name):
    function = CASES[name]
    compiled = check(function, *inputs(grad=True), dynamic=True)
    for use in (several_backward_passes, checkpointed, overlapping):
        judge(use, function, compiled, inputs(grad=True))
    replays = int(not judge(second_derivative, function, compiled, inputs(grad=True)))  # which eager may lack
    assert_compiled(graphs=1, eager_frames=replays)
    judge(once, function, compiled, [leaf(*ODD), leaf(*ODD)])
    assert judge(once, function, compiled, [leaf(*HUGE), leaf(*HUGE)])
    assert_compiled(graphs=None, breaks=None, fallbacks=None, eager_frames=replays)


@pytest.mark.parametrize("name", CASES)
def test_uses_that_need_another_graph(name):
    function = CASES[name]
    inside = pycompile.compile(functools.partial(checkpoint, function, use_reentrant=False), backend="prims")
    assert judge(once, function, inside, inputs(grad=True))
    compiled = pycompile.compile(function, dynamic=True, backend="prims")
    assert judge(same_tensor, function, compiled, inputs(grad=True))
    assert_compiled(graphs=2)
    for shape in random.Random(name).sample(SMALLEST_SHAPES, 2):
        judge(once, function, compiled, [leaf(*shape), leaf(*shape)])


PADDED_PIECES = {
    "a slice": lambda x, n: x[n:].sin(),
    "a slice with steps": lambda x, n: x[n::2] * 2,
    "a diagonal": lambda x, n: x.diagonal(n) * 2,
    "a new diagonal": lambda x, n: torch.diag_embed((x[0, n:] @ x[n:, n:])[::2], 1),
    "a block": lambda x, n: torch.block_diag(x[:, n::2], x),
}


@pytest.mark.parametrize("name", PADDED_PIECES)
def test_a_padded_piece_may_be_empty_at_some_sizes(name):
    def function(x):
        return PADDED_PIECES[name](x, 3)

    compiled = pycompile.compile(function, dynamic=True)
    for size in (3, 40, 3):
        compare(function, compiled, leaf(size, size))
    assert_compiled(graphs=None, fallbacks=None)


@pytest.mark.parametrize("name", ["a slice", "a slice with steps"])
def test_a_padded_piece_may_be_empty_for_some_data(name):
    def function(x, start):
        return PADDED_PIECES[name](x, start.item())

    compiled = pycompile.compile(function, fullgraph=True)
    for start in (2, 9, 5):
        compare(function, compiled, leaf(9, 9), torch.tensor(start))
    assert_compiled(fallbacks=None)
