"""Calls of ATen from a plan."""

import pytest
import torch
from helpers import check

import pycompile
from pycompile.prims.decompose import DECOMPOSITIONS


@pycompile.allow_in_graph
def alias(x, start=0):
    """A view, though the operator's schema promises a new tensor."""
    return x.unsafe_split_with_sizes([start, len(x) - start])[1]


RETURN_THEIR_ARGUMENT = {
    "an input": lambda x: alias(x) * 2,
    "part of an input": lambda x: alias(x[1:]) * 2,
    "an intermediate that is read again": lambda x: (alias(y := x.cumsum(0)) * 2).cumsum(1) + y,
    "an intermediate that is returned": lambda x: (alias(x + 1), (x.cumsum(0) * 3).cumsum(1)),
    "a view at an offset": lambda x: alias(x, 1) * 2,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RETURN_THEIR_ARGUMENT)
def test_a_result_that_aliases_its_operand_is_not_overwritten(name, dynamic, monkeypatch):
    monkeypatch.delitem(DECOMPOSITIONS, torch.ops.aten.unsafe_split_with_sizes.default)
    function, x = RETURN_THEIR_ARGUMENT[name], torch.randn(4, 6)
    compiled = check(function, x, dynamic=dynamic, fallbacks=1, stored=False)
    kept = compiled(x)
    compiled(torch.zeros(4, 6))
    torch.testing.assert_close(kept, function(x))
