"""What the compiler's plans are made of."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, leaf

import pycompile
from pycompile.runtime.plan.steps import (
    AllocateOrReuse,
    Assume,
    CallTorch,
    DrawSeed,
    GetItem,
    ReadNumber,
    ReadSize,
    TorchStep,
)

aten = torch.ops.aten


# The function, a step that it must have, and the operators that it calls.
PROGRAMS = {
    "several results": (lambda x: x.sort().indices * 2, GetItem, [aten.sort.default]),
    "a size from data": (lambda x: (x > 0).nonzero().sum(0), ReadSize, [aten.nonzero.default]),
    "a number from data": (lambda x: x * x.max().item(), ReadNumber, [aten._local_scalar_dense.default]),
    "an assumption": (lambda x: x[x > -100][2] * 2, Assume, [aten.nonzero.default]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_operators_are_calls(name, loaded):
    function, kind, operators = PROGRAMS[name]
    check(function, torch.randn(6, 5), fallbacks=None, fullgraph=True)
    [(plan, _, _)] = loaded
    assert kind in map(type, plan.steps)
    assert [step.function.value for step in plan.steps if isinstance(step, CallTorch)] == operators
    assert f"{kind.__name__}(" in plan.describe()


def test_dropout_needs_no_call_into_torch(loaded):
    compiled, x = pycompile.compile(F.dropout), torch.ones(1000)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert compiled(x).equal(first) and not first.equal(second) and first.unique().tolist() == [0, 2]
    assert_compiled()
    steps = loaded[0].plan.steps
    assert DrawSeed in map(type, steps) and not any(isinstance(step, TorchStep) for step in steps)


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_overwrites_what_was_saved_only_if_it_will_not_run_again(retains, loaded):
    x, weight = leaf(600, 512), leaf(512, 512)

    def scaled(x, weight):
        return x * (x.detach() @ weight.detach() / 20)

    result = pycompile.compile(scaled)(x, weight)
    want = x.detach() @ weight.detach() / 20
    for _ in range(1 + retains):
        [gradient] = torch.autograd.grad(result.sum(), x, retain_graph=retains)
        torch.testing.assert_close(gradient, want, rtol=1e-4, atol=1e-4)
        gradient.zero_()
    assert_compiled()
    assert AllocateOrReuse in map(type, loaded[1].plan.steps)
