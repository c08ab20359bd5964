"""`freezing` and `max-autotune`."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from helpers import assert_compiled, assert_same
from torch import nn

import pycompile
from pycompile.runtime import timing
from pycompile.runtime.frozen import Frozen


def network():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 48, 3, padding=1), nn.Tanh()]
    layers += [nn.ConvTranspose2d(48, 20, 4, 2, 1), nn.Conv2d(20, 20, 3, groups=20), nn.Linear(42, 70)]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def prepared(monkeypatch):
    """A list that grows each time weights are prepared."""
    runs, initialise = [], Frozen.__init__

    def counting(self, setup, *args):
        initialise(self, lambda *inputs: (runs.append(None), setup(*inputs))[1], *args)

    monkeypatch.setattr(Frozen, "__init__", counting)
    return runs


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_weights_are_prepared_once_for_each_instance(dynamic, prepared):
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
    [frozen] = [x for x in gc.get_objects() if type(x) is Frozen and x.prepared]
    packed = weakref.ref(next(iter(frozen.prepared.values())).results[0])
    del model
    assert packed() is None
    assert_compiled()


class ThroughData(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad.sign(), alpha=self.defaults["lr"])


OPTIMIZERS = {
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "fused SGD": functools.partial(torch.optim.SGD, fused=True),
    "fused Adagrad": functools.partial(torch.optim.Adagrad, fused=True),
    "foreach Adam": functools.partial(torch.optim.Adam, foreach=True),
    "through data": ThroughData,
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_step_is_seen_and_leaves_other_models_prepared(name, is_compiled, prepared):
    student, teacher, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(64, 64)
    optimizer = OPTIMIZERS[name](student.parameters(), lr=0.1)
    step = pycompile.compile(lambda: optimizer.step()) if is_compiled else optimizer.step
    for _ in range(3):
        with torch.no_grad():
            for model in (student, teacher) * 2:
                assert_same(pycompile.compile(model, freezing=True)(x), model(x))
        student(x).square().sum().backward()
        step()
        optimizer.zero_grad()
    assert len(prepared) == 1 + 3
    assert_compiled(graphs=1 + is_compiled, fallbacks=None if is_compiled and "fused" in name else 0)


def swapping(change):
    def swapped(model):
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            change(model)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    return swapped


def assign_data(model):
    model.weight.data = torch.randn(64, 64)


def reuse_the_address(model):
    values = model.weight.detach().numpy()
    values *= -2
    model.weight.data = torch.from_numpy(values)


def move_within_the_storage(model):
    if model.weight.untyped_storage().nbytes() == model.weight.nbytes:
        model.weight.data = torch.randn(4, 64, 64)[0]
    else:
        model.weight.data = model.weight.as_strided((64, 64), (64, 1), model.weight.storage_offset() + 64 * 64)


CHANGES = {
    "a round trip through bfloat16": lambda model: model.bfloat16().float(),
    "a swapping round trip": swapping(lambda model: model.bfloat16().float()),
    "a swapping load": swapping(lambda model: model.load_state_dict(nn.Linear(64, 64).state_dict())),
    "an assigning load": lambda model: model.load_state_dict(nn.Linear(64, 64).state_dict(), assign=True),
    "swap_tensors": lambda model: torch.utils.swap_tensors(model.weight, nn.Linear(64, 64).weight),
    "a vector": lambda model: nn.utils.vector_to_parameters(torch.randn(64 * 65), model.parameters()),
    "assigned data": assign_data,
    "a reused address": reuse_the_address,
    "another offset": move_within_the_storage,
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_weights_that_are_replaced_are_prepared_again(name, prepared):
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    compiled = pycompile.compile(model, freezing=True)
    for _ in range(3):
        assert_same([compiled(x), compiled(x)], [model(x)] * 2)
        CHANGES[name](model)
    assert len(prepared) == 3
    assert_compiled()


@torch.no_grad()
def test_buffers_and_weights_that_the_graph_writes_are_not_frozen():
    model, x = network()[:3], torch.randn(3, 3, 24, 24)

    def decay_and_run(model, x):
        model[0].weight.data.mul_(0.5)
        return model(x)

    compiled, twin = pycompile.compile(decay_and_run, freezing=True), copy.deepcopy(model)
    for _ in range(3):
        assert_same(compiled(model, x), decay_and_run(twin, x))
        for each in (model, twin):
            each[1].running_mean.data.add_(1)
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
        assert "CallTorch mm(" in capsys.readouterr().err.rpartition("[pycompile plan]")[2]
        assert_compiled()


def test_a_write_at_a_break_inside_a_compiled_step_is_seen():
    class Broken(ThroughData):
        step = pycompile.disable(ThroughData.step)

    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    optimizer = Broken(model.parameters(), lr=0.1)
    step, frozen = pycompile.compile(lambda: optimizer.step()), pycompile.compile(model, freezing=True)
    for _ in range(3):
        with torch.no_grad():
            assert_same(frozen(x), model(x))
        model(x).square().sum().backward()
        step()
    assert_compiled(graphs=None, breaks=None)
