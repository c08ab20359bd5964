import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, gradients
from torch import nn

import pycompile

FUNCTIONS = {
    "pointwise": lambda x, w: (F.gelu(x + w) * 0.5 + x.tanh(), (x.t() + 1).contiguous(), (x > w) | (x < -1)),
    "softmax and norms": lambda x, w: ((x + w).softmax(-1), F.layer_norm(x, w.shape, w, w), F.rms_norm(x, w.shape, w)),
    "reductions": lambda x, w: (x.mean(0), x.mean(), x.amax(1), (x > 2).any(1)),
    "movement": lambda x, w: (torch.cat([x, x * w]), F.pad(x, (2, 1)), x[(w.detach()[:9] > 0).long()]),
    "a scalar from the CPU": lambda x, w: x * torch.ones(3).sum() + w,
}


def close(got, want, tolerance):
    got, want = (torch.cat([x.float().flatten() for x in side if x is not None]) for side in (got, want))
    return (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(70, 129), (16, 20_000)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels(name, shape, dynamic, device):
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in (shape, shape[1])]
    check(FUNCTIONS[name], *inputs, dynamic=dynamic, fallbacks=None)


def test_unaligned_inputs_on_another_stream(device):
    compiled, x = pycompile.compile(lambda x: (x * 2).cumsum(0).sin()), torch.rand(1025, device=device) / 100
    stream = torch.get_device_module(device).Stream()
    stream.wait_stream(torch.get_device_module(device).current_stream())
    with torch.get_device_module(device).stream(stream):
        assert_same([compiled(x[:-1]), compiled(x[1:])], [(part * 2).cumsum(0).sin() for part in (x[:-1], x[1:])])
    assert_compiled(fallbacks=int(device.type == "cuda"))  # the scan


def test_a_bad_index_is_an_error(device):
    script = f"""
import torch, pycompile
pick = pycompile.compile(lambda x, index: x[index] + 1, fullgraph=True)
x = torch.ones(3, device="{device}")
print(pick(x, torch.tensor([0, 2]).to(x.device)).sum().item())
print(pick(x, torch.tensor([0, 3]).to(x.device)).sum().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode and result.stdout.split()[0] == "4.0" and "index" in result.stderr


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_recorded_calls_keep_their_results(mode, device, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    model = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True).to(device)
    inputs = [torch.randn(4, 33, 64, device=device, requires_grad=True) for _ in range(4)]
    observed = []
    for run in (pycompile.compile(model, mode=mode), model):
        results = [run(x) for x in inputs]
        observed.append([z for x, y in zip(inputs, results, strict=True) for z in (y, *gradients(y, [x]))])
    assert close(*observed, 1e-3) and "without a CUDA graph" not in capsys.readouterr().err
    assert_compiled(fallbacks=None)


def test_replayed_dropout_draws_anew(device):
    compiled = pycompile.compile(lambda x: F.dropout(x, 0.5), mode="reduce-overhead")
    masks = torch.stack([compiled(torch.ones(4096, device=device)) for _ in range(5)])
    assert len(masks.unique(dim=0)) == 5 and abs(masks.mean() - 1) < 0.05
    assert_compiled(fallbacks=None)


def test_generate_in_bfloat16(device, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    sizes = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4, vocab_size=500)
    transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes)).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map="auto")
    ids, logits = torch.randint(5, 500, (1, 9), device=model.device), []
    for each in (pycompile.compile(model), model):
        options = dict(max_new_tokens=8, pad_token_id=0, return_dict_in_generate=True, output_logits=True)
        logits.append(each.generate(ids, prefix_allowed_tokens_fn=lambda _, seen: [5 + len(seen)], **options).logits)
    assert close(*logits, 5e-2)
    assert_compiled(graphs=3, fallbacks=None)


def bert(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    ids = torch.randint(5, 8000, (4, 64), device=device)
    return transformers.BertForMaskedLM(config), lambda model: model(input_ids=ids, labels=ids).loss


def resnet(device):
    model = pytest.importorskip("torchvision").models.resnet50(zero_init_residual=True)
    images, labels = torch.randn(8, 3, 64, 64, device=device), torch.arange(8, device=device)
    return model, lambda model: F.cross_entropy(model(images), labels)


@pytest.mark.parametrize("make", [bert, resnet])
def test_training_under_autocast(make, device):
    model, loss_of = make(device)
    observed = []
    for each in (pycompile.compile(copy.deepcopy(model).to(device)), model.to(device)):
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(each)
        loss.backward()
        observed.append(([loss, *each.buffers()], [parameter.grad for parameter in each.parameters()]))
    (got, got_gradients), (want, wanted_gradients) = observed
    assert close(got, want, 2e-2) and close(got_gradients, wanted_gradients, 0.3)
    assert_compiled(fallbacks=None)
