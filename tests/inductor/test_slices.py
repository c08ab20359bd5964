"""A slice of a result is taken before the products that compute it row by row."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, outcome

import pycompile
from pycompile.driver import pipelines
from pycompile.inductor.passes.slices import with_early_slices
from pycompile.prims import ops
from pycompile.symbolic.expr import hint


@pytest.fixture
def product_rows(monkeypatch):
    """The rows of each product after the pass, which the `prims` backend is made to run."""
    found, decompose = [], pipelines.decompose

    def decompose_and_slice(*arguments):
        graph = with_early_slices(decompose(*arguments))
        found.extend(hint(node.tensor.shape[-2]) for node in graph.nodes if node.target is ops.matmul)
        return graph

    monkeypatch.setattr(pipelines, "decompose", decompose_and_slice)
    return found


def layers(x, weight):
    x = F.linear(x, weight).cumsum(1)
    return F.rms_norm(x + F.linear(F.layer_norm(x, x.shape[-1:]), weight).tanh() @ weight, x.shape[-1:])


@pytest.mark.parametrize(
    ("finish", "rows"),
    [
        (lambda x: x[:, -1].neg(), 3),
        (lambda x: x[:, 2:4] * 2, 6),
        (lambda x: x[1].neg(), 10),
        (lambda x: x[:, 1:].neg(), 30),
        (lambda x: x[:, ::5].neg(), 30),
        (lambda x: x[..., 0].neg(), 30),
        (lambda x: (x, x[:, 0].neg()), 30),
        (lambda x: x[:, 0] + x[:, 1], 30),
        (lambda x: (x - x.mean(1, keepdim=True))[:, 0].neg(), 30),
    ],
)
def test_only_the_needed_rows_are_multiplied(product_rows, finish, rows):
    inputs = torch.randn(3, 10, 8), torch.randn(8, 8)
    compiled = pycompile.compile(lambda *args: finish(layers(*args)), backend="prims")
    assert_same(compiled(*inputs), finish(layers(*inputs)))
    assert product_rows == [30, rows, rows]
    assert_compiled()


STEPS = [
    lambda x, y: x @ torch.ones(x.shape[-1], 4).tril(),
    lambda x, y: x @ y.mT / 4,
    lambda x, y: (x + y).sin(),
    lambda x, y: x.softmax(-1),
    lambda x, y: x.softmax(1),
    lambda x, y: x - y[0],
    lambda x, y: x * y.mean(1, keepdim=True),
    lambda x, y: x.mT,
    lambda x, y: x.reshape(2, 8, 4).softmax(1).view(4, 4, 4),
    lambda x, y: x.reshape(8, 8).square().mean(1).repeat_interleave(8).view(4, 4, 4),
    lambda x, y: (x.reshape(8, 8) @ y.reshape(8, 8) / 8).view(4, 4, 4),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains(product_rows, seed):
    generator = random.Random(seed)
    steps = [(generator.choice(STEPS), generator.randrange(-2, 0)) for _ in range(4)]
    shape = generator.choice([(4, 4, 4), (16, 4), (2, 2, 16), (8, 2, 4)])
    dim, start = generator.randrange(len(shape)), generator.randrange(2)

    def function(*values):
        values = list(values)
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1].reshape(shape).narrow(dim, start, 1).clone()

    inputs = torch.randn(4, 4, 4), torch.randn(4, 4, 4)
    assert_same(pycompile.compile(function, backend="prims")(*inputs), function(*inputs))
    assert_compiled()


def test_symbolic_lengths_and_a_bad_index_in_another_row():
    def function(ids, table, weight):
        return layers(table[ids], weight)[:, -1:] * 2

    compiled, table, weight = pycompile.compile(function, dynamic=True), torch.randn(9, 40), torch.randn(40, 40) / 6
    for shape in ((2, 5), (7, 300)):
        ids = torch.randint(9, shape)
        assert_same(compiled(ids, table, weight), function(ids, table, weight))
    ids[0, 0] = 9
    assert outcome(compiled, ids, table, weight) == outcome(function, ids, table, weight)
    assert_compiled()
