"""Runs the examples in the docs with and without the compiler. They download small pretrained models."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same

import pycompile

FOLDER = Path(__file__).parents[1] / "docs" / "examples"
# The variable that holds each example's result, and the most graphs that it may take.
EXAMPLES = {"classify": ("scores", 1), "train": ("losses", 2), "generate": ("text", 3), "pipeline": ("answer", 3)}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_example(name, monkeypatch):
    pytest.importorskip("timm")
    pytest.importorskip("transformers")
    monkeypatch.setattr("sys.argv", [name, "resnet18.a1_in1k"])
    (variable, graphs), results = EXAMPLES[name], []
    for disabled in "01":
        monkeypatch.setenv("PYCOMPILE_DISABLE", disabled)
        torch.manual_seed(0)
        result = runpy.run_path(str(FOLDER / f"{name}.py"))[variable]
        results.append(torch.tensor(result).half() if name == "train" else result)
    assert_same(*results)
    assert_compiled(graphs=None, fallbacks=None)
    assert pycompile.stats().graphs <= graphs
