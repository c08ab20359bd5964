"""Quantized models as they are stored. The files beside this one were written by the first release of format 1."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, run_python
from torch import nn

import pycompile

HERE = Path(__file__).parent
IDS = torch.arange(8).view(2, 4)


def small(precision=None):
    """It takes two rows of four ids. A row of each becomes the channels of a convolution."""
    model = nn.Sequential(
        nn.Embedding(16, 32),
        nn.modules.linear.NonDynamicallyQuantizableLinear(32, 32),
        nn.Linear(32, 16, bias=False),
        nn.Flatten(),
        nn.Unflatten(1, (16, 4)),
        nn.Conv1d(16, 16, 2),
        nn.ConvTranspose1d(16, 2, 2),
    )
    model[2].weight = model[0].weight
    if precision:
        pycompile.quantize(model[:3], precision)
        pycompile.quantize(model[3:], "int8")
    return model


def through_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: through_torch(x, weights_only=False)]
)
def test_copies(copied):
    model = small("int4")
    result = copied(model)
    assert torch.equal(result(IDS), model(IDS))
    assert result[0].weight_integers is result[2].weight_integers is not model[0].weight_integers


def test_a_compiled_layer_of_a_subclass_stays_compiled():
    layer, x = small("int8")[1], torch.randn(3, 32)
    restored = pickle.loads(pickle.dumps(pycompile.compile(layer)))
    torch.testing.assert_close(restored(x), layer(x), rtol=0, atol=1e-2)
    assert_compiled()


@pytest.mark.parametrize("saved, made", [("int4", "int4"), ("int4", "int8"), ("int8", "int4")])
def test_state_dict_brings_its_precision(saved, made):
    model, other = small(saved), small(made)
    other.load_state_dict(through_torch(model.state_dict()))
    assert torch.equal(other(IDS), model(IDS))


def test_loading_needs_no_float_weights():
    model = small("int4")
    with torch.device("meta"):
        other = small()
    pycompile.quantize(other, "int8").load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(other(IDS), model(IDS))


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = small("int4"), small("int4")
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(IDS), model(IDS))


def test_what_does_not_fit_is_refused():
    model = small("int4")
    want, state = model(IDS), model.state_dict()
    changes = {"1.weight_format": torch.tensor(2.0), "1.weight_scales": torch.ones(32, 5)}
    changes |= {"1.weight_integers": torch.ones(32, 16), "5.weight_integers": torch.ones(16, 16, 2, dtype=torch.int8)}
    for key, value in changes.items():
        with pytest.raises(ValueError, match="format 2" if "format" in key else "do not make"):
            model.load_state_dict(state | {key: value})
    assert torch.equal(model(IDS), want)
    for target, source in ((model, small()), (small(), model)):
        with pytest.raises(RuntimeError, match="Missing key"):
            target.load_state_dict(source.state_dict())
    model[1].pickle_format = 2
    with pytest.raises(ValueError, match="format 2"):
        pickle.loads(pickle.dumps(model))


def test_a_state_dict_of_format_1():
    stored, model = torch.load(HERE / "state_dict.format1.pt"), small("int8")
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(IDS), stored["result"], rtol=0, atol=1e-2)


def test_a_pickle_of_format_1_in_a_new_process():
    script = """
        import sys, torch
        stored = torch.load(sys.argv[1], weights_only=False)
        torch.testing.assert_close(stored["model"](stored["ids"]), stored["result"], rtol=0, atol=1e-2)
    """
    run_python("-c", script, HERE / "model.format1.pt")
