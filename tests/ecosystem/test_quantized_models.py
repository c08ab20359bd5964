"""Models that other libraries have quantized."""

import pytest
import torch
from helpers import assert_compiled, forget_stored_variants
from torch import nn

import pycompile

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")


def by_torchao(make_config):
    def quantize(model):
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model, make_config(ao))
        return model

    return quantize


def by_torch(config):
    def quantize(model):
        if torch.backends.quantized.engine not in ("x86", "fbgemm"):
            pytest.skip("other engines round in ways of their own")
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear: getattr(torch.ao.quantization, config)})

    return quantize


QUANTIZERS = {
    "int8": by_torchao(lambda ao: ao.Int8DynamicActivationInt8WeightConfig()),
    "int8 weights": by_torchao(lambda ao: ao.Int8WeightOnlyConfig()),
    "int4 weights": by_torchao(lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "dynamic": by_torch("default_dynamic_qconfig"),
    "dynamic by row": by_torch("per_channel_dynamic_qconfig"),
}


@pytest.mark.parametrize("name", QUANTIZERS)
@torch.no_grad()
def test_it_is_one_graph_that_is_stored(name):
    model = QUANTIZERS[name](nn.Sequential(nn.Linear(64, 96), nn.ReLU()))
    inputs = [torch.randn(2, 64), torch.rand(3, 64) * 1e-4, torch.zeros(3, 64), torch.randn(130, 64) - 9]
    forget_stored_variants()
    for _ in range(2):
        pycompile.reset()
        compiled = pycompile.compile(model, fullgraph=True)
        for x in inputs:
            got, want = compiled(x), model(x)
            assert (got - want).norm() <= 1e-4 * want.norm()  # a hundredth of what quantizing changes
        assert_compiled(graphs=2, fallbacks=None)
    assert pycompile.stats().traces == 0
