"""An export takes only sizes that eager takes, also for operators whose shapes `compile` learns from dry runs."""

import export_sweep
import pytest
import torch
import torch.nn.functional as F
from exports import assert_like_eager, dynamic, manifest_of, run_exported
from torch import nn

from pycompile.prims.decompositions import products

SLICE = [
    *("cross", "diagonal_scatter", "grid_sampler_2d", "narrow_copy", "put"),
    *[f"nn.functional.{name}" for name in ("pad.reflect", "unfold", "max_unpool2d", "pixel_unshuffle")],
]


@pytest.mark.parametrize("name", SLICE)
def test_a_slice_of_the_sweep(name):
    assert export_sweep.judge(name) == "checked"


def test_the_sweep_notices_a_missing_condition(monkeypatch):
    monkeypatch.setattr(products, "require", lambda condition: None)
    monkeypatch.setattr(products, "equal", lambda a, b: True)
    with pytest.raises(AssertionError, match="must have length 3"):
        export_sweep.judge("cross")


NEED_ROOM = {
    "unfold": lambda x: F.unfold(x, 7),
    "reflection": lambda x: F.pad(x, (6, 6, 1, 1), "reflect"),
    "narrow_copy": lambda x: x.narrow_copy(3, 3, 4),
}


@pytest.mark.parametrize("name", NEED_ROOM)
def test_sizes_that_eager_refuses_are_refused(export, name):
    function = NEED_ROOM[name]
    folder = export(function, dynamic(torch.randn(1, 2, 20, 20), 2, 3))
    for sizes in (7, 7), (9, 300):
        assert_like_eager(folder, function, torch.randn(1, 2, *sizes))
    for x in torch.randn(1, 2, 4, 4), torch.randn(1, 2, 20, 6):
        with pytest.raises(RuntimeError):
            function(x)
        with pytest.raises(RuntimeError, match="was not exported for the sizes"):
            run_exported(folder, x)


def test_a_square_example_serves_oblong_images(export):
    convolution = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(convolution, nn.PixelShuffle(2), nn.AdaptiveAvgPool2d(4), nn.Flatten(2))
    folder = export(model, dynamic(torch.randn(1, 4, 16, 16), 2, 3))
    for sizes in (2, 3), (48, 64), (201, 7):
        assert_like_eager(folder, model, torch.randn(1, 4, *sizes))


def test_a_small_size_that_needs_aten_is_left_out(export):
    def function(x):
        return x.std(-1), x.topk(min(3, x.shape[1])), F.max_pool1d(x, 2)

    folder = export(function, dynamic(torch.randn(2, 50), 1))
    for length in 2, 3, 5000:
        assert_like_eager(folder, function, torch.randn(2, length))
    with pytest.raises(RuntimeError, match=r"needs that .*size\(0\) >= 2"):
        run_exported(export(torch.var, dynamic(torch.randn(50), 0)), torch.randn(1))


def test_an_input_that_is_never_read_may_change_too(export):
    def function(x, mask):
        return x * 2

    folder = export(function, dynamic(torch.randn(4, 3), 0), dynamic(torch.randn(4, 3), 0))
    assert [x["sizes"] for x in manifest_of(folder)["inputs"]] == [[None, 3]] * 2
    for rows in 1, 700:
        assert_like_eager(folder, function, torch.randn(rows, 3), torch.randn(rows, 3))


def test_a_decoder_with_a_mask_starts_from_one_token(export):
    def step(x, keys, values, mask):
        keys, values = torch.cat([keys, x], 2), torch.cat([values, x * 2], 2)
        mask = torch.cat([mask, mask.new_ones(x.shape[0], x.shape[2])], 1)
        return F.scaled_dot_product_attention(x, keys, values, mask[:, None, None]), keys, values

    def inputs(new, old):
        tensors = [dynamic(torch.randn(1, 2, length, 8), 0, 2) for length in (new, old, old)]
        return *tensors, dynamic(torch.rand(1, old) < 0.5, 0, 1)

    folder = export(step, *inputs(5, 0))
    for lengths in (1, 0), (1, 1), (1, 2), (40, 300):
        assert_like_eager(folder, step, *inputs(*lengths))


def test_attention_needs_a_value_for_each_key(export):
    def inputs(keys, values):
        return torch.randn(1, 2, 5, 8), *[dynamic(torch.randn(1, 2, length, 8), 2) for length in (keys, values)]

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value)

    folder = export(attend, *inputs(7, 7))
    assert_like_eager(folder, attend, *inputs(900, 900))
    with pytest.raises(RuntimeError, match=r"needs that value.size\(2\) >= key.size\(2\)"):
        run_exported(folder, *inputs(900, 4))


def test_a_small_size_whose_outputs_come_in_another_order_is_refused(export):
    def function(x):
        return {"low": x.amin(0), "high": x.amax(0)} if len(x) > 1 else {"high": x[0] + 1, "low": x[0]}

    folder = export(function, dynamic(torch.randn(5, 2), 0))
    assert_like_eager(folder, function, torch.randn(300, 2))
    with pytest.raises(RuntimeError, match=r"needs that x.size\(0\) >= 2"):
        run_exported(folder, torch.randn(1, 2))


def test_a_refusal_names_a_condition_of_the_code_that_was_meant(export):
    folder = export(lambda x: x[5:] + 1, dynamic(torch.randn(7), 0))
    with pytest.raises(RuntimeError, match=r"needs that x.size\(0\) != 6"):
        run_exported(folder, torch.randn(6))
