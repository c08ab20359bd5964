"""SmolLM2-135M's architecture generates under torchao's formats: `pytest tests/benchmarks/test_torchao.py`.

Eager, pycompile and `torch.compile` run on torchao's weights, and pycompile also on those of `pycompile.quantize`.
"""

import pytest
import torch
from helpers import assert_compiled

import pycompile

transformers = pytest.importorskip("transformers")
ao = pytest.importorskip("torchao.quantization")

SIZES = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3},
}
CONFIGS = {
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}
PROMPT, NEW = 16, 32
WAYS = ("eager", "pycompile", "pycompile.quantize", "torch.compile")


def quantized(precision, way):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    if way == "pycompile.quantize":
        return pycompile.quantize(model, precision)
    ao.quantize_(model, CONFIGS[precision]())
    return model


def generator(model, way):
    if way == "torch.compile":
        model.forward = torch.compile(model.forward)
    elif way != "eager":
        model = pycompile.compile(model, fullgraph=True)
    ids = torch.arange(5, 5 + PROMPT)[None]
    options = {"min_new_tokens": NEW, "max_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    return model, lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("precision", CONFIGS)
@torch.no_grad()
def test_generate(benchmark, precision, way):
    benchmark.group, benchmark.name = f"{NEW} tokens in {precision}", way
    model = quantized(precision, way)
    compiled, generate = generator(model, way)
    benchmark.pedantic(generate, warmup_rounds=1, rounds=3)
    if way.startswith("pycompile"):
        ids = torch.arange(5, 5 + PROMPT)[None]
        got, want = compiled(ids).logits, model(ids).logits
        assert (got - want).norm() < 0.1 * want.norm()
        assert_compiled(graphs=None, fallbacks=None)
