"""Products and convolutions in kernels of ours, and the library's in other forms than eager's."""

import pytest
import torch
import torch.nn.functional as F
from gpu.stories import check, with_strides
from torch import nn

from pycompile.inductor.triton import tiles
from pycompile.runtime.gpu import cuda

pytestmark = pytest.mark.usefixtures("cuda_only")


def assert_tiled(listed_kernels, device, least):
    count = sum("add_product" in kernel for kernel in listed_kernels)
    assert count >= least or cuda.architecture(device) in tiles.LIBRARY_ARCHITECTURES


@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (48, False), (3, True)])
@torch.no_grad()
def test_a_residual_block(batch, dynamic, device, listed_kernels):
    def story(run):
        convolutions = nn.Conv2d(256, 48, 1), nn.Conv2d(48, 48, 3, 2, 1), nn.Conv2d(48, 256, 1)
        layers = [x for conv in convolutions for x in (conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())]
        branch = run.place(nn.Sequential(*layers)).to(memory_format=torch.channels_last).eval()
        block = run.compile(lambda x: (branch(x) + x[:, :, ::2, ::2]).relu(), dynamic=dynamic)
        shapes = [(batch, 29, 27), (20, 41, 15)][: 1 + dynamic]
        return with_strides(*[block(run.randn(*shape, 256).movedim(3, 1)) for shape in shapes])

    check(story, device, torch.bfloat16)
    assert_tiled(listed_kernels, device, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_layers_and_their_gradients(dtype, device, listed_kernels):
    def layers(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate / 16)) * F.linear(x, up / 16), down / 16)

    def story(run):
        inputs = run.leaf(136, 264), run.leaf(520, 264), run.leaf(520, 264), run.leaf(264, 520)
        output = run.compile(layers)(*inputs)
        return with_strides(output, *run.gradients([output], inputs))

    check(story, device, dtype)
    assert_tiled(listed_kernels, device, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_library_applies_gelu(dtype, device, listed_kernels):
    def story(run):
        layer = run.compile(lambda x, w, bias: F.gelu(F.linear(x, w, bias), approximate="tanh"))
        x, weight, bias = run.randn(3, 700, 256), run.randn(520, 256) / 8, run.randn(520)
        extremes = run.place(torch.tensor([torch.nan, torch.inf, -torch.inf, -300.0]).repeat(130))
        special = layer(x, weight, extremes)
        return with_strides(layer(x, weight, bias)), special.isnan(), special.isinf(), special == 0

    check(story, device, dtype)
    assert not listed_kernels


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(144, 3, 1), (32, 5, 2), (96, 7, 1)])
def test_a_depthwise_convolution(channels, kernel, stride, device, listed_kernels):
    def story(run):
        layer = run.place(nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels))
        x = run.randn(5, 30, 27, channels).movedim(3, 1).requires_grad_()
        output = run.compile(nn.Sequential(layer, nn.SiLU()))(x)
        return with_strides(output, *run.gradients([output], [x, *layer.parameters()]))

    check(story, device, torch.bfloat16)
    assert any("tl.fma" in kernel for kernel in listed_kernels)


def test_pointwise_convolutions_under_autocast(device):
    def story(run):
        layers = run.place(nn.Sequential(nn.Conv2d(64, 264, 1), nn.Tanh(), nn.Conv2d(264, 72, 1, bias=False)))
        x = run.leaf(16, 64, 57, 55)
        with run.autocast():
            output = run.compile(layers)(x)
        return with_strides(output, *run.gradients([output], [x, *layers.parameters()]))

    check(story, device, autocast=torch.bfloat16)


def test_an_operand_may_start_anywhere(device, listed_kernels):
    def story(run):
        function, weight = run.compile(lambda x, w: F.gelu(x @ w)), run.randn(96, 384) / 8
        return [function(run.randn(start + 50_000 * 96)[start:].view(-1, 96), weight) for start in (0, 3)]

    check(story, device, torch.bfloat16, graphs=None)
    assert_tiled(listed_kernels, device, 1)


@pytest.mark.parametrize(
    ("depth", "words", "length", "mode"),
    [(256, 9001, 700, None), (1032, 4099, 700, None), (264, 9002, 1101, None), (256, 4097, 2101, "reduce-overhead")],
)
def test_a_vocabulary_of_odd_size_under_autocast(depth, words, length, mode, device):
    def head(x, hidden, weight, bias):
        return F.linear(F.linear(x, hidden).tanh(), weight, bias)

    def story(run):
        weights = [(run.randn(*shape) / 16).requires_grad_() for shape in ((depth, 2048), (words, depth), (words,))]
        inputs = run.leaf(3, length, 2048), *weights
        compiled, results = run.compile(head), []
        for _ in range(3 if mode else 1):
            with run.autocast():
                output = compiled(*inputs)
            results = with_strides(output, *run.gradients([output], inputs))
        return results

    check(story, device, autocast=torch.bfloat16, mode=mode, replays=2 * bool(mode))


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(7, 2, 3), (16, 16, 0), (3, 1, 1)])
def test_a_stem_of_three_channels(kernel, stride, padding, device, listed_kernels):
    def story(run):
        stem = run.place(nn.Conv2d(3, 96, kernel, stride, padding))
        with run.autocast():
            output = run.compile(stem)(run.randn(6, 3, 97, 130))
        return with_strides(output, *run.gradients([output], list(stem.parameters())))

    check(story, device, autocast=torch.bfloat16)
    assert_tiled(listed_kernels, device, 1)
