"""The Triton printer, run by Triton's interpreter on CPU tensors."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, leaf, outcome

import pycompile

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(autouse=True)
def only_triton(monkeypatch):
    monkeypatch.setenv("PYCOMPILE_TARGET", "triton")
    monkeypatch.setattr("pycompile.inductor.compiler.print_kernel", None)


FUNCTIONS = {
    "pointwise": lambda x, w: (F.gelu(x + w) * 0.5 + x.tanh(), x.t().relu() * 2, (x > w) | (x < -1)),
    "softmax": lambda x, w: (x * 0.5).masked_fill(w > 1, -1e9).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "reductions": lambda x, w: (x.sum(0), x.mean(), x.amax(1), x.argmin(1), (x > 2).any(1)),
    "movement": lambda x, w: (torch.cat([x, x * w]), F.pad(x, (2, 1)), x[(w.detach() > 0).long()]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_and_backward(name, dynamic):
    check(FUNCTIONS[name], leaf(13, 37), leaf(37), dynamic=dynamic)
    assert pycompile.stats().kernels > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int32])
def test_other_dtypes(dtype):
    check(lambda x: ((x * 3 + 1).abs(), x.sum(1), x.amax(0)), (torch.randn(12, 1500) * 4).to(dtype))


def test_nan_survives_and_a_bad_index_raises():
    check(lambda x: (x.amax(1), x.relu()), torch.tensor([[1.0] * 11 + [torch.nan], [2.0] * 12]))
    compiled = pycompile.compile(lambda x, index: x[index] + 1)
    assert outcome(compiled, torch.ones(3), torch.tensor([0, 3]))[0] == "IndexError"
    assert_compiled(graphs=2)
