import pytest
import torch
import torch.nn.functional as F
from gpu.models import VOCABULARY, language_model
from gpu.stories import assert_accurate, check
from helpers import assert_compiled

import pycompile

MODES = ["default", "reduce-overhead"]


class EnoughTokens(Exception):
    """Ends a text. `generate` asks the GPU whether it has ended, and the mock always says no."""


def test_generate_with_a_growing_cache(device):
    def story(run):
        model, logits = run.compile(run.place(language_model("gpt_neox")).eval()), []

        def dictate(ids, scores):
            """Chooses each token, so that rounding cannot change the text."""
            logits.append(scores.clone())
            if len(logits) == 8:
                raise EnoughTokens
            return F.one_hot(ids.new_full([2], 5 + len(logits)), VOCABULARY).to(scores)

        mask = (torch.arange(9) >= torch.tensor([[0], [3]])).to(device).long()
        settings = {"max_new_tokens": 20, "pad_token_id": 0, "logits_processor": [dictate]}
        with pytest.raises(EnoughTokens):
            model.generate(run.randint(VOCABULARY, 2, 9), attention_mask=mask, **settings)
        return logits

    check(story, device, torch.bfloat16, graphs=2)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("precision", ["int8", "int4"])
@torch.no_grad()
def test_quantized_weights_are_not_widened_in_memory(precision, rows, device, cuda_only):
    layer = pycompile.quantize(torch.nn.Linear(1024, 4096), precision).to(device, torch.bfloat16)
    x = torch.randn(rows, 1024, device=device, dtype=torch.bfloat16)
    want = layer(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = pycompile.compile(layer)(x)
    assert torch.cuda.max_memory_allocated() - before < layer.weight_integers.nbytes / 4
    assert_compiled()
    assert_accurate(got, want, layer(x.double()), torch.bfloat16)


@pytest.mark.parametrize("mode", MODES)
def test_a_llama_with_a_static_cache(mode, device):
    transformers = pytest.importorskip("transformers")

    @torch.no_grad()
    def story(run):
        model = run.place(language_model("llama")).eval()
        cache = transformers.StaticCache(config=model.config, max_cache_len=50)
        model(run.randint(VOCABULARY, 2, 9), past_key_values=cache)
        decode = run.compile(model)
        logits = [decode(run.randint(VOCABULARY, 2, 1), past_key_values=cache).logits for _ in range(6)]
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    check(story, device, torch.bfloat16, replays=4 * (mode == "reduce-overhead"), mode=mode)


def attend_to_cache(keys, position, key):
    keys.index_copy_(2, position, key)
    seen = torch.arange(keys.size(2), device=keys.device) <= position
    return F.scaled_dot_product_attention(key, keys, keys, seen[None])


@pytest.mark.parametrize("mode", MODES)
def test_writing_tokens_to_a_cache(mode, device):
    def story(run):
        function, keys = run.compile(attend_to_cache), run.randn(2, 4, 64, 32)
        outputs = [function(keys, torch.tensor([at], device=device), run.randn(2, 4, 1, 32)) for at in range(6)]
        return outputs, keys

    check(story, device, torch.float16, replays=4 * (mode == "reduce-overhead"), mode=mode)


@pytest.mark.usefixtures("cuda_only")
@pytest.mark.parametrize("mode", MODES)
def test_writing_a_token_does_not_copy_the_cache(mode, device):
    function = pycompile.compile(attend_to_cache, mode=mode)
    keys = torch.zeros(8, 8, 8192, 128, device=device, dtype=torch.bfloat16)
    arguments = keys, torch.tensor([3], device=device), keys[:, :, :1].clone()
    function(*arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        function(*arguments)
    assert_compiled(fallbacks=None)
    assert torch.cuda.max_memory_allocated() - before < keys.nbytes / 2


@pytest.mark.parametrize(
    "batch, heads, key_heads, queries, keys, width, dtype",
    [
        (1, 32, 4, 1, 1024, 64, torch.bfloat16),
        (8, 12, 12, 1, 1024, 64, torch.bfloat16),
        (1, 8, 2, 5, 3001, 128, torch.float16),
        (2, 4, 4, 3, 77, 40, torch.float32),
    ],
)
def test_a_few_queries(batch, heads, key_heads, queries, keys, width, dtype, device, listed_kernels):
    def attend(q, k, v, lengths):
        k, v = (x[:, :, None].expand(-1, -1, heads // key_heads, -1, -1).flatten(1, 2) for x in (k, v))
        ends = lengths[:, None, None, None] + torch.arange(queries, device=device)[:, None]
        return F.scaled_dot_product_attention(q * 2, k, v, torch.arange(keys, device=device) <= ends)

    def story(run):
        function, cache = run.compile(attend), [run.randn(batch, key_heads, keys, width) for _ in "kv"]
        lengths = [run.randint(end, batch) for end in (1, 30, keys)] + [torch.full([batch], keys, device=device)]
        return [function(run.randn(batch, heads, queries, width), *cache, x) for x in lengths]

    check(story, device, dtype)
    assert device.type != "cuda" or any("decay" in kernel for kernel in listed_kernels)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rows, dtype", [(1, torch.float32), (1, torch.bfloat16), (8, torch.bfloat16)])
def test_a_few_rows_through_a_gated_layer(rows, dtype, is_transposed, device):
    def layer(x, gate, up, down, bias):
        h = F.rms_norm(x, [1024])
        return F.layer_norm(x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down, bias), [1024])

    def story(run):
        shapes = (2816, 1024), (2816, 1024), (1024, 2816)
        weights = [run.randn(*shape[::-1]).t() / 32 if is_transposed else run.randn(*shape) / 32 for shape in shapes]
        return run.compile(layer)(run.randn(rows, 1024), *weights, run.randn(1024))

    check(story, device, dtype)


@pytest.mark.usefixtures("cuda_only")
def test_the_launches_of_a_decoders_layer(device, listed_kernels):
    def layer(x, keys, values, position, weights):
        *projections, out, gate, up, down = weights
        h = F.rms_norm(x, [512])
        q, k, v = (F.linear(h, weight).view(1, -1, 1, 64) for weight in projections)
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        seen = torch.arange(30, device=device) <= position
        x = x + F.linear(F.scaled_dot_product_attention(q, keys, values, seen[None]).flatten(1), out)
        h = F.rms_norm(x, [512])
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    def story(run):
        caches, weights = [run.randn(1, 8, 30, 64) for _ in "kv"], [run.randn(512, 512) / 30 for _ in range(7)]
        return run.compile(layer)(run.randn(1, 512), *caches, torch.tensor([4], device=device), weights), caches

    check(story, device, torch.bfloat16)
    assert len(listed_kernels) <= 8


def test_attention_that_is_written_out_for_one_query(device):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return (q @ k.mT / 8).softmax(-1) @ v

    def story(run):
        return run.compile(attend)(run.randn(1, 16, 1, 64), run.randn(1, 4, 1024, 64), run.randn(1, 4, 1024, 64))

    check(story, device, torch.bfloat16)
