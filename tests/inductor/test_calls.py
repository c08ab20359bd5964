"""Calls of ATen from a plan."""

import pytest
import torch
from helpers import check

RETURN_THEIR_ARGUMENT = {
    "an input": lambda x: x.dequantize() * 2,
    "part of an input": lambda x: x[1:].dequantize() * 2,
    "an intermediate that is read again": lambda x: ((y := x.cumsum(0)).dequantize() * 2).cumsum(1) + y,
    "an intermediate that is returned": lambda x: ((x + 1).dequantize(), (x.cumsum(0) * 3).cumsum(1)),
    "views at an offset": lambda x: [part * 2 for part in x.unsafe_split_with_sizes([1, len(x) - 1])],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RETURN_THEIR_ARGUMENT)
def test_a_result_that_aliases_its_operand_is_not_overwritten(name, dynamic):
    function, x = RETURN_THEIR_ARGUMENT[name], torch.randn(4, 6)
    compiled = check(function, x, dynamic=dynamic, fallbacks=None)
    kept = compiled(x)
    compiled(torch.zeros(4, 6))
    torch.testing.assert_close(kept, function(x))
