"""A step of a 135M Llama in bfloat16, beside the time that memory needs to deliver its weights and its KV cache.

Run it with `pytest tests/benchmarks/test_decoding.py -s`. The weights are random.
"""

import statistics
import time
import timeit

import pytest
import torch
from helpers import assert_compiled

import pycompile

transformers = pytest.importorskip("transformers")

STEPS = 40


@pytest.fixture(scope="module")
def model():
    config = transformers.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def bytes_per_second():
    rows = torch.ones(8, 2**24)
    return rows.nbytes / min(timeit.repeat(lambda: rows.sum(1), number=1, repeat=9))


def step_seconds(model, batch, length):
    """The median step from a cache of this length on, the last logits, and the cache's bytes."""
    torch.manual_seed(0)
    cache = transformers.DynamicCache(config=model.config)
    for layer in range(model.config.num_hidden_layers):
        cache.update(*torch.randn(2, batch, 3, length, 64, dtype=torch.bfloat16), layer)
    times = []
    for token in range(STEPS):
        ids = torch.full((batch, 1), 5 + token)
        start = time.perf_counter()
        logits = model(ids, past_key_values=cache).logits
        times.append(time.perf_counter() - start)
    return statistics.median(times), logits.float(), sum(2 * layer.keys.nbytes for layer in cache.layers)


@pytest.mark.parametrize(("batch", "length"), [(1, 512), (1, 4096), (4, 512), (16, 512)])
@torch.no_grad()
def test_a_step(model, batch, length):
    seconds, logits, cache_bytes = step_seconds(pycompile.compile(model, freezing=True), batch, length)
    floor = (cache_bytes + sum(weight.nbytes for weight in model.parameters())) / bytes_per_second()
    eager, wanted, _ = step_seconds(model, batch, length)
    print(f"\nbatch {batch} after {length}: {1e3 * seconds:.1f} ms; eager {1e3 * eager:.1f}, memory {1e3 * floor:.1f}")
    assert (logits - wanted).norm() < 0.05 * wanted.norm()
    assert_compiled(graphs=2)
