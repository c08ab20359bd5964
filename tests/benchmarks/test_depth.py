"""How a Llama's cold start, forward and backward, grows with its number of layers."""

import pytest
from helpers import run_python

COLD_START = """
    import sys, time, torch, transformers

    settings = transformers.LlamaConfig(
        hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2, vocab_size=1000,
        num_hidden_layers=int(sys.argv[1]), use_cache=sys.argv[2] == "True",
    )
    model, ids = transformers.LlamaForCausalLM(settings), torch.randint(1000, (2, 64))
    start = time.perf_counter()
    import pycompile

    pycompile.compile(model, fullgraph=True)(input_ids=ids, labels=ids).loss.backward()
    print(time.perf_counter() - start)
"""


@pytest.mark.parametrize("use_cache", [False, True])
def test_eight_times_the_layers_take_at_most_twice_as_long(use_cache, tmp_path):
    """From the compiler's import to the end of the first backward, in a new process with an empty cache."""
    seconds = {
        layers: float(run_python("-c", COLD_START, layers, use_cache, PYCOMPILE_CACHE_DIR=tmp_path / str(layers)))
        for layers in (4, 32)
    }
    print(*[f"\n{layers} layers: {taken:.2f} s" for layers, taken in seconds.items()])
    assert seconds[32] <= 2 * seconds[4]
