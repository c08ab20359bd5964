"""`__torch_function__` of subclasses and of modes, and what is left to eager by design."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, check_story, leaf
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pycompile
from pycompile.errors import CompileError


class Bare(torch.Tensor):
    pass


class Doubling(Bare):
    factor = 2

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * cls.factor if function in (torch.sin, torch.Tensor.add, F.relu) else result


class Measured(torch.Tensor):
    """It carries an attribute along."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.unit = next(x.unit for x in args if isinstance(x, cls))
        return result


class Diagonal:
    """No tensor at all."""

    def __init__(self, values):
        self.values = values

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return args[0] * args[1].values if function is torch.matmul else NotImplemented


class Noting(TorchFunctionMode):
    def __init__(self, notes, label=""):
        self.notes = notes
        self.label = label

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.notes.append((self.label, function, len(args), sorted(kwargs or {})))
        return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))


def described(x):
    return type(x).__name__, dict(vars(x)), x.as_subclass(torch.Tensor)


def program(x):
    y = F.relu(torch.sin(x) + 1) ** 2
    values, _ = (2 - y).max(0)
    return torch.cat([y.T.softmax(0).sum(1), values / x.shape[1]])[1:]


@pytest.mark.parametrize("cls", [Bare, Doubling])
def test_results_have_eagers_class_values_and_gradients(cls):
    def story(compile):
        compiled = compile(program, fullgraph=True)
        seen = []
        for kind, rows in [(cls, 3), (cls, 4), (cls, 301), (torch.Tensor, 3)]:
            x = leaf(rows, 5, dtype=torch.float64)
            result = compiled(x.as_subclass(kind))
            seen.append((described(result), torch.autograd.grad(result.as_subclass(torch.Tensor).square().sum(), x)))
        return seen

    check_story(story, graphs=3, backend="inductor" if cls is Doubling else "aot_eager")


def test_a_subclass_is_asked_before_its_base_and_its_state_is_guarded(monkeypatch):
    def story(compile):
        add = compile(lambda a, b: a + b, fullgraph=True)
        operands = torch.randn(3).as_subclass(Bare), torch.randn(3).as_subclass(Doubling)
        results = []
        for factor in (2, 5):
            monkeypatch.setattr(Doubling, "factor", factor)
            results.append(described(add(*operands)))
        with torch._C.DisableTorchFunctionSubclass():
            return results, described(add(*operands))

    check_story(story, graphs=3)


def test_attributes_identity_and_writes():
    def update(x):
        x.mul_(2)
        made = (x.as_subclass(torch.Tensor) + 1).as_subclass(Measured)
        made.unit = x.unit + "/s"
        return x.contiguous(), made.exp(), Bare(torch.ones(2))

    def story(compile):
        compiled = compile(update, fullgraph=True)
        seen = []
        for unit in ("m", "kg"):
            x = torch.randn(4).as_subclass(Measured)
            x.unit = unit
            results = compiled(x)
            seen.append((results[0] is x, x._version, [*map(described, results)]))
        return seen

    check_story(story)


def test_a_subclass_crosses_a_graph_break():
    def function(x):
        y = torch.sin(x)
        pycompile.graph_break()
        return y + 1

    check_story(lambda compile: described(compile(function)(torch.randn(3).as_subclass(Doubling))), 2, breaks=1)


def test_an_object_that_is_no_tensor():
    check(lambda x, values: torch.matmul(x, Diagonal(values)).relu(), leaf(3, 4), leaf(4), fullgraph=True)


def test_modes_see_eagers_calls_in_order():
    def story(compile):
        compiled = compile(program, fullgraph=True)
        seen = []
        for rows in (3, 4, 200):
            x = torch.randn(rows, 5)
            notes = []
            with Noting(notes, "outer"), Noting(notes, "inner"):
                result = compiled(x)
            seen.append((result, notes))
        return seen, compiled(x)

    check_story(story, graphs=3)


def test_a_mode_that_is_entered_inside_lasts_across_a_break():
    def function(x, notes):
        with Noting(notes):
            y = torch.sin(x)
            pycompile.graph_break()
            y = torch.sin(y)
        return torch.sin(y)

    def story(compile):
        notes = []
        return compile(function)(torch.randn(3), notes), notes, torch._C._len_torch_function_stack()

    check_story(story, graphs=2, breaks=1)


def test_a_model_trains_under_a_default_device():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU())
    torch.set_default_device("cpu")
    try:
        check(model, leaf(3, 4), fullgraph=True)
    finally:
        torch.set_default_device(None)


def test_the_default_device_is_the_innermost_and_is_guarded():
    @functools.cache
    def table():
        return torch.ones(2)

    def function(x):
        with torch.device("cpu"):
            y = x + torch.arange(3)
        return y, torch.get_default_device().type, table().device.type

    def story(compile):
        compiled, x = compile(function), torch.randn(3)
        table.cache_clear()
        with torch.device("meta"):
            first = compiled(x)
        return first, compiled(x)

    check_story(story, breaks=None)


def test_torchvisions_tensors():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def function(image):
        return (image - image.mean()) / image.shape[-1], image.to(torch.float64), tv_tensors.Mask(image[0] > 0)

    def story(compile):
        compiled, image = compile(function, fullgraph=True), tv_tensors.Image(torch.randn(3, 4, 4))
        first = compiled(image)
        with tv_tensors.set_return_type("TVTensor"):
            return [*map(described, (*first, *compiled(image)))]

    check_story(story, graphs=2)


class Opaque(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return torch.ones(3)


def scaled(x, odd):
    return (x * 2).sin() + torch.sum(odd * 2)


ODD_TENSORS = {
    "sparse": lambda: torch.eye(3).to_sparse(),
    "opaque": lambda: torch.Tensor._make_wrapper_subclass(Opaque, (3,)),
}


@pytest.mark.parametrize(
    ("cls", "spoil"), [(torch.Tensor, torch.Tensor.to_sparse), (torch.Tensor, torch._neg_view), (Bare, torch._neg_view)]
)
def test_a_tensor_that_was_left_to_eager_takes_no_ordinary_one_with_it(cls, spoil):
    def doubled_and_summed(x, y):
        return (x * 2).sin() + torch.sum(y * 3)

    x, y = torch.randn(3), torch.randn(3, 3).as_subclass(cls)
    torch.testing.assert_close(pycompile.compile(doubled_and_summed)(x, spoil(y)), doubled_and_summed(x, spoil(y)))
    pycompile.reset()  # the variant with the break is still stored
    torch.testing.assert_close(pycompile.compile(doubled_and_summed)(x, y), doubled_and_summed(x, y))
    assert_compiled()


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_a_tensor_that_is_left_to_eager_is_named_once(kind, caplog):
    x, odd = torch.randn(3), ODD_TENSORS[kind]()
    with pytest.raises(CompileError, match="by design"):
        pycompile.compile(scaled, fullgraph=True)(x, odd)
    for _ in range(2):  # the second time from the cache
        pycompile.reset()
        caplog.clear()
        for _ in range(2):
            torch.testing.assert_close(pycompile.compile(scaled)(x, odd), scaled(x, odd))
        assert_compiled(None, None)
        assert len(caplog.messages) == 1 and "by design" in caplog.text and "scaled" in caplog.text
    assert "by design" in str(pycompile.explain(scaled)(x, odd).notes)


def test_a_dispatch_mode_is_named_once(caplog):
    x = torch.randn(3)
    with FlopCounterMode(display=False):
        with pytest.raises(CompileError, match="dispatch mode"):
            pycompile.compile(scaled, fullgraph=True)(x, x)
        for _ in range(2):
            pycompile.compile(scaled)(x, x)
    assert len(caplog.messages) == 1 and "dispatch mode" in caplog.text
    assert_compiled(graphs=0)


def test_the_code_around_a_meta_tensor_is_compiled():
    def function(x):
        y = x.sin() * torch.ones(3).numel()
        return y, torch.ones(2), y.cos()

    def story(compile):
        x = torch.randn(3)
        with torch.device("meta"):
            return compile(function)(x)

    check_story(story, graphs=2, breaks=1)


class Twice(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize("name", ["__call__", "forward"])
def test_a_module_that_is_left_to_eager_is_named_by_its_own_line(name, caplog):
    x = torch.randn(3)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(getattr(pycompile.compile(Twice()), name)(x), x * 2)
    [message] = caplog.messages
    assert f"{__file__}:{Twice.forward.__code__.co_firstlineno} in forward" in message and "by design" in message
