"""Eager's own `cond` and `while_loop` start `torch.compile`, so plain Python stands in for them as the reference."""

import pytest
import torch
from helpers import assert_compiled, assert_same, gradients, leaf

import pycompile


def python_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def python_loop(test, step, carried):
    while test(*carried):
        carried = step(*carried)
    return carried


def branching(cond, loop, x, weight):
    def inner(y):
        return cond(y.mean() > 0.7, torch.sin, torch.cos, (y.sqrt(),)) * weight, y.sum(1)

    y, total = cond(x.min() > 0, inner, lambda y: (y.square() - weight, y.amax(1)), (x * 2,))
    return y.relu() + total[:, None]


def looping(cond, loop, x, weight):
    def step(count, y):
        return count + 1, cond(count % 2 == 0, lambda y: (y * weight).tanh(), lambda y: y + 1, (y,))

    count, y = loop(lambda count, y: count < x.abs().sum().clamp(max=4), step, (torch.tensor(0), x.exp()))
    return count, y * 2


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "eager"])
@pytest.mark.parametrize("program", [branching, looping])
def test_one_graph_takes_every_way(program, backend):
    compiled, weight = pycompile.compile(program, fullgraph=True, dynamic=True, backend=backend), leaf(4)
    for rows, scale in ((3, 1), (5, -1), (2, 0.05)):
        x = ((torch.rand(rows, 4) + 0.1) * scale).requires_grad_()
        got, want = compiled(torch.cond, torch.while_loop, x, weight), program(python_cond, python_loop, x, weight)
        assert_same((got, gradients(got, [x, weight])), (want, gradients(want, [x, weight])), strides=False)
    assert_compiled()


def test_what_only_the_other_branch_uses_gets_zeros():
    x, weight = leaf(3), leaf(3)
    result = pycompile.compile(lambda: torch.cond(x.sum() < 99, lambda: x * 2, lambda: weight.log(), ()))()
    assert_same(torch.autograd.grad(result.sum(), [x, weight]), (torch.full([3], 2.0), torch.zeros(3)), strides=False)
    assert_compiled()


def test_a_branch_with_a_side_effect_is_refused():
    log = []

    def noting(x):
        return torch.cond(x.sum() > 0, lambda: log.append(1) or x + 1, lambda: x - 1, ())

    with pytest.raises(RuntimeError, match="side effects"):
        pycompile.compile(noting, fullgraph=True)(torch.ones(2))
    assert not log


def test_associative_scan():
    from torch._higher_order_ops.associative_scan import associative_scan

    x = leaf(3, 6)
    got = pycompile.compile(lambda: associative_scan(torch.add, x, 1, reverse=True), fullgraph=True)()
    assert_same(got, x.flip(1).cumsum(1).flip(1))
    assert_compiled()
