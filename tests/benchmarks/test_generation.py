"""`generate` on Llamas with random weights: its speed beside llama.cpp's, and its peak memory when quantized.

The race needs gguf, and llama-cpp-python built from source: prebuilt copies lack vector instructions.
Run it with `pytest tests/benchmarks/test_generation.py -s`.
"""

import ctypes
import gc
import logging
import os
import statistics
import sys
import time
from pathlib import Path

import pytest
import torch
from benchmarks.tables.memory import MEGABYTE, megabytes
from helpers import assert_compiled, run_python

import pycompile

transformers = pytest.importorskip("transformers")

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
MODELS = {"135M": (576, 1536, 30, 9, 3, 49152), "1B": (2048, 8192, 16, 32, 8, 128256)}
GGUF_TYPES = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PROMPT = 512
NEW = 48


def llama(name):
    config = transformers.LlamaConfig(**dict(zip(SIZES, MODELS[name], strict=True)), tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generate(model):
    """Tokens a second, for the prompt and for decoding."""
    ids, times = torch.randint(5, 8000, (1, PROMPT)), [time.perf_counter()]

    def clock(ids, scores):
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": NEW + 1, "max_new_tokens": NEW + 1}
    model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, logits_processor=[clock], **lengths)
    return PROMPT / (times[1] - times[0]), NEW / (times[-1] - times[1])


def save_as_gguf(model, path):
    gguf, config = pytest.importorskip("gguf"), model.config
    file = gguf.GGUFWriter(path, "llama")
    settings = {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": 2048,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
    }
    for key, value in settings.items():
        getattr(file, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach().to(torch.float16 if weight.ndim == 2 else torch.float32)
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def run_llama_cpp(library, model, flash_attention):
    """The same two speeds, with no sampling."""
    settings = library.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = 1024, flash_attention
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    context, times = library.llama_init_from_model(model, settings), []
    for count in (4, PROMPT, *[1] * NEW):  # the first call touches the weights
        ids = (library.llama_token * count)(*range(5, 5 + count))
        assert library.llama_decode(context, library.llama_batch_get_one(ids, count)) == 0
        library.llama_synchronize(context)
        times.append(time.perf_counter())
    library.llama_free(context)
    return PROMPT / (times[1] - times[0]), NEW / (times[-1] - times[1])


@pytest.mark.parametrize("precision", GGUF_TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_beside_llama_cpp(name, precision, tmp_path):
    library, model = pytest.importorskip("llama_cpp"), llama(name)
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    library.llama_backend_init()
    source, stored = tmp_path / "source.gguf", tmp_path / "model.gguf"
    save_as_gguf(model, source)
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{GGUF_TYPES[precision]}")
    assert library.llama_model_quantize(bytes(source), bytes(stored), ctypes.byref(settings)) == 0
    theirs = library.llama_model_load_from_file(bytes(stored), library.llama_model_default_params())
    source.unlink()
    stored.unlink()

    ours = pycompile.compile(model if precision == "bfloat16" else pycompile.quantize(model, precision), freezing=True)
    generate(ours)
    rounds = [
        (*generate(ours), *map(max, *[run_llama_cpp(library, theirs, kind) for kind in (0, 1)])) for _ in range(3)
    ]
    library.llama_model_free(theirs)
    speeds = map(statistics.median, zip(*rounds, strict=True))
    print("\n{} {}: prompt {:.0f} and decoding {:.1f}; llama.cpp {:.0f} and {:.1f}".format(name, precision, *speeds))
    assert_compiled(graphs=None)


def peak_while_generating(precision):
    """In a new process: the stored weights, and the peak beyond what it held before the model, compiling included."""
    assert transformers.LlamaForCausalLM  # which imports it
    before = megabytes("VmRSS")
    model = pycompile.quantize(llama("1B"), precision)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, which the float model has set
    generate(pycompile.compile(model, freezing=True))
    assert_compiled(graphs=None)
    return sum(x.nbytes for x in model.parameters()) / MEGABYTE, megabytes("VmHWM") - before


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_peak_memory(precision):
    weights, peak = map(float, run_python(__file__, precision, PYTHONPATH=os.pathsep.join(sys.path)).split())
    print(f"\n1B {precision}: {weights:.0f} MB of weights, and a peak of {peak:.0f} MB")
    assert peak <= 1.3 * weights


if __name__ == "__main__":
    print(*peak_while_generating(sys.argv[1]))
