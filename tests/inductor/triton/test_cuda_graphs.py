"""Recording and replaying, with the stand-in of `tapes.py`."""

import pytest
import torch
from helpers import assert_compiled, assert_same
from torch import nn

import pycompile
from pycompile.runtime.gpu import cuda, cuda_graphs
from pycompile.runtime.gpu.copies import copies_of


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


@torch.no_grad()
def test_weights_are_read_in_place_and_each_set_of_them_has_its_recording(tapes):
    models = [network() for _ in range(12)]
    compiled = [pycompile.compile(model, mode="reduce-overhead") for model in models]
    for _ in range(4):
        for model, run in zip(models, compiled, strict=True):
            model[0].weight.data.mul_(-1)
            x = torch.randn(4, 6)
            assert_same(run(x), model(x))
    assert tapes.replays == [3] * 12 and tapes.pools == 1
    weights = [{x.data_ptr() for x in model.parameters()} for model in models]
    assert all(own < {x.data_ptr() for x in tape.inputs} for own, tape in zip(weights, tapes, strict=True))
    assert_compiled()


@torch.no_grad()
def test_an_input_is_read_in_place_until_another_comes_and_outputs_stay(tapes):
    model, x = network(), torch.randn(4, 6)
    compiled, inputs = pycompile.compile(model, mode="reduce-overhead"), [x, x, x, *torch.randn(3, 4, 6), x]
    assert_same([compiled(x) for x in inputs], [model(x) for x in inputs])
    assert tapes.replays == [3, 3]
    assert_compiled()


@torch.no_grad()
def test_a_recording_is_not_replayed_on_storage_that_a_weight_has_left(tapes):
    model, x = network(), torch.randn(4, 6)
    compiled = pycompile.compile(model, mode="reduce-overhead")
    for _ in range(3):
        assert_same(compiled(x), model(x))
    model[0].weight.data = torch.randn(8, 6)
    assert_same(compiled(x), model(x))
    tapes[0].replay()
    assert not torch.allclose(tapes[0].outputs[0], model(x)), "the stand-in cannot show a stale recording"
    assert_compiled()


@torch.no_grad()
def test_a_changing_number_is_not_baked_into_a_recording(tapes):
    def scale(x, factor, shift):
        return x.sin() * factor + shift

    compiled, x = pycompile.compile(scale, mode="reduce-overhead", dynamic=True), torch.randn(5)
    for numbers in [(2, 0.5), (3, 0.5), (3, 1.5), (2, 0.5)]:
        assert_same([compiled(x, *numbers) for _ in range(3)], [scale(x, *numbers)] * 3)
    assert sum(tapes.replays) >= 8
    assert_compiled(graphs=None)


@torch.no_grad()
def test_each_size_is_recorded_up_to_a_limit(tapes, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    model = network()
    compiled = pycompile.compile(model, mode="reduce-overhead", dynamic=True)
    for x in [torch.randn(rows, 6) for rows in range(2, 14) for _ in range(3)]:
        assert_same(compiled(x), model(x))
    assert tapes.replays == [2] * cuda_graphs.MAX_SIZES
    assert capsys.readouterr().err.count("recorded for 8 other sets of sizes") == 1
    assert_compiled()


def test_sizes_whose_outputs_are_dearer_to_copy_than_to_launch_are_not_recorded(tapes, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    compiled = pycompile.compile(lambda x: x * 2, mode="reduce-overhead", dynamic=True)
    for x in [torch.randn(size) for size in (2**20, 100) for _ in range(3)]:
        assert_same(compiled(x), x * 2)
    assert tapes.replays == [2] and tapes[0].outputs[0].numel() == 100
    assert capsys.readouterr().err.count("copying its outputs") == 1
    assert_compiled()


def test_a_recording_that_fails_is_not_tried_again(tapes, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")

    def refuse(*args):
        tapes.append(None)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda, "record", refuse)
    compiled, x = pycompile.compile(lambda x: x.sin() * 2, mode="reduce-overhead"), torch.randn(5)
    assert_same([compiled(x) for _ in range(4)], [x.sin() * 2] * 4)
    assert tapes == [None]
    [_, reason, _] = capsys.readouterr().err.splitlines()
    assert reason.endswith("recording it failed: operation not permitted when stream is capturing")
    assert_compiled()


def test_other_modes_record_nothing(tapes):
    compiled, x = pycompile.compile(lambda x: x.sin() * 2), torch.randn(5)
    assert_same([compiled(x) for _ in range(3)], [x.sin() * 2] * 3)
    assert not tapes
    assert_compiled()


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_a_write_in_place_reaches_whichever_tensor_is_passed(target, tapes, monkeypatch):
    monkeypatch.setenv("PYCOMPILE_TARGET", target)

    def function(cache, x):
        cache[3] = x
        return cache.sum(0)

    compiled = pycompile.compile(function, mode="reduce-overhead")
    first, second = torch.zeros(20, 4), torch.zeros(20, 4)
    for cache in (first, second, second, second, first, second):
        x, want = torch.randn(4), cache.clone()
        assert_same((compiled(cache, x), cache), (function(want, x), want))
    assert tapes.replays == [3, 1] and (first._version, second._version) == (2, 4)
    assert [tape.inputs[0].data_ptr() for tape in tapes] == [second.data_ptr(), first.data_ptr()]
    assert_compiled()


def test_each_stream_has_its_own_pool(tapes):
    compiled, x = pycompile.compile(lambda x: x.sin() * 2, mode="reduce-overhead"), torch.randn(5)
    for tapes.stream in [0, 1] * 3:
        assert_same(compiled(x), x.sin() * 2)
    assert tapes.replays == [2, 2] and tapes.pools == 2
    assert_compiled()


def test_a_recording_made_in_inference_mode_gives_fresh_outputs(tapes):
    compiled, inputs = pycompile.compile(lambda x: (x.sin(), x), mode="reduce-overhead"), torch.randn(4, 5).unbind()
    with torch.inference_mode():
        results = [compiled(x) for x in inputs]
    assert all(same is x and sine.is_inference() for (sine, same), x in zip(results, inputs, strict=True))
    assert_same([sine for sine, _ in results], [x.sin() for x in inputs])
    assert tapes.replays == [3]
    assert_compiled()


def test_copies_keep_strides_and_take_any_dtype():
    x = torch.arange(24.0).view(2, 3, 4)
    tensors = [
        x,
        x.permute(2, 0, 1),
        x[:, 1:, ::2],
        x[:1].expand(5, 3, 4),
        x[:0],
        x[0, 0, 1],
        x.to(torch.uint64),
        x > 3,
    ]
    for copy, tensor in zip(copies_of(tensors), tensors, strict=True):
        assert copy.stride() == tensor.stride() and copy.tolist() == tensor.tolist()
        assert copy.untyped_storage() is not tensor.untyped_storage()
