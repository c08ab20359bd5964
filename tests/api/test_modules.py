import copy
import gc
import inspect
import io
import pickle
import threading
import weakref
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same, check_story
from torch import nn

import pycompile
from pycompile.errors import CompileError


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0

    def forward(self, x, scale=1.0):
        self.calls += 1
        return self.linear(x).tanh() * scale

    def twice(self, x):
        return self(self.forward(x))


def test_it_is_still_the_module():
    model = Counter()
    compiled = pycompile.compile(model)
    assert isinstance(compiled, Counter) and type(model) is Counter and repr(compiled) == repr(model)
    assert list(compiled.state_dict()) == list(model.state_dict()) and vars(compiled) is vars(model)
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    x = torch.randn(2, 4)
    expected = model.twice(x)
    assert pycompile.stats().graphs == 0
    assert_same(compiled.twice(x), expected)
    assert model.calls == 4 and not compiled.eval().linear.training
    assert_compiled(graphs=2)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
def test_copies_are_compiled_and_have_their_own_weights(duplicate):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(2, 4)
    other, expected = duplicate(pycompile.compile(model, fullgraph=True)), model(x)
    nn.init.zeros_(model[0].weight)
    assert_same(other(x), expected)
    assert_compiled()


def test_a_module_pickled_in_format_1_still_opens():
    model = pickle.loads((Path(__file__).parent / "leaky_relu.format1.pickle").read_bytes())
    assert isinstance(model, nn.LeakyReLU) and model(torch.tensor([-4.0, 2.0])).tolist() == [-1, 2]
    assert_compiled(kernels=1)


def test_checkpoints_from_torch_compile_load():
    model, donor = pycompile.compile(Counter()), Counter()
    model.load_state_dict({f"_orig_mod.{key}": value for key, value in donor.state_dict().items()})
    assert_same(model(x := torch.randn(4)), donor(x))
    assert_compiled()


def test_hooks_modes_and_weights_are_read_afresh():
    def story(compile):
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model, x, seen = compile(net), torch.randn(5, 3), []
        results = [model(x)]
        handle = net[0].register_forward_hook(lambda module, args, y: seen.append(y.detach()) or -y)
        results.append(model(x))
        handle.remove()
        model.eval()
        net[0].weight.data.mul_(-2)
        results.append(model(x))
        net[0].forward = torch.sin
        return results, model(x), seen, list(net.buffers())

    check_story(story, graphs=4, breaks=0)


def test_instances_of_a_class_share_code():
    check_story(lambda compile: [compile(nn.Linear(4, 2))(torch.randn(3, 4)) for _ in range(20)], graphs=1)


def test_nothing_outlives_its_user():
    def use():
        class Local(Counter):
            pass

        net, x = Local(), torch.randn(3, 4)
        y = pycompile.compile(net)(x)
        y.sum().backward()
        return [weakref.ref(thing) for thing in (net, net.linear.weight, x, y, Local)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
    assert_compiled()


def test_many_threads_share_one_compilation():
    model, x = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.LayerNorm(512)), torch.randn(8, 200, 64)
    compiled, start, results = pycompile.compile(model), threading.Barrier(8), {}

    @torch.no_grad()
    def work(index):
        start.wait()
        results[index] = [compiled(x[index]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([results[index] for index in range(8)], [[model(row).detach()] * 10 for row in x])
    assert_compiled()


def test_models_that_come_and_go_share_their_code():
    for _ in range(3):
        model, x = nn.Linear(3, 2), torch.randn(4, 3)
        assert_same(pycompile.compile(model)(x), model(x))
        gc.collect()
    assert_compiled()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_module_runs_as_it_is(caplog):
    x, plain = torch.randn(4, 3), nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    for scripted in torch.jit.script(plain), torch.jit.trace(plain, x):
        pycompile.reset()
        assert pycompile.compile(scripted) is scripted
        outer = nn.Sequential(nn.GELU(), scripted, nn.Tanh())
        assert_same(pycompile.compile(outer)(x), outer(x))
        assert_compiled(graphs=2, breaks=None)
        for model in scripted, outer:
            pycompile.reset()
            with pytest.raises(CompileError, match="a TorchScript module runs in eager by design"):
                pycompile.compile(model, fullgraph=True)(x)
    assert "a TorchScript module runs in eager by design" in caplog.text
