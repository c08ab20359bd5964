"""The shortcuts through `nn.Module`'s own methods must notice all that interpreting them would."""

from collections import OrderedDict

import pytest
import torch
from helpers import assert_same, check
from torch import nn

import pycompile


def double(module, args, output):
    return output * 2


def shadow_weight(layer, monkeypatch):
    del layer.weight
    layer.register_buffer("weight", torch.randn(4, 4))


def patch_lookup(layer, monkeypatch):
    lookup = nn.Module.__getattr__
    monkeypatch.setattr(nn.Module, "__getattr__", lambda self, name: None if name == "bias" else lookup(self, name))


def patch_call(layer, monkeypatch):
    call = nn.Module._call_impl
    monkeypatch.setattr(nn.Module, "_call_impl", lambda self, x: call(self, x) + 1)


CHANGES = {
    "hook": lambda layer, monkeypatch: layer.register_forward_hook(double),
    "pre-hook": lambda layer, monkeypatch: layer.register_forward_pre_hook(lambda _, args: (args[0] + 1,)),
    "global hook": lambda layer, monkeypatch: monkeypatch.setitem(nn.modules.module._global_forward_hooks, -1, double),
    "own forward": lambda layer, monkeypatch: setattr(layer, "forward", torch.sin),
    "compiled call": lambda layer, monkeypatch: setattr(layer, "_compiled_call_impl", torch.cos),
    "buffer for a parameter": shadow_weight,
    "patched lookup": patch_lookup,
    "patched call": patch_call,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_a_module_is_seen(change, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4))
    compiled = pycompile.compile(lambda x: model(x), backend="eager", fullgraph=True)
    x = torch.randn(2, 4)
    before = compiled(x)
    CHANGES[change](model[0], monkeypatch)
    assert not torch.equal(model(x), before)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_hook_that_the_frame_adds_is_called():
    def f(layer, x):
        first = layer(x)
        layer._forward_hooks[-1] = double
        return first, layer(x)

    first, second = pycompile.compile(f, backend="eager", fullgraph=True)(nn.Linear(4, 4), torch.randn(2, 4))
    torch.testing.assert_close(second, first * 2)


def test_a_global_hook_that_the_frame_adds_is_called(monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", hooks := OrderedDict())

    def f(layer, x):
        first = layer(x)
        hooks[-1] = double
        return first, layer(x)

    first, second = pycompile.compile(f, backend="eager", fullgraph=True)(nn.Linear(4, 4), torch.randn(2, 4))
    torch.testing.assert_close(second, first * 2)


def test_a_missing_member_has_torchs_message_until_it_is_added():
    def f(layer, x):
        try:
            return x * layer.scale, ""
        except AttributeError as error:
            return x + 1, str(error), error.name

    layer, x, compiled = nn.Linear(4, 4), torch.randn(4), pycompile.compile(f, backend="eager", fullgraph=True)
    assert_same(compiled(layer, x), f(layer, x))
    layer.register_buffer("scale", torch.randn(4))
    assert_same(compiled(layer, x), f(layer, x))


def test_a_repeated_view_is_a_view_of_its_own_operand():
    """Without gradients, only the first of like calls is run."""

    def f(a, b, weight):
        x, y = a.clone(), b.clone()
        with torch.no_grad():
            first, second = x[..., 1:].t(), y[..., 1:].t()
            second.add_(1)
            rows = [a[1:], b[1:], b[:-1]]
            rows[1].mul_(2)
        return first * weight, second, y, rows

    check(f, torch.randn(4, 4), torch.randn(4, 4), torch.randn(3, 4), backend="aot_eager")
