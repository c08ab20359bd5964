"""bfloat16 on the CPU: its roundings, and whole programs on an emulated host with the dot-product instruction."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled

import pycompile

PICKS = {  # with whether each needs a rounding
    "relu": (F.relu, False),
    "relu6": (F.relu6, False),
    "a bound that bfloat16 lacks": (lambda x: x.float().clamp(max=257).bfloat16(), True),
    "a product": (lambda x: F.leaky_relu(x, 0.3), True),
    "from float32": (lambda x: (x.float() * 1.3).relu().bfloat16(), True),
}


@pytest.mark.parametrize("name", PICKS)
def test_only_what_may_not_fit_is_rounded(name, monkeypatch, capsys):
    function, rounds = PICKS[name]
    monkeypatch.setenv("PYCOMPILE_LOG", "kernels")
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(pycompile.compile(function)(every), function(every), rtol=0, atol=0, equal_nan=True)
    assert ("narrowed" in capsys.readouterr().err) == rounds
    assert_compiled()
