"""Operators that `compile` leaves to ATen, and for which an export has code of its own."""

import pytest
import torch
import torch.nn.functional as F
from exports import assert_like_eager, dynamic, run_exported
from helpers import run_python
from torch import nn


def test_products_that_no_template_takes(export):
    turns = torch.randn(3, dtype=torch.complex128)

    def function(x, volume, a):
        narrow, wide = x[0, :, :3, :2, None].repeat(1, 1, 1, 3), volume.transpose(0, 1)[..., :2, :3, :2]
        return (
            F.conv2d(x, narrow, stride=(2, 1), padding=2, dilation=(1, 2), groups=2),
            F.conv_transpose2d(x, narrow, stride=(3, 2), padding=1, output_padding=1, dilation=2, groups=2),
            F.conv3d(volume, wide.transpose(0, 1), stride=2, padding=1),
            F.conv_transpose3d(volume, wide, stride=(1, 2, 3), padding=1),
            torch._int_mm(torch.ones(2, 200, dtype=torch.int8), a.to(torch.int8).repeat(5, 20)),
            torch.view_as_real(a[:4, :3] * turns),
            a.long() @ a.T.long(),
            torch._weight_norm(volume, volume[:1, :1, :1, :1], 4),
            F.fold(volume.flatten().repeat(100).view(4, 20, 900), (31, 34), (2, 5)),
            torch.arange(9, -3, -2.0, dtype=torch.int64),
        )

    def inputs():
        return torch.randn(2, 6, 7, 9), torch.randn(2, 3, 4, 5, 6), torch.randn(40, 9, dtype=torch.float64)

    assert_like_eager(export(function, *inputs()), function, *inputs())


def test_sorting_puts_nan_last_and_keeps_ties_in_order(export):
    def function(x, integers):
        orders = [each.sort(dim=dim, descending=dim == 0, stable=True) for each in (x, integers) for dim in (0, 1)]
        best = [x.topk(3), x.topk(4, 0, largest=False), x.topk(36), integers.topk(2, largest=False)]
        return orders, [each.values for each in best], [each.indices for each in best]

    x = torch.randint(-3, 4, (5, 40)).float()
    x[1, 5:7] = x[1:, 3] = x[2] = torch.nan
    x[3, 2:], x[:, 9] = -torch.inf, torch.inf
    integers = torch.randint(-128, 128, (4, 9), dtype=torch.int8)
    folder = export(function, x, integers)
    got = run_exported(folder, x, integers)
    orders, values, _ = function(x, integers)
    torch.testing.assert_close(got[:12], [*[y for pair in orders for y in pair], *values], equal_nan=True)
    for source, dim, value, index in zip((x, x, x, integers), (1, 0, 1, 1), values, got[12:], strict=True):
        torch.testing.assert_close(source.gather(dim, index), value, equal_nan=True)  # eager breaks ties in any way
        assert index.sort(dim).values.diff(dim=dim).all()


def test_grid_sample_and_the_best_of_a_changing_length(export):
    def function(x, grid, scores):
        settings = ("bilinear", "zeros", False), ("bilinear", "border", True), ("nearest", "zeros", True)
        return [F.grid_sample(x, grid, *each) for each in settings], scores.topk(2)

    def inputs(length):
        return torch.randn(2, 3, 6, 5), torch.randn(2, 4, 7, 2), dynamic(torch.randn(length), 0)

    folder = export(function, *inputs(6))
    for length in 2, 50_000:
        assert_like_eager(folder, function, *inputs(length))


def test_attention_with_heads_of_any_width(export):
    def function(query, key, mask):
        attend = F.scaled_dot_product_attention
        return attend(query, key, key, mask, enable_gqa=True), attend(key, key, key, is_causal=True, scale=0.1)

    def inputs(width):
        mask = torch.rand(5, 7) < torch.linspace(0, 1, 5)[:, None]
        return dynamic(torch.randn(2, 4, 5, width), 3), dynamic(torch.randn(2, 2, 7, width), 3), mask

    folder = export(function, *inputs(16))
    for width in 16, 700:
        assert_like_eager(folder, function, *inputs(width))


def test_loops_branches_and_repeated_layers(export):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    layers, fixed, gru = nn.TransformerEncoder(layer, 4).eval(), nn.LSTM(32, 32), nn.GRU(32, 32, batch_first=True)
    for weight in layers.parameters():
        nn.init.normal_(weight, std=0.2)

    def function(x, y):
        hidden = gru(layers(x))[0]
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (hidden,)), fixed(y)

    folder = export(function, dynamic(torch.randn(2, 20, 32), 1), torch.randn(5, 2, 32))
    for length, shift in (1, 1), (20, -1), (300, 1):
        assert_like_eager(folder, function, torch.randn(2, length, 32), torch.randn(5, 2, 32) + shift)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torch_s_attention_layers_take_masks(export):
    attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()

    def function(x, padding):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return (
            attention(x, x, x),
            attention(x, x, x, padding, average_attn_weights=False),
            attention(x, x, x, ~padding, need_weights=False, attn_mask=future),  # some queries see no key
            encoder.layers[0](x, future),
            encoder.layers[0](x, src_key_padding_mask=padding),
            encoder(x, src_key_padding_mask=padding),
        )

    def inputs(length):
        return torch.randn(3, length, 16), torch.arange(length) > torch.randint(length, (3, 1))

    folder = export(function, *[dynamic(x, 1) for x in inputs(5)])
    for length in 1, 5, 70:
        assert_like_eager(folder, function, *inputs(length))
    with pytest.raises(RuntimeError, match="the model's own check"):
        run_exported(folder, torch.randn(3, 2, 16), torch.tensor([[True, False]] * 3))


REPEATED_LAYERS = """
import sys, torch, pycompile
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 4).eval()
x = torch.randn(2, 5, 32)
pycompile.export(model, (x,), sys.argv[1])
torch.testing.assert_close(torch.from_numpy(pycompile.load_exported(sys.argv[1])(x.numpy())[0]), model(x))
assert "pycompile.inductor.regions" in sys.modules
"""


def test_repeated_layers_in_a_process_that_has_compiled_nothing(tmp_path):
    run_python("-c", REPEATED_LAYERS, str(tmp_path / "model"))
