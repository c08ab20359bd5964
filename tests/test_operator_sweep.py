"""A seeded slice of the sweep of torch's operator database, and the sweep's own verdicts."""

import dataclasses
import os
import random

import operator_sweep
import pytest
import torch
import transform_sweep

from pycompile.prims.decompose import DECOMPOSITIONS

SLICE = random.Random(0).sample(sorted(operator_sweep.read_floor()["levels"]), 20)


@pytest.mark.parametrize("name", SLICE)
def test_an_operator_agrees_with_eager_and_keeps_its_level(name):
    if name not in operator_sweep.operators():
        pytest.skip("this release's database does not have it")
    assert not operator_sweep.is_below(operator_sweep.judge(name), operator_sweep.recorded_level(name))


def test_a_wrong_decomposition_is_found(monkeypatch):
    right = DECOMPOSITIONS[torch.ops.aten.tanh.default]
    wrong = dataclasses.replace(right, function=lambda *args: right.function(*args) * 1.0001)
    monkeypatch.setitem(DECOMPOSITIONS, torch.ops.aten.tanh.default, wrong)
    with pytest.raises(AssertionError, match="from float64"):
        operator_sweep.judge("tanh")


def test_the_floor_only_rises(monkeypatch, tmp_path):
    monkeypatch.setattr(operator_sweep, "FLOOR", tmp_path / "floor.json")
    operator_sweep.FLOOR.write_text('{"torch": "0.0", "levels": {"abs": "generated", "sort": "split"}}')
    operator_sweep.raise_floor({"abs": "aten", "sort": "aten", "new": "split"})
    assert operator_sweep.read_floor()["levels"] == {"abs": "generated", "sort": "aten", "new": "split"}


def dying(name, seed):
    return os._exit(1) if name == "fatal" else ("aten", "")


def test_the_sweep_goes_on_after_a_crash():
    verdicts = operator_sweep.verdicts(["fatal", "next"], 0, dying)
    assert [verdict for _, verdict, _ in verdicts] == ["crash", "aten"]


@pytest.mark.parametrize("way", transform_sweep.WAYS)
@pytest.mark.parametrize("name", ["cumsum", "nn.functional.conv1d"])
def test_an_operator_stays_in_the_graph_under_transforms(name, way):
    assert transform_sweep.judge(name, way, backend="prims") == "generated"
