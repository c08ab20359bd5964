"""Faults are planted in each stage, and `verify` must find them."""

import dataclasses
import runpy

import pytest
import torch
from helpers import assert_compiled, check, leaf
from torch import nn

import pycompile
from pycompile.capture.registry import HANDLERS
from pycompile.inductor.cpp import scalars
from pycompile.prims import ops
from pycompile.prims.registry import DECOMPOSITIONS


def program(x, weight):
    y = (x @ weight).add_(1).split(2, 1)[1][..., ::1].sigmoid()
    z = torch.tanh(y) - y.mean()
    return z.exp() * len(x), z.argmax()


def plant_in_decomposition(monkeypatch, op):
    right = DECOMPOSITIONS[op]
    monkeypatch.setitem(
        DECOMPOSITIONS, op, dataclasses.replace(right, function=lambda *args: right.function(*args) * 1.5)
    )


FAULTS = {
    "kernel": ("inductor", "sub", lambda patch: patch.setitem(scalars.OPERATORS, ops.sub, "{0} + {1}")),
    "forward": ("prims", "tanh", lambda patch: plant_in_decomposition(patch, torch.ops.aten.tanh.default)),
    "backward": (
        "prims",
        "sigmoid",
        lambda patch: plant_in_decomposition(patch, torch.ops.aten.sigmoid_backward.default),
    ),
}


def test_a_sound_module_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
    verdict = pycompile.verify(model)(leaf(5, 4))
    assert verdict and verdict.graphs == 1 and "agrees" in str(verdict) and model[1].num_batches_tracked == 0
    assert pycompile.stats().kernels


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_stage_and_operator_and_a_script(fault, monkeypatch, tmp_path):
    stage, operator, plant = FAULTS[fault]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def status_of(script):
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(script))
        return exit.value.code

    with monkeypatch.context() as patch:
        plant(patch)
        inputs = [x.detach().requires_grad_(fault == "backward") for x in (leaf(3, 5), leaf(5, 4))]
        verdict = pycompile.verify(program, dynamic=True)(*inputs)
        assert not verdict and verdict.stage == stage and operator in verdict.operator and __file__ in verdict.line
        assert verdict.script.read_text().count("test_verify") == 1 and status_of(verdict.script)
    assert not status_of(verdict.script)


def test_a_fault_of_capture(monkeypatch):
    check(program, leaf(3, 5), leaf(5, 4))
    monkeypatch.setitem(HANDLERS, id(len), (len, lambda t, x: 7))
    assert pycompile.verify(program)(leaf(3, 5), leaf(5, 4)).stage == "capture"


def test_as_an_option(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    check(program, leaf(3, 5), leaf(5, 4), verify=True)
    FAULTS["forward"][2](monkeypatch)
    with pytest.raises(RuntimeError, match=r"prims differs from eager, first at torch\.tanh"):
        pycompile.compile(program, verify=True)(leaf(4, 5), leaf(5, 4))
    assert_compiled()


def test_a_whole_step_is_verified(monkeypatch, tmp_path):
    def step(x, weight):
        loss = (x @ weight).tanh().sum()
        loss.backward()
        return loss, weight.grad

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert pycompile.verify(step)(torch.randn(3, 5), leaf(5, 4))
    FAULTS["forward"][2](monkeypatch)
    assert pycompile.verify(step)(torch.randn(3, 5), leaf(5, 4)).stage == "prims"
