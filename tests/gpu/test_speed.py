"""Eager, pycompile and `torch.compile`, each compiler in two modes. A result's extra information has its cold start."""

import functools
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pycompile

COMPILERS = {"eager": lambda target: target} | {
    f"{package.__name__}, {mode}": functools.partial(package.compile, mode=mode)
    for package in (pycompile, torch)
    for mode in ("default", "reduce-overhead")
}


def encoder():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), (16, 256, 768)


class GatedNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(F.silu(x) * x).softmax(-1)


WORKLOADS = {
    "gated norm and softmax": lambda: (GatedNorm(2048), (8192, 2048)),
    "transformer encoder": encoder,
    "ResNet-18": lambda: (pytest.importorskip("torchvision").models.resnet18(), (32, 3, 224, 224)),
}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_training_step(benchmark, name, compiler, device):
    model, shape = WORKLOADS[name]()
    x, run = torch.randn(shape, device=device), COMPILERS[compiler](model.to(device))

    def step(run):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            result = run(x).float()
        result.square().mean().backward()
        torch.get_device_module(device).synchronize()
        return result.detach()

    wanted, start = step(model), time.perf_counter()
    for _ in range(2):
        assert (step(run) - wanted).norm() <= 0.1 * wanted.norm()
    benchmark.group, benchmark.name, benchmark.extra_info["cold seconds"] = name, compiler, time.perf_counter() - start
    print(f"\n{name}, {compiler}: the first two steps took {benchmark.extra_info['cold seconds']:.1f} s")
    assert not compiler.startswith("pycompile") or (pycompile.stats().graphs, pycompile.stats().eager_frames) == (1, 0)
    benchmark.pedantic(step, (run,), rounds=30, warmup_rounds=3)
