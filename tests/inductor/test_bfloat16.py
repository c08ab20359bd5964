"""bfloat16 on the CPU: its roundings, and whole programs on a host with the dot-product instruction."""

import copy

import pytest
import torch
import torch.nn.functional as F
from forcing import forced
from helpers import assert_compiled, gradients
from torch import nn

import pycompile
from pycompile.inductor import compiler
from pycompile.inductor.cpp.templates import gemm
from pycompile.inductor.cpp.templates.structs import ElementType

PICKS = {  # with whether each needs a rounding
    "relu": (F.relu, False),
    "relu6": (F.relu6, False),
    "a bound that bfloat16 lacks": (lambda x: x.float().clamp(max=257).bfloat16(), True),
    "a product": (lambda x: F.leaky_relu(x, 0.3), True),
    "from float32": (lambda x: (x.float() * 1.3).relu().bfloat16(), True),
}


@pytest.mark.parametrize("name", PICKS)
def test_only_what_may_not_fit_is_rounded(name, monkeypatch, capsys):
    function, rounds = PICKS[name]
    monkeypatch.setenv("PYCOMPILE_LOG", "kernels")
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(pycompile.compile(function)(every), function(every), rtol=0, atol=0, equal_nan=True)
    assert ("narrowed" in capsys.readouterr().err) == rounds
    assert_compiled()


class Decoder(nn.Module):
    """Its last weight is stored as transformers' `Conv1D` stores it, and its hidden width is odd."""

    def __init__(self):
        super().__init__()
        self.norm, self.projection, self.up = nn.LayerNorm(72), nn.Linear(72, 3 * 72), nn.Linear(72, 131)
        self.down = nn.Parameter(torch.randn(131, 72) / 12)

    def forward(self, x):
        heads = self.projection(self.norm(x)).unflatten(2, (3, 4, 18)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.gelu(self.up(x)) @ self.down


def convolutions():
    layers = [nn.Conv2d(3, 40, 3, 2, 1), nn.BatchNorm2d(40), nn.Tanh(), nn.Conv2d(40, 40, 3, padding=1, groups=40)]
    layers += [nn.Conv2d(40, 33, 1), nn.Conv2d(33, 32, 3, 2, 1), nn.ConvTranspose2d(32, 18, 4, 2, 1)]
    return nn.Sequential(*layers)


MODELS = {  # with the shapes of two inputs, and the jobs that each must be lowered to
    "decoder": (Decoder, [(2, 38, 72), (3, 205, 72)], {"Gemm in bf16 dot", "Attention in bf16 dot"}),
    "convolutions": (convolutions, [(2, 3, 19, 22), (5, 3, 19, 22)], {"Gemm in bf16 dot"}),
}


def assert_near(got, exact):
    for a, b in zip(got, exact, strict=True):
        assert (a - b).norm() <= 0.02 * b.norm()


@pytest.mark.parametrize("name", MODELS)
def test_training_under_autocast(avx512, lowered, name):
    avx512("avx512_bf16")
    make, shapes, jobs = MODELS[name]
    model = make().eval()
    compiled, wide = pycompile.compile(model, dynamic=True), copy.deepcopy(model).double()
    for x in (torch.randn(shape, requires_grad=True) for shape in shapes):
        with torch.autocast("cpu"):
            got = compiled(x)
        exact = wide(x.double())
        assert_near(
            [got, *gradients(got, [x, *model.parameters()])], [exact, *gradients(exact, [x, *wide.parameters()])]
        )
    assert lowered == jobs
    assert_compiled()


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference_under_autocast(avx512, lowered, monkeypatch, name, freezing):
    """Frozen weights are packed once. Others are rounded as they are read, and never copied."""
    avx512("avx512_bf16")
    make, shapes, jobs = MODELS[name]
    model, x, weights = make().eval(), torch.randn(shapes[0]), []

    def template(host, function, problems, *args, make=gemm.template, **kwargs):
        weights.extend(x.prepacked if freezing else ElementType.ROUNDED in (x.a.type, x.b.type) for x in problems)
        return make(host, function, problems, *args, **kwargs)

    monkeypatch.setattr(gemm, "template", template)
    with torch.autocast("cpu"):
        got = pycompile.compile(model, freezing=freezing)(x)
    assert_near([got], [model(x)])
    is_stem_copied = name == "convolutions" and not freezing  # its taps are joined into runs
    assert weights and all(weights[is_stem_copied:])
    assert lowered == jobs
    assert_compiled()


@pytest.mark.parametrize("way", ["im2col", "im2col, transposed", "winograd"])
def test_float32_weights_are_rounded_as_they_are_read(each_host, way):
    """Without that rounding, about half of the results would be a neighbouring number."""
    x, weight = torch.randint(-1, 2, (2, 34, 9, 9)).bfloat16(), torch.randn(20, 34, 3, 3) / 20

    def function(x, weight):
        return F.conv2d(x, weight.bfloat16(), padding=1)

    with forced(way):
        got = pycompile.compile(function, mode="max-autotune")(x, weight)
    exact = F.conv2d(x.double(), weight.bfloat16().double(), padding=1)
    assert (got != exact.bfloat16()).float().mean() < 0.02
    assert_compiled()


@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize("k_in_rows", [False, True])
def test_a_prologue_feeds_the_dot_product(avx512, lowered, monkeypatch, capsys, way, k_in_rows):
    avx512("avx512_bf16")
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    x, weight = torch.randint(-3, 4, (701, 701)).bfloat16(), torch.randint(-3, 4, (701, 37)).bfloat16()

    def function(x, weight):
        return (x * x).T @ weight if k_in_rows else (x * x) @ weight

    with forced(way):
        got = pycompile.compile(function, mode="max-autotune")(x, weight)
    assert torch.equal(got, function(x.float(), weight.float()).bfloat16())
    assert lowered == {"Gemm in bf16 dot"} and "pycompile kernel" not in capsys.readouterr().err
    assert_compiled()


@torch.no_grad()
def test_no_activation_is_stored_in_float32(monkeypatch):
    """One product waits for another, and a norm widens its input for two users."""

    def function(x, gate, up):
        hidden = (F.silu(x @ gate) * (x @ up) + x).float()
        return (hidden * hidden.square().mean(-1, keepdim=True).rsqrt()).bfloat16() @ up

    stored = []

    def fuse(*args, run=compiler.fuse):
        steps = run(*args)
        stored.extend(x.meta.dtype for step in steps for x in step.reads() if x.meta.numel == 90 * 64)
        return steps

    monkeypatch.setattr(compiler, "fuse", fuse)
    inputs = [(torch.randn(rows, 64) / 4).bfloat16() for rows in (90, 64, 64)]
    assert_near([pycompile.compile(function)(*inputs)], [function(*inputs)])
    assert set(stored) == {torch.bfloat16}
    assert_compiled()
