import pytest
import torch
import torch.nn.functional as F
from helpers import check

from pycompile.inductor.passes.memory import Block, stack_blocks


def rotary(x, angle):
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle


@pytest.mark.parametrize("shape", [(1, 40), (64, 100), (4, 50, 333)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * 0.125).masked_fill(w > 1, -1e9).softmax(-1),
        lambda x, w: F.layer_norm(x + x.sin(), w.shape, w, w),
        lambda x, w: F.gelu(x + w) * 0.5 + x,
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w,
        lambda x, w: ((x * w).exp(), (x * w).exp().sum(-1), x.amax(-1)),
    ],
    ids=["softmax", "layer norm", "bias, activation, residual", "rms norm", "several outputs"],
)
def test_one_kernel(function, shape):
    check(function, torch.randn(shape), torch.randn(shape[-1]), kernels=1)


def test_equal_kernels_are_built_once():
    def layers(x, w):
        for _ in range(6):
            x = F.gelu(x.logcumsumexp(0) + w)
        return x

    check(layers, torch.randn(40, 33), torch.randn(33), kernels=1, fallbacks=6)


@pytest.mark.parametrize("length", [1, 3, 7, 8, 9, 31, 64, 65, 100_003])
def test_every_tail_length(length):
    check(lambda x: (x.exp() + 1, x.sum(), x.amin(), (x > 0).to(torch.uint8), x.bfloat16()), torch.randn(length))


@pytest.mark.parametrize("shape", [(3001, 5), (4096, 130), (3, 70_001), (70, 9, 300)])
def test_reductions_along_each_dimension(shape):
    check(lambda x: [(x.mean(dim), x.amax(dim)) for dim in range(x.ndim)], torch.randn(shape))


def test_long_sums_do_not_drift():
    check(lambda x: (x.mean(), x.view(-1, 2).mean(0), x.view(2, -1).mean(1)), torch.full((6_000_000,), 0.7))


def test_a_neighbouring_row_is_not_read_too_early():
    def shifted(x):
        y = x.exp()
        return y[1:] + y[:-1], y.t() + y, rotary(y, x[0])

    check(shifted, torch.randn(300, 300))


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(lambda x: (x.softmax(1), x.sum(0), x.flatten().tanh()), torch.randn(101, 1003))
    finally:
        torch.set_num_threads(before)


def test_convolutions_keep_eagers_strides_at_the_edges():
    net = torch.nn.Sequential(
        *(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(True)),
        *(torch.nn.MaxPool2d(2), torch.nn.Conv2d(8, 8, 3, groups=8), torch.nn.ConvTranspose2d(8, 5, 4, 2)),
    ).eval()
    with torch.no_grad():
        check(net, torch.randn(2, 3, 20, 21))
        check(net, torch.randn(2, 3, 20, 21).contiguous(memory_format=torch.channels_last))


def test_buffers_share_memory_only_when_their_lives_do_not_overlap():
    blocks = [Block(step, 64 * (1 + step % 3), step, step + 2) for step in range(30)]
    spans = {}
    for block, below in stack_blocks(blocks):
        start = max((spans[other][1] for other in below), default=0)
        spans[block] = start, start + block.size
    for a in blocks:
        for b in blocks[a.first + 1 : a.last + 1]:
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]
    assert max(end for _, end in spans.values()) == 64 * 6
