"""Numbers that change between calls stay symbolic wherever eager takes them."""

import numpy as np
import pytest
import torch
from helpers import assert_compiled, assert_same, check_story, compare, leaf, outcome

import pycompile


def assigned(x, t):
    x = x * 1
    x[t] = 1
    x[..., t] = x[0, :, 0] * 2
    x[t - 1, None, :, t] += 2
    return x


USES = {
    "index": lambda x, t: x[t] * x[t - 1] + x[-t],
    "among others": lambda x, t: x[:, t, None] + x[None, ..., t].sum() + x[t, 1:3, t].sum(),
    "beside tensors": lambda x, t: x[torch.tensor([1, 2]), t, torch.tensor([0, 3])] + x[x[:, :, 0] > -9, t].sum(),
    "view": lambda x, t: x[t, :, t],
    "list": lambda x, t: x[[t, 0, t + 1]] + x[1, [t, -t]].sum(),
    "assignment": assigned,
    "tensor": lambda x, t: (x * torch.tensor(t), torch.tensor([[t, 2], [t / 7, 0.5]]), torch.as_tensor(t / 7)),
    "new": lambda x, t: x.new_tensor([t, 1]).sum() * x + x.new_full((1,), t / 7),
    "spaced": lambda x, t: (torch.linspace(0, t / 7, t), torch.logspace(-1, 1, steps=t, base=2, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", USES)
def test_an_integer_that_changes_takes_one_graph(name):
    compiled = pycompile.compile(USES[name], dynamic=True, fullgraph=True)
    x = leaf(40, 41, 42)
    for t in (3, 4, 38, 2):
        compare(USES[name], compiled, x, t)
    assert_compiled(fallbacks=None)


def test_an_index_out_of_range_raises_as_in_eager():
    def function(x, t):
        return x[t] * 2

    compiled = pycompile.compile(function, dynamic=True)
    for t in (2, 4, -3, 5, -6, -5):
        assert_same(outcome(compiled, torch.arange(5.0), t), outcome(function, torch.arange(5.0), t))
    assert_compiled(graphs=2, breaks=None)


def test_a_scalar_tensor_as_an_index_is_no_break():
    def function(x, t):
        return x[t] * x[:, t + 1].sum()

    compiled = pycompile.compile(function, fullgraph=True)
    for t in (0, 1, -1):
        compare(function, compiled, leaf(2, 3), torch.tensor(t))
    assert_compiled(fallbacks=None)


@pytest.mark.parametrize("read", [lambda t: int(torch.tensor([t, 2]).prod()), lambda t: bool(torch.tensor(t / 2) > 2)])
def test_python_may_still_read_a_tensor_of_changing_numbers(read):
    def story(compile):
        compiled = compile(lambda x, t: x * [1, 2][read(t) == 6 or read(t) is True], dynamic=True)
        return [compiled(torch.ones(2), t) for t in (3, 4, 5)]

    check_story(story, graphs=3, breaks=0)


@pytest.mark.parametrize("counts", [[2], [2, 1, 3]])
def test_python_may_read_the_pieces_of_a_literal_and_there_may_be_none(counts):
    def function(x):
        ends = torch.tensor(counts).cumsum(0)[:-1].unbind()
        return x * 2, [x.diagonal(int(end)) * 2 for end in ends], ["abcd"[int(end)] for end in ends]

    check_story(lambda compile: compile(function)(torch.arange(25.0).view(5, 5)), graphs=1, breaks=0, backend="eager")


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_a_numpy_scalar_that_changes_keeps_its_type_and_takes_two_graphs(kind):
    def story(compile):
        def function(x, t):
            return x[int(t) % 3] * t + (t * 2 - 1) / 3, torch.tensor(t), torch.tensor([t, 1]), t * t, t > 5

        compiled = compile(function, fullgraph=True)
        return [compiled(torch.arange(3.0), kind(t)) for t in (2.5, 5.25, 8.5, 11.5, 1001.0)]

    check_story(story, graphs=2)


def test_a_new_optimizer_finds_the_graph_of_the_last_one():
    def story(compile):
        step, weights = compile(lambda optimizer: optimizer.step()), []
        for seed in range(20):
            layer = torch.nn.Linear(4, 4)
            optimizer = torch.optim.Adam(layer.parameters(), 1e-2 * np.cos(seed / 30))
            for _ in range(2):
                layer(torch.randn(3, 4)).square().sum().backward()
                step(optimizer)
            weights.append(layer.weight.detach())
        return weights

    check_story(story, graphs=1)
