"""`freezing` and `max-autotune`."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import assert_compiled, assert_same
from torch import nn

import pycompile
from pycompile.inductor import freezing
from pycompile.runtime import timing


def network():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 48, 3, padding=1), nn.Tanh()]
    layers += [nn.ConvTranspose2d(48, 20, 4, 2, 1), nn.Conv2d(20, 20, 3, groups=20), nn.Linear(42, 70)]
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_weights_are_prepared_once_for_each_instance(dynamic, monkeypatch):
    prepared, initialise = [], freezing.Frozen.__init__

    def counting(self, setup, *args):
        initialise(self, lambda *inputs: (prepared.append(None), setup(*inputs))[1], *args)

    monkeypatch.setattr(freezing.Frozen, "__init__", counting)
    models, x = [network(), network()], torch.randn(3, 3, 24, 24)
    for model in models * 2:
        assert_same(pycompile.compile(model, freezing=True, dynamic=dynamic)(x), model(x))
    assert len(prepared) == 2
    models[0].load_state_dict(models[1].state_dict())
    assert_same(pycompile.compile(models[0], freezing=True, dynamic=dynamic)(x), models[1](x))
    assert_compiled()


@torch.no_grad()
def test_frozen_weights_die_with_their_model():
    model = network()
    pycompile.compile(model, freezing=True)(torch.randn(3, 3, 24, 24))
    [frozen] = [x for x in gc.get_objects() if type(x) is freezing.Frozen and x.prepared]
    packed = weakref.ref(next(iter(frozen.prepared.values()))[1][0])
    del model
    assert packed() is None
    assert_compiled()


@torch.no_grad()
def test_without_freezing_any_change_to_a_weight_is_seen():
    model, x = network(), torch.randn(3, 3, 24, 24)
    compiled = pycompile.compile(model)
    for parameter in model.parameters():
        assert_same(compiled(x), model(x))
        parameter.data.mul_(-1)
    assert_compiled()


def test_training_is_not_frozen():
    model, x = network(), torch.randn(2, 3, 24, 24)
    twin = pycompile.compile(copy.deepcopy(model), freezing=True)
    for _ in range(2):
        for each in (model, twin):
            each(x).mean().backward()
            for parameter in each.parameters():
                parameter.data.sub_(parameter.grad)
    assert_same(twin(x), model(x))
    assert_compiled()


def test_autotuning_takes_the_fastest_and_remembers_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    timed, seconds = [], timing.seconds

    def last_is_fastest(run, device):
        seconds(run, device)
        timed.append(run)
        return 1 / len(timed)

    monkeypatch.setattr(timing, "seconds", last_is_fastest)
    a, b = torch.randn(50, 60), torch.randn(60, 70)
    for _ in range(2):
        pycompile.reset()
        assert_same(pycompile.compile(lambda a, b: (a @ b).relu(), mode="max-autotune")(a, b), (a @ b).relu())
        assert len(timed) == 3 * timing.ROUNDS
        assert "['mm']" in capsys.readouterr().err.rpartition("[pycompile plan]")[2]
        assert_compiled()
