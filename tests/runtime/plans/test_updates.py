"""Writes to inputs: as steps of a plan, and from Python for the other backends."""

import pytest
import torch
from helpers import assert_compiled, assert_same, check, fresh_copy, leaf

import pycompile
from pycompile.runtime.plan.steps import BumpVersions, CopyInto, TorchStep


def whole(x, index):
    x.mul_(2).add_(1)


def in_part(x, index):
    x[index] = 3.0


def before_a_check(x, index):
    x.add_(1)
    return (x - x.mean(0)).sum(1)[index]


def reversed_rows(x, index):
    x.copy_(x.flip(0))


def through_data(function):
    return lambda x, index: function(x.data, index)


# The function, and the step that commits its write.
PROGRAMS = {
    "straight into the input": (whole, BumpVersions),
    "a part in place": (in_part, BumpVersions),
    "before a step that can fail": (before_a_check, CopyInto),
    "read elsewhere than it is written": (reversed_rows, CopyInto),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plan_commits_a_write(name, loaded):
    function, step = PROGRAMS[name]
    compiled = pycompile.compile(function, dynamic=True)
    for rows in (9, 700):
        x, index = torch.randn(rows, 4), torch.tensor([1, 5])
        want, got = x.clone(), x.clone()
        assert_same((compiled(got, index), got), (function(want, index), want))
        assert got._version > 0
    assert_compiled()
    plan = loaded[-1].plan
    assert isinstance(plan.steps[-1], step)
    assert not any(isinstance(step, TorchStep) for step in plan.steps)
    assert len(plan.signature.results) == (function is before_a_check)


@pytest.mark.parametrize("backend", ["inductor", "prims", "aot_eager"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_backward_notices_a_write_unless_it_went_through_data(name, backend):
    function, _ = PROGRAMS[name]
    weight, index = leaf(9, 4), torch.tensor([1, 5])
    for write, is_noticed in ((function, True), (through_data(function), False)):
        pycompile.reset()
        x = torch.randn(9, 4)
        want = x.clone()
        loss = (weight * x).sum()
        assert_same((pycompile.compile(write, backend=backend)(x, index), x), (write(want, index), want))
        assert_compiled()
        if is_noticed:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            assert_same(torch.autograd.grad(loss, weight)[0], want)


def test_a_failed_call_commits_nothing():
    def function(x, y, index):
        picked = x[index]
        x.add_(1)
        y.data.mul_(2)
        return picked

    compiled, inputs = pycompile.compile(function), (torch.randn(9, 4), torch.randn(3))
    compiled(*inputs, torch.tensor([1]))
    before, version = fresh_copy(inputs), inputs[0]._version
    with pytest.raises(IndexError):
        compiled(*inputs, torch.tensor([9]))
    assert_same(inputs, before)
    assert inputs[0]._version == version
    assert_compiled()


def test_inputs_can_be_swapped_have_gaps_or_be_empty():
    def function(a, b, empty):
        old = a.clone()
        a.copy_(b)
        b.data.copy_(old)
        empty.add_(1)
        return a[1:], old

    check(function, torch.randn(5, 8)[1:, ::2], torch.randn(6, 9)[2:, 1::2], torch.ones(0, 3))
