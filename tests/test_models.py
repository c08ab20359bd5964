"""Real architectures, unmodified, each as one graph."""

import copy

import pytest
import torch
from helpers import assert_compiled, gradients

import pycompile

SMALL = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, vocab_size=100)


def language_model(family, **config):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SMALL, **config))
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, 6:] = 0
    return model, lambda run: run(input_ids=IDS, attention_mask=mask).last_hidden_state


def image_model(name):
    model, x = pytest.importorskip("torchvision").models.get_model(name), torch.randn(2, 3, 64, 64)
    return model, lambda run: run(x.to(next(run.parameters()).dtype))


IDS = torch.arange(18).view(2, 9) + 5
MODELS = {
    "bert": lambda: language_model("bert", intermediate_size=48),
    "gpt2": lambda: language_model("gpt2"),
    "llama": lambda: language_model("llama", intermediate_size=48, num_key_value_heads=2),
    "resnet50": lambda: image_model("resnet50"),
    "mobilenet": lambda: image_model("mobilenet_v3_small"),
}


# A rounding error can flip a ReLU, which changes every gradient before it a little.
TOLERANCES = {"resnet50": 2e-2, "mobilenet": 2e-2}


def relative_error(got, want):
    got, want = (torch.cat([x.flatten() for x in side if x is not None]) for side in (got, want))
    return (got - want).norm() / want.norm()


@pytest.mark.parametrize("name", MODELS)
def test_inference(name):
    model, call = MODELS[name]()
    for traces in (1, 0):  # the second time it comes from the cache
        pycompile.reset()
        with torch.no_grad():
            assert relative_error([call(pycompile.compile(model.eval()))], [call(model)]) < 1e-4
        assert_compiled(fallbacks=None)
        assert pycompile.stats().traces == traces
    assert pycompile.stats().kernels > 0 and sum(pycompile.stats().fallbacks.values()) <= 1


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name):
    """In training mode, each parameter's on its own, against float64."""
    model, call = MODELS[name]()
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    names, exact_model = [name for name, _ in model.named_parameters()], copy.deepcopy(model).double()
    got, eager, exact = (
        gradients(call(run), list(run.parameters())) for run in (pycompile.compile(model), model, exact_model)
    )
    assert [x is None for x in got] == [x is None for x in eager]
    known = [row for row in zip(names, got, eager, exact, strict=True) if row[1] is not None]
    # Some gradients, such as that of the keys' bias, cancel to nothing but rounding errors.
    noise = 1e-6 * max(truth.square().mean().sqrt() for *_, truth in known)
    for parameter, ours, theirs, truth in known:
        allowed = 4 * (theirs - truth).norm() + TOLERANCES.get(name, 1e-4) * truth.norm() + noise * truth.numel() ** 0.5
        assert (ours - truth).norm() <= allowed, parameter
    assert_compiled(fallbacks=None)
    assert sum(pycompile.stats().fallbacks.values()) <= 2
