"""What a kernel loses by taking its sizes at run time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled

import pycompile

KERNELS = {
    "bias, GELU, residual": (lambda x, bias, skip: F.gelu(x + bias) + skip, [(2048, 1024), (1024,), (2048, 1024)]),
    "masked softmax": (lambda x, mask: (x / 8).masked_fill(mask > 1, -1e9).softmax(-1), [(64, 200, 200), (200,)]),
    "gated RMS norm": (
        lambda x, gate, weight: F.rms_norm(F.silu(gate) * x, weight.shape, weight),
        [(2048, 768), (2048, 768), (768,)],
    ),
}


@pytest.mark.parametrize("sizes", ["specialized", "symbolic"])
@pytest.mark.parametrize("name", KERNELS)
def test_symbolic_sizes(benchmark, name, sizes):
    function, shapes = KERNELS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    compiled = pycompile.compile(function, dynamic=sizes == "symbolic")
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=1e-4, atol=1e-5)
    assert_compiled()
    benchmark.group = name
    benchmark(compiled, *inputs)
