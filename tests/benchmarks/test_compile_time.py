"""How compile time grows with the graph, forward and backward, from an empty cache."""

import uuid

import pytest
import torch.nn.functional as F
from helpers import assert_compiled, leaf

import pycompile


def block(x, weight, gain):
    """Ten operators."""
    hidden = F.gelu(F.linear(F.layer_norm(x, (64,)), weight))
    return x + (hidden * gain).softmax(-1) * (hidden.tanh() + 1) * 0.5


def chain(x, weight, gain):
    """Ten elementwise operators, so that all of the graph could fuse."""
    return ((x * gain + 1).sin() * x - gain).tanh().mul(0.5).add(x).sigmoid().neg()


@pytest.mark.parametrize("operators", [300, 3000])
@pytest.mark.parametrize("layer", [block, chain])
def test_first_step(benchmark, layer, operators, monkeypatch, tmp_path):
    benchmark.group, benchmark.name = f"compiling {layer.__name__}s", f"{operators} operators"
    weights = [(leaf(64, 64), leaf(64)) for _ in range(operators // 10)]

    def model(x):
        for pair in weights:
            x = layer(x, *pair)
        return x.sum()

    def start_afresh():
        monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / uuid.uuid4().hex))
        pycompile.reset()

    pycompile.compile(lambda x: x.cos())(leaf(3)).sum().backward()  # imports
    benchmark.pedantic(lambda: pycompile.compile(model)(leaf(32, 64)).backward(), setup=start_afresh, rounds=2)
    assert_compiled()
