"""Eager, pycompile and `torch.compile` side by side: `pytest tests/benchmarks`. Each group is one workload."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pycompile

COMPILERS = {"eager": lambda target: target, "pycompile": pycompile.compile, "torch.compile": torch.compile}


def language_model(family, **config):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, use_cache=False, **config))
    return model.eval(), [torch.randint(5, 8000, (2, 128))]


def image_model(name, batch, size):
    return pytest.importorskip("torchvision").models.get_model(name), [torch.randn(batch, 3, size, size)]


def gated_norm(x, gate, weight):
    return F.rms_norm(F.silu(gate) * x, weight.shape, weight)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


SMALL_BERT = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4, vocab_size=8000)
INFERENCE = {
    "tiny function": lambda: (lambda x, y: (x * y + 1).relu(), leaves(16, 16)),
    "small policy": lambda: (
        nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 6), nn.Softmax(-1)),
        leaves((1, 24)),
    ),
    "bias, GELU, residual": lambda: (lambda x, b, skip: F.gelu(x + b) + skip, leaves((2048, 1024), 1024, (2048, 1024))),
    "masked softmax": lambda: (lambda x, m: (x / 8).masked_fill(m > 1, -1e9).softmax(-1), leaves((64, 200, 200), 200)),
    "ResNet-50": lambda: image_model("resnet50", 4, 224),
    "BERT": lambda: language_model("bert"),
    "GPT-2": lambda: language_model("gpt2"),
}
TRAINING = {
    "gated RMS norm": lambda: (gated_norm, leaves((2048, 768), (2048, 768), 768)),
    "ResNet-18": lambda: image_model("resnet18", 8, 128),
    "small BERT": lambda: language_model("bert", **SMALL_BERT),
}


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def measure(benchmark, group, compiler, step, eager_step, tolerance):
    benchmark.group, benchmark.name = group, compiler
    got, want = (torch.cat([x.flatten() for x in run() if x is not None]) for run in (step, eager_step))
    assert (got - want).norm() <= tolerance * want.norm()
    assert compiler in ("eager", "torch.compile") or (pycompile.stats().graphs, pycompile.stats().eager_frames) == (
        1,
        0,
    )
    benchmark(step)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", INFERENCE)
@torch.no_grad()
def test_inference(benchmark, name, compiler):
    target, inputs = INFERENCE[name]()
    compiled = COMPILERS[compiler](target.eval() if isinstance(target, nn.Module) else target)
    measure(benchmark, name, compiler, lambda: [first(compiled(*inputs))], lambda: [first(target(*inputs))], 1e-4)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", TRAINING)
def test_training(benchmark, name, compiler):
    target, inputs = TRAINING[name]()
    parameters = list(target.parameters()) if isinstance(target, nn.Module) else inputs
    seed, compiled = torch.randn_like(first(target(*inputs))), COMPILERS[compiler](target)

    def step(run):
        return lambda: torch.autograd.grad(first(run(*inputs)), parameters, seed, allow_unused=True)

    measure(benchmark, f"{name}, with gradients", compiler, step(compiled), step(target), 3e-2)


@pytest.mark.parametrize("sizes", ["specialized", "symbolic"])
@pytest.mark.parametrize("name", ["bias, GELU, residual", "masked softmax", "gated RMS norm"])
@torch.no_grad()
def test_symbolic_sizes(benchmark, name, sizes):
    target, inputs = (INFERENCE | TRAINING)[name]()
    compiled = pycompile.compile(target, dynamic=sizes == "symbolic")
    measure(benchmark, f"{name}, by kind of size", sizes, lambda: [compiled(*inputs)], lambda: [target(*inputs)], 1e-4)
