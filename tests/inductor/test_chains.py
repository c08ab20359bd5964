"""Index expressions stay small along chains whose links each use their index more than once."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, compare

import pycompile
from pycompile.inductor.ir.simplify import MAX_INDEX_WEIGHT
from pycompile.symbolic.expr import Apply


@pytest.fixture(autouse=True)
def unrolled(monkeypatch):
    monkeypatch.setattr("pycompile.capture.interpreter.rolling.MIN_CALLS", 10**9)


ORDER = torch.arange(58 * 7) * 3 % (58 * 7)
LINKS = {
    "channel shuffle": (lambda x: x.view(-1, 2, 29, 7).transpose(1, 2).reshape(-1, 58, 7).relu(), 24),
    "views alone": (lambda x: x.transpose(1, 2).reshape(-1, 58, 7), 24),
    "reflection": (lambda x: F.pad(x, (1, 1), mode="reflect"), 24),
    "lookups": (lambda x: x.transpose(1, 2).flatten(1)[:, ORDER].view(-1, 58, 7), 24),
    "padded lookups": (lambda x: F.pad(x.flatten(1), (1, 1))[:, ORDER + 1].view(-1, 58, 7), 24),
    "transposes": (lambda x: x.transpose(1, 2), 601),
}


@pytest.fixture(autouse=True)
def bounded_weights(monkeypatch):
    """Fails at once where the compiler would otherwise never finish."""
    initialise = Apply.__init__

    def checking(self, *args):
        initialise(self, *args)
        assert self.weight <= 10 * MAX_INDEX_WEIGHT

    monkeypatch.setattr(Apply, "__init__", checking)


@pytest.mark.parametrize("name", LINKS)
def test_chains_of_views(name):
    link, length = LINKS[name]

    def chain(x):
        for _ in range(length):
            x = link(x)
        return x + 1

    compiled = pycompile.compile(chain)
    for batch in (2, 41):
        compare(chain, compiled, torch.randn(batch, 58, 7))
    assert_compiled(graphs=2)


def test_a_recurrence_on_positions():
    def function(x):
        positions = torch.arange(len(x))
        for _ in range(40):
            positions = (positions * positions).fmod(1009) + 1
        return positions

    compare(function, pycompile.compile(function), torch.zeros(50))
    assert_compiled()


def test_a_recurrence_on_a_changing_integer():
    def function(x, state):
        for _ in range(40):
            state = (state * 31 + state // 7) % 1009
        return x + state

    compiled = pycompile.compile(function, dynamic=True)
    for state in (5, 6, 100_000):
        compare(function, compiled, torch.zeros(3), state)
    assert_compiled(graphs=None)


def test_a_recurrence_on_a_length():
    def function(x):
        for _ in range(24):
            x = x[len(x) // 9 :]
        return x * 2

    compiled = pycompile.compile(function, dynamic=True)
    for length in (500, 90_001):
        compare(function, compiled, torch.randn(length))
    assert_compiled()


def test_sizes_that_double_in_length_at_each_step_become_constants():
    def chain(x):
        for _ in range(24):
            x = torch.cat([x[:, 1::2], x[:, ::2]], 1)
        return x + 1

    compiled = pycompile.compile(chain, dynamic=True, backend="prims")
    for rows in (3, 400):
        compare(chain, compiled, torch.randn(rows, 17))
    assert_compiled()
