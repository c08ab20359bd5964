"""Hooks, flags and gradients that belong to one instance of a tensor subclass."""

import pytest
import torch
from helpers import check_story, leaf
from subclasses import Pair, parts


class Bare(torch.Tensor):
    pass


def bare(size):
    return torch.randn(size).as_subclass(Bare)


def returned(x, weight):
    y = x * weight
    return y, y.sin().sum()


def written_and_returned(x, weight):
    y = (x * weight).mul_(2)
    return y, y.sin().sum()


def written_input(x, weight):
    x.mul_(weight + 1)
    return x, x.sin().sum()


def hooked(x, weight):
    y = x * weight
    y.register_hook(lambda gradient: gradient + 1)
    y.retain_grad()
    return y, y.sin().sum()


def made_a_leaf(x, weight):
    y = (x * 2).requires_grad_()
    return y, (y * weight).sum()


def thawed_input(x, weight):
    x.requires_grad_()
    return x, (x * weight).sum()


@pytest.mark.parametrize("function", [returned, written_and_returned, written_input, hooked, made_a_leaf, thawed_input])
def test_an_instance_sees_the_gradients_of_its_uses(function):
    def story(compile):
        compiled = compile(function)
        found = []
        for size in (3, 40):
            weight = leaf(size)
            y, loss = compiled(bare(size), weight)
            y.register_hook(lambda gradient: gradient * 3)
            y.retain_grad()
            loss.backward()
            found.append((y, y.is_leaf, y.grad, weight.grad))
        return parts(found)

    check_story(story, breaks=None, backend="aot_eager")


def test_a_hook_stays_on_an_input():
    def story(compile):
        def function(x):
            x.register_hook(lambda gradient: gradient * 2)
            return x * x

        x = bare(3).requires_grad_()
        compile(function)(x).sum().backward()
        (x * 3).sum().backward()
        return parts(x.grad)

    check_story(story, graphs=1, breaks=1, backend="aot_eager")


def test_later_calls_see_a_part_that_has_been_replaced():
    def function(x):
        y = x + 1
        y.first = y.first * 3
        return x * y

    check_story(
        lambda compile: parts(compile(function)(Pair(torch.randn(3), torch.randn(3)))), breaks=1, backend="aot_eager"
    )
