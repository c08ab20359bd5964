"""Recording and replaying, with a stand-in that, like a CUDA graph, knows only addresses and reuses its outputs."""

import pytest
import torch
from helpers import assert_compiled, assert_same, gradients, leaf
from torch import nn

import pycompile
from pycompile.inductor import compiler
from pycompile.inductor.triton import eligibility
from pycompile.runtime.gpu import cuda, cuda_graphs
from pycompile.runtime.plan import load_plan


def at_its_address(x):
    """A tensor that stays where `x` is now, wherever `x` goes."""
    return x.data if isinstance(x, torch.Tensor) else x


class Tape:
    """Replays one call of a plan, on the memory and with the numbers that it had when it was recorded."""

    calls = None  # a list, while one is being recorded

    def __init__(self, function, sibling):
        self.sibling, self.replays, Tape.calls = sibling, 0, []
        try:
            self.outputs = function()
            self.call = Tape.calls[-1]  # any before it only allocates
        finally:
            Tape.calls = None

    @staticmethod
    def load_plan(plan, label, prelude, consuming):
        run = load_plan(plan, label, prelude, consuming)

        def noted(*arguments):
            if Tape.calls is not None:
                inputs = [at_its_address(x) for x in (arguments[0] if consuming else arguments)]
                Tape.calls.append(lambda: run(*([list(inputs)] if consuming else inputs)))
            return run(*arguments)

        return noted

    def replay(self):
        self.replays += 1
        for old, new in zip(self.outputs, self.call(), strict=True):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    made = []

    def record(function, device, sibling):
        made.append(Tape(function, sibling))
        return made[-1], made[-1].outputs

    monkeypatch.setenv("PYCOMPILE_TARGET", "cpp")
    monkeypatch.setattr(compiler, "gpus_of", lambda graph: [torch.device("cpu")])
    monkeypatch.setattr(compiler, "load_plan", Tape.load_plan)
    monkeypatch.setattr(eligibility, "_obstacles", lambda graph, gpus: ())
    monkeypatch.setattr(cuda_graphs, "_by_stream", {})
    for name, stand_in in dict(record=record, stream=lambda device: 0, is_recording=lambda: False).items():
        monkeypatch.setattr(cuda, name, stand_in)
    return made


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def test_later_calls_overwrite_neither_outputs_nor_what_a_backward_needs(tapes):
    model, inputs = network(), [leaf(4, 6) for _ in range(5)]
    observed = []
    for run in (pycompile.compile(model, mode="reduce-overhead"), model):
        results = [run(x) for x in inputs]
        observed.append([(y, gradients(y, [x, [*model.parameters()]])) for x, y in zip(inputs, results, strict=True)])
    assert_same(*observed)
    assert tapes[0].replays == 4 and tapes[1].sibling is tapes[0] and sum(tape.replays for tape in tapes[1:]) == 4
    assert_compiled()


@torch.no_grad()
def test_weights_are_read_in_place_until_one_moves(tapes):
    model, inputs = network(), [torch.randn(4, 6) for _ in range(8)]
    compiled, kept = pycompile.compile(model, mode="reduce-overhead"), []
    for step, x in enumerate(inputs):
        model[0].weight.mul_(-1)
        if step >= 4:
            kept.append(model[2].bias)
            model[2].bias = nn.Parameter(torch.randn(3))
        assert_same(compiled(x), model(x))
    assert [tape.replays for tape in tapes] == [3, 4]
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
    assert sum(tape.replays for tape in tapes) >= 8
    assert_compiled(graphs=None)


@torch.no_grad()
def test_each_size_is_recorded_up_to_a_limit(tapes, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    model = network()
    compiled = pycompile.compile(model, mode="reduce-overhead", dynamic=True)
    for x in [torch.randn(rows, 6) for rows in range(2, 14) for _ in range(3)]:
        assert_same(compiled(x), model(x))
    assert [tape.replays for tape in tapes] == [2] * cuda_graphs.MAX_RECORDINGS
    assert "as often as it may be" in capsys.readouterr().err
    assert_compiled()


def test_a_recording_that_fails_is_not_tried_again(tapes, monkeypatch):
    def refuse(*args):
        tapes.append(None)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda, "record", refuse)
    compiled, x = pycompile.compile(lambda x: x.sin() * 2, mode="reduce-overhead"), torch.randn(5)
    assert_same([compiled(x) for _ in range(4)], [x.sin() * 2] * 4)
    assert tapes == [None]
    assert_compiled()


def test_other_modes_record_nothing(tapes):
    compiled, x = pycompile.compile(lambda x: x.sin() * 2), torch.randn(5)
    assert_same([compiled(x) for _ in range(3)], [x.sin() * 2] * 3)
    assert not tapes
    assert_compiled()


def test_a_write_in_place_reaches_whichever_tensor_is_passed(tapes):
    def function(cache, x):
        cache[3] = x
        return cache.sum(0)

    compiled = pycompile.compile(function, mode="reduce-overhead")
    first, second = torch.zeros(20, 4), torch.zeros(20, 4)
    for cache in (first, second, second, second, first):
        x, want = torch.randn(4), cache.clone()
        assert_same((compiled(cache, x), cache), (function(want, x), want))
    assert [tape.replays for tape in tapes] == [3, 1]
    assert_compiled()
