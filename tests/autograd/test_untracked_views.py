"""A view taken without gradients requires them if its base does, yet passes none on, and autograd protects it."""

import pytest
import torch
from helpers import assert_compiled, check_story, leaf

import pycompile


def untracked(view, x):
    with torch.no_grad():
        return view(x)


def returned_alone(x):
    return untracked(torch.t, x * 2), x * 3


def viewed_again(x):
    y = x * 2
    return untracked(torch.t, x)[1:], untracked(lambda y: y[1:], y).T, y[2:]


@pytest.mark.parametrize("function", [returned_alone, viewed_again])
def test_no_gradient_passes_through_it(function):
    def story(compile):
        x = leaf(4, 3)
        results = compile(function)(x)
        sum(result.sin().sum() for result in results).backward()
        return results, [result.is_leaf for result in results], x.grad

    check_story(story, graphs=1, backend="aot_eager")


def used_after_a_write(x):
    y = x * 2
    view = untracked(torch.t, y)[1:]
    y.mul_(2)
    return view * 2


def written_with_gradients(x):
    return untracked(torch.t, x.detach() * 2).mul_(x.sum())


@pytest.mark.parametrize("function", [used_after_a_write, written_with_gradients])
def test_it_raises_as_in_eager(function):
    for run in (function, pycompile.compile(function, backend="aot_eager")):
        with pytest.raises(RuntimeError, match="was created in no_grad mode"):
            run(leaf(4, 3))
    assert_compiled(graphs=None, breaks=None)
