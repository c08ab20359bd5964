"""A graph that fails runs again in eager, which must find the state that the call began with."""

import pytest
import torch
from helpers import assert_compiled, assert_same, outcome

import pycompile


def as_it_is(module, examples):
    return module.forward


@pytest.mark.parametrize("backend", ["eager", as_it_is])
def test_a_backend_that_cannot_undo_a_write_assumes_nothing_of_sizes(backend):
    def function(buffer, position, x):
        buffer[1] *= 2
        buffer.narrow(0, position.item(), 3).add_(x)

    compiled = pycompile.compile(function, backend=backend)
    for position in (2, -5):
        got, want = torch.arange(9.0), torch.arange(9.0)
        compiled(got, torch.tensor(position), torch.ones(3))
        function(want, torch.tensor(position), torch.ones(3))
        assert_same(got, want)
    assert_compiled(graphs=None, breaks=1)


@pytest.mark.parametrize("backend", ["eager", as_it_is, "inductor"])
def test_eager_draws_the_numbers_of_the_graph_that_failed(backend):
    def function(table, index):
        noise = torch.randn(3)
        try:
            return table[index] + noise
        except IndexError:
            return noise

    results = []
    for run in (pycompile.compile(function, backend=backend), function):
        torch.manual_seed(0)
        results.append((run(torch.ones(2, 3), torch.tensor([5])), torch.rand(2)))
    assert_same(*results)
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda table, index: (table * 2).index_put_((index,), torch.ones(2, 8)), (0, 8)),
        (lambda table, index: (table * 2).index_select(0, index), (3, 0)),
    ],
)
def test_an_index_is_checked_though_the_result_is_empty(function, shape):
    inputs = torch.randn(shape), torch.tensor([0, 7])
    error = outcome(function, *inputs)
    assert isinstance(error, tuple) and outcome(pycompile.compile(function), *inputs) == error
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


def test_an_inference_tensor_that_cannot_be_saved_leaves_eagers_state():
    def function(count, buffer, x, weight):
        count += 1
        y = x * weight
        buffer[0] = 1
        return y

    with torch.inference_mode():
        x = torch.ones(4)
    results = []
    for run in (pycompile.compile(function), function):
        state = torch.zeros(()), torch.zeros(9)
        results.append((outcome(run, *state, x, torch.ones(4, requires_grad=True)), state))
    assert_same(*results)
    assert_compiled()
