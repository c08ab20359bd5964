"""Eager's own `cond` and `while_loop` start `torch.compile`, so plain Python stands in for them as the reference."""

import signal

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
    assert_same(got, x.flip(1).cumsum(1).flip(1), strides=False)
    assert_compiled()


def test_both_run_in_the_plan(repeats):
    compiled = pycompile.compile(looping, fullgraph=True, dynamic=True)
    for rows, scale in ((3, 1), (40, 0.015), (2, 0)):
        x, weight = torch.ones(rows, 4) * scale, torch.randn(4)
        assert_same(compiled(torch.cond, torch.while_loop, x, weight), looping(python_cond, python_loop, x, weight))
    assert_compiled()
    assert repeats == [3]


def test_a_branch_and_its_backward_run_in_the_plan(repeats):
    x, weight = leaf(3, 4), leaf(4)
    pycompile.compile(branching, fullgraph=True)(torch.cond, torch.while_loop, x, weight).sum().backward()
    assert repeats[0] == 4 and repeats[1] >= 4 and len(repeats) == 2


def test_scans_of_any_length(repeats):
    from torch._higher_order_ops.associative_scan import associative_scan
    from torch._higher_order_ops.scan import scan

    def scans(x):
        last, ys = scan(lambda h, row: (h + row["x"], (h * 2,)), x[:, 0] * 0, {"x": x}, dim=1, reverse=True)
        return last, ys[0], associative_scan(lambda a, b: (a[0] + b[0],), (x,), 1)[0]

    compiled = pycompile.compile(scans, fullgraph=True, dynamic=True)
    for x in (leaf(3, 6), leaf(3, 90)):
        got, want = compiled(x), (x.sum(1), (x.flip(1).cumsum(1).flip(1) - x) * 2, x.cumsum(1))
        torch.testing.assert_close((got, gradients(got, x)), (want, gradients(want, x)), atol=1e-3, rtol=1e-4)
    assert_compiled()
    assert repeats[0] == 2


def test_an_endless_loop_can_be_interrupted(repeats):
    def interrupt(*_):
        raise KeyboardInterrupt

    count_down = pycompile.compile(lambda n: torch.while_loop(lambda n: n != 0, lambda n: (n - 2,), (n,))[0])
    assert count_down(torch.tensor(40)) == 0 and repeats == [1]
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            count_down(torch.tensor(41))
    finally:
        signal.signal(signal.SIGVTALRM, before)
