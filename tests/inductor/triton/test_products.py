"""Which products and convolutions are kernels of ours by default, and their values."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, compare, leaf
from torch import nn

import pycompile
from pycompile.inductor import tensor_cores
from pycompile.inductor.triton import tiles
from pycompile.runtime.gpu import interleaved, launchers


def half(*shape, scale=1.0):
    return (torch.randn(shape) * scale).bfloat16()


def products_in(listed_kernels):
    return sum("add_product" in kernel for kernel in listed_kernels)


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_SMALL_WORK", 0)


# What follows a product, and whether a kernel of ours saves a pass with it.
EPILOGUES = {
    "activation": (F.gelu, True),
    "transposed residual": (lambda y: (y.view(2, 35, 48).transpose(1, 2) + torch.ones(48, 1)).relu(), True),
    "nothing": (lambda y: y, False),
    "reduction": (lambda y: F.layer_norm(y + 1, (48,)), False),
    "stored and reduced": (lambda y: (y.relu(), y.relu().sum(0)), False),
    "slices": (lambda y: y[:, :24] * y[:, 24:], False),
}


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_shallow_product_takes_its_epilogue(name, listed_kernels):
    epilogue, is_fused = EPILOGUES[name]
    check(lambda x, w, b: epilogue(F.linear(x, w, b)), half(70, 72), half(48, 72, scale=0.1), half(48))
    assert products_in(listed_kernels) == is_fused
    assert not is_fused or len(listed_kernels) == 1


@pytest.mark.parametrize(("depth", "dtype"), [(36, torch.bfloat16), (40, torch.float32)])
def test_the_library_keeps_unaligned_and_wide_operands(depth, dtype, listed_kernels):
    check(lambda x, w: F.linear(x, w).relu(), torch.randn(70, depth).to(dtype), torch.randn(48, depth).to(dtype))
    assert not products_in(listed_kernels)


@pytest.mark.usefixtures("nothing_is_small")
def test_unaligned_rows_are_stored_by_their_product_in_bands_of_tiles(monkeypatch, listed_kernels):
    monkeypatch.setattr(tiles, "CACHED_BYTES", 0)
    monkeypatch.setattr(tiles, "BAND", 2)
    monkeypatch.setattr(launchers, "FEW_PROGRAMS", 1000)
    check(F.linear, half(2, 35, 24), half(61, 24, scale=0.2), half(61))
    assert len(listed_kernels) == products_in(listed_kernels) == 1 and "band" in listed_kernels[0]


@pytest.mark.parametrize(("columns", "has_bias"), [(73, False), (74, True), (76, False), (79, True)])
def test_unaligned_rows_are_interleaved_sets_of_aligned_ones(columns, has_bias, monkeypatch, listed_kernels):
    def aligned_products(a, b, out):
        calls.append(all(x.data_ptr() % 16 == 0 and {step % 8 for step in x.stride()} == {0, 1} for x in (a, b, out)))
        return bmm(a, b, out=out)

    calls, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", aligned_products)
    monkeypatch.setattr(interleaved, "MIN_ROWS", 2)
    monkeypatch.setattr(tensor_cores, "PAD_THRESHOLD", 16)
    weights = [half(columns, 24, scale=0.2), half(columns)][: 1 + has_bias]
    first = half(3, 25, 24)
    pycompile.mark_dynamic(first, 1)
    compiled = pycompile.compile(F.linear)
    for x in (first, half(3, 400, 24), half(3, 2, 24)):
        torch.testing.assert_close(compiled(x, *weights), F.linear(x, *weights), atol=0.02, rtol=0.02)
    assert_compiled()
    assert len(calls) >= 2 and all(calls) and (has_bias or not listed_kernels)


def test_the_library_gets_aligned_rows_in_both_passes(monkeypatch):
    def aligned_product(a, b):
        calls.append(all(step == 1 or step % 8 == 0 for step in (*a.stride(), *b.stride(), b.shape[1])))
        return mm(a, b)

    calls, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", aligned_product)
    monkeypatch.setattr(tiles, "beats_library", lambda *_: False)
    monkeypatch.setattr(tensor_cores, "PAD_THRESHOLD", 16)
    check(F.linear, *[leaf(*shape, dtype=torch.float16) for shape in ((36, 40), (75, 40), (75,))])
    assert calls == [True] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_rounded_weight_gets_its_gradient_from_the_product(dtype):
    def gradient(function, x):
        weight = torch.ones(16, 24, requires_grad=True)
        with torch.autocast("cpu", dtype):
            function(x, weight).backward(torch.ones(40, 16, dtype=dtype))
        return weight.grad

    x = torch.full((40, 24), 2056.0).to(dtype).float()
    x[0] = 1
    got = gradient(pycompile.compile(F.linear), x)
    assert_compiled()
    assert torch.equal(got, x.sum(0).expand(16, 24) if dtype == torch.bfloat16 else gradient(F.linear, x))


@pytest.mark.usefixtures("nothing_is_small")
def test_only_one_of_two_products_takes_their_sum(listed_kernels):
    check(lambda x, v, w: (x @ v + x @ w).relu(), half(70, 16), half(16, 24, scale=0.2), half(16, 24, scale=0.2))
    assert len(listed_kernels) == products_in(listed_kernels) == 1


def test_a_tall_product_leaves_gelu_to_the_library(listed_kernels):
    inputs = half(512, 16), half(24, 16, scale=0.3), half(24)
    check(lambda *inputs: F.gelu(F.linear(*inputs), approximate="tanh"), *inputs)
    assert not products_in(listed_kernels)


def test_small_products_of_one_form_share_a_launch(listed_kernels):
    weights = [half(columns, 40, scale=0.1) for columns in (64, 64, 32)]
    check(lambda x, weights: [F.linear(x, w) for w in weights], half(40, 40), weights, kernels=1)
    assert products_in(listed_kernels) == 1


def test_small_products_have_gradients():
    x, w, b = (leaf(*shape, dtype=torch.bfloat16) for shape in ((48, 40), (56, 40), (56,)))
    check(lambda x, w, b: F.linear(x, w / 8, b).tanh(), x, w, b)


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 24, 7, 5), 1, {}),
        ((3, 16, 1, 1), 1, {}),
        ((2, 16, 7, 6), 1, {"stride": 2, "padding": 1}),
        ((2, 80, 6, 5), 3, {"padding": 1}),
        ((1, 8, 9, 11), (2, 3), {"stride": (2, 1), "padding": (0, 3), "dilation": (3, 2)}),
        ((2, 3, 13, 12), 7, {"stride": 2, "padding": 3}),
        ((2, 4, 9, 14), 4, {"stride": 4}),
        ((1, 1, 30), 3, {"padding": 1}),
        ((2, 8, 20), 5, {"padding": 2}),
        ((1, 8, 3, 4, 5), 2, {"padding": 1}),
    ],
)
@torch.no_grad()
def test_a_convolution_is_an_implicit_product(shape, kernel, options, listed_kernels):
    convolution = getattr(nn, f"Conv{len(shape) - 2}d")(shape[1], 40, kernel, **options)
    x = half(*shape)
    x[0, 0].view(-1)[x[0, 0].numel() // 2] = torch.inf  # which padding must not spread
    check(nn.Sequential(convolution, nn.ReLU()).bfloat16(), x)
    assert products_in(listed_kernels) == 1


@pytest.mark.parametrize(
    ("kernel", "options", "products"),
    [(3, {"padding": 1}, 2), ((2, 5), {"padding": (3, 0), "dilation": (2, 1)}, 2), (3, {"stride": 2}, 1)],
)
def test_a_depthwise_convolution_and_its_inputs_gradient(kernel, options, products, listed_kernels):
    check(nn.Conv2d(40, 40, kernel, groups=40, bias=False, **options).half(), leaf(2, 40, 7, 9, dtype=torch.float16))
    assert sum("tl.fma" in kernel for kernel in listed_kernels) == products


@pytest.mark.usefixtures("nothing_is_small")
def test_a_pointwise_convolution_and_its_gradients_are_matrix_products(monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    check(F.conv2d, leaf(2, 16, 5, 3, dtype=torch.float16), leaf(24, 16, 1, 1, dtype=torch.float16))
    assert capsys.readouterr().err.count("CallTorch mm(") == 3


@torch.no_grad()
def test_a_residual_block_of_any_size_is_its_convolutions_alone(listed_kernels):
    layers = [nn.Conv2d(16, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16)]
    branch = nn.Sequential(*layers).to(torch.bfloat16, memory_format=torch.channels_last).eval()

    def block(x):
        return (branch(x) + x).relu()

    compiled = check(block, half(2, 5, 7, 16).movedim(3, 1), dynamic=True)
    compare(block, compiled, half(3, 23, 12, 16).movedim(3, 1))
    assert_compiled()
    assert products_in(listed_kernels) == 2 and len(listed_kernels) <= 3  # one more for the norms' factors
