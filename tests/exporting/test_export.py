"""What `export` takes, what it writes, and what it refuses."""

import collections
import functools
import itertools
import math
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from exports import assert_like_eager, dynamic, manifest_of, run_exported
from helpers import run_python
from torch import nn

import pycompile
from pycompile.errors import CompileError


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 64)
        self.joint = nn.Linear(64, 192)
        self.register_buffer("places", torch.randn(64, 300).T)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places[: ids.shape[1]]
        heads = self.joint(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return {"hidden": F.scaled_dot_product_attention(*heads, mask[:, None, None]), "count": mask.sum(1)}


def sentences(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) < torch.randint(length, (batch, 1)) + 1


def test_sizes_change_from_an_example_of_one_sentence(export):
    model = Encoder()
    ids, mask = sentences(1, 9)
    folder = export(model, ids, kwargs={"mask": mask}, dynamic=True)
    for sizes in (1, 9), (1, 1), (3, 1), (2, 2), (37, 300):
        assert_like_eager(folder, model, *sentences(*sizes))
    manifest = manifest_of(folder)
    assert manifest["inputs"] == [
        {"name": "ids", "dtype": "int64", "sizes": [None, None]},
        {"name": "mask", "dtype": "bool", "sizes": [None, None]},
    ]
    assert manifest["outputs"] == [
        {"name": "hidden", "dtype": "float32", "sizes": [None, 2, None, 32]},
        {"name": "count", "dtype": "int64", "sizes": [None]},
    ]
    with pytest.raises(RuntimeError, match=re.escape("ids [2, 301], mask [2, 301]: it needs that ids.size(1) <= 300")):
        run_exported(folder, *sentences(2, 301))
    with pytest.raises(RuntimeError, match=re.escape("it needs that ids.size(1) <= 300")):
        run_exported(folder, *sentences(1, 301))
    with pytest.raises(RuntimeError, match=r"needs that \w+.size\(0\) == \w+.size\(0\)"):
        run_exported(folder, sentences(2, 5)[0], sentences(3, 5)[1])


def test_size_one_means_what_it_does_in_eager(export):
    def function(x):
        return x.squeeze(0) * (2 if len(x) == 1 else 3)

    folder = export(function, dynamic(torch.randn(4, 5), 0))
    for rows in 1, 2, 1000:
        assert_like_eager(folder, function, torch.randn(rows, 5))


@pytest.mark.parametrize("example_length", [1, 3, 9])
def test_a_loop_takes_every_length_whatever_the_example_s(export, example_length):
    def function(x):
        state = x[:, 0]
        for step in range(x.shape[1]):
            state = torch.tanh(state + x[:, step])
        return state, x[:, 1:] - x[:, :-1]

    folder = export(function, dynamic(torch.randn(2, example_length), 0, 1))
    for batch, length in itertools.product([1, 2, 40], [1, 2, 3, 4, 5, 100]):
        assert_like_eager(folder, function, torch.randn(batch, length))


def test_a_size_that_is_zero_in_the_example_can_grow(export):
    def function(new, past):
        return torch.cat([past, new], 2).softmax(2)

    folder = export(function, dynamic(torch.randn(3, 2, 4), 0), dynamic(torch.randn(3, 2, 0), 0, 2))
    for batch, length in itertools.product([1, 5], [0, 1, 2, 100]):
        assert_like_eager(folder, function, torch.randn(batch, 2, 4), torch.randn(batch, 2, length))


def test_sizes_that_the_model_does_not_tie_are_small_together(export):
    def function(x, mask):
        return x * 2, mask.sum(1)

    folder = export(function, torch.randn(2, 6), torch.randn(2, 6), dynamic=True)
    for shape in (1, 1), (1, 7), (50, 1):
        assert_like_eager(folder, function, torch.randn(shape), torch.randn(shape))


def test_padding_to_a_multiple_may_add_nothing(export):
    def function(x):
        return F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))

    folder = export(function, dynamic(torch.randn(2, 3, 9, 9), 2, 3))
    for height, width in (8, 8), (8, 5), (101, 12):
        assert_like_eager(folder, function, torch.randn(2, 3, height, width))


def test_a_size_that_python_computes_with_stays_fixed(export):
    def function(x):
        return x / math.sqrt(x.shape[1])

    with pytest.warns(UserWarning, match=r"x.size\(1\) is marked dynamic, but the exported model needs it to be 5"):
        folder = export(function, dynamic(torch.randn(4, 5), 0, 1))
    assert_like_eager(folder, function, torch.randn(70, 5))
    with pytest.raises(RuntimeError, match=r"x.size\(1\) == 5"):
        run_exported(folder, torch.randn(4, 6))


def test_inputs_and_outputs_are_apart_and_contiguous_whatever_the_example_shares(export):
    weight = torch.randn(3, 4)

    def function(a, rest, scale, unused):
        total = a + rest["b"][0] * scale + weight
        return total, total, total.T, total[1:], a, weight, None, torch.tensor([1, 2]), a.sum(), a[:0]

    strided = torch.randn(4, 3).T
    folder = export(function, strided, {"b": [strided]}, 2, weight)
    assert [entry["name"] for entry in manifest_of(folder)["inputs"]] == ["a", "rest.b.0", "unused"]
    assert_like_eager(folder, function, torch.randn(4, 3).T, {"b": [torch.randn(3, 4)]}, 2, torch.randn(3, 4))


def test_every_dtype_passes(export):
    def function(*inputs):
        return [x + x for x in inputs]

    names = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 bool".split()
    inputs = [(torch.rand(5) * 9).to(getattr(torch, name)) for name in names]
    assert_like_eager(export(function, *inputs), function, *inputs)


@pytest.mark.filterwarnings("ignore:quantize leaves")
@pytest.mark.parametrize("precision", ["int8", "int4", "bfloat16"])
def test_lower_precision_stays_small(export, precision):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(512, 512)).eval()
    x = torch.randn(20, 32, 6, 6)
    float_bytes = sum(weight.nbytes for weight in model.parameters())
    model, x = (
        (model.bfloat16(), x.bfloat16()) if precision == "bfloat16" else (pycompile.quantize(model, precision), x)
    )
    folder = export(model, x)
    [got] = run_exported(folder, x)
    assert (got - model(x)).norm() < 0.01 * got.norm()
    assert (folder / "weights.safetensors").stat().st_size < 0.6 * float_bytes


def test_random_numbers_differ_between_calls(export):
    run = pycompile.load_exported(export(lambda x: F.dropout(x), torch.ones(4000)))
    [first], [second] = run(torch.ones(4000).numpy()), run(torch.ones(4000).numpy())
    assert 0.9 < first.mean() < 1.1 and 0.4 < (first == second).mean() < 0.6


def test_the_page_s_programs_run_without_torch_or_a_compiler(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    python, c, shell = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)[0] for kind in ("python", "c", "sh"))
    monkeypatch.chdir(tmp_path)
    exec(python, scope := {})
    wanted = scope["model"](scope["x"]).flatten().tolist()
    assert scope["scores"].flatten().tolist() == pytest.approx(wanted, abs=1e-5)

    (tmp_path / "main.c").write_text(c)
    printed = subprocess.run(["bash", "-ec", shell], check=True, capture_output=True, text=True).stdout
    assert [*map(float, printed.split())] == pytest.approx(wanted, abs=1e-5)
    [library] = Path("model").glob("*.so")
    needed = re.findall(r"NEEDED.*\[lib([\w+]+)", subprocess.check_output(["readelf", "-d", library], text=True))
    assert "c" in needed and set(needed) <= {"c", "m", "pthread", "stdc++", "gcc_s", "asan", "ubsan"}
    assert safetensors.torch.load_file("model/weights.safetensors")

    program = """
        import sys, numpy, pycompile
        model = pycompile.load_exported("model")
        print(*model(numpy.ones((2, 4), "float32"))[0].flat)
        assert "torch" not in sys.modules and "weights.safetensors" in open("/proc/self/maps").read()
    """
    assert [*map(float, run_python("-c", program, CXX="false").split())] == pytest.approx(wanted, abs=1e-5)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(3)

    def forward(self, x):
        self.total = self.total + x
        return x * 2


class Box:
    tensor = property(lambda self: self.hidden)

    def __init__(self):
        self.hidden = torch.ones(3)


def branching(x):
    return x + 1 if x.sum() > 0 else x


def counting(x, step):
    return x + 1 if step > 0 else x


@pycompile.assume_constant_result
def peak(x):
    return float(max(x))


@functools.cache
def first(tensors):
    return tensors[0] + 1


HEADS = torch.ones(1, 2, 5, 8)
REFUSED = {
    "a graph break": (branching, [], "branching"),
    "ATen": (lambda x: torch.linalg.inv(x.diag()), [], "linalg_inv_ex.default needs ATen"),
    "a write to an input": (lambda x: x.add_(1), [], "the call changes"),
    "state that is replaced": (Counter(), [], "the call changes .*total"),
    "a tensor that would become a weight": (lambda x, box: x + box.tensor, [Box()], "no pytree"),
    "a NumPy array": (lambda x, array: x + torch.from_numpy(array), [torch.ones(3).numpy()], "is a NumPy array"),
    "a value that the guards read": (counting, [torch.tensor(1)], "Python depends on"),
    "a model that is marked": (pycompile.disable(lambda x: x * 2), [], "marked to run uncompiled"),
    "a constant result of an input": (lambda x: x / peak(x), [], "marked as constant, and is given an input"),
    "a constant result of a deque": (
        lambda x, xs: x / peak(xs),
        [collections.deque([torch.ones(3)])],
        "given an input",
    ),
    "a cached result of a tuple": (lambda x, xs: x + first(xs), [(torch.ones(3),)], "given an input"),
    "keys without values": (lambda x, k: F.scaled_dot_product_attention(k, k, k[:, :, 1:]), [HEADS], "different sizes"),
    "no output": (lambda x: None, [], "holds no tensor"),
    "an error of eager's": (lambda x: x @ torch.ones(4), [], "."),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_writes_nothing(export, tmp_path, name):
    function, more, cause = REFUSED[name]
    with pytest.raises(CompileError, match=rf"cannot export .*test_export\.py:\d+ in .*{cause}"):
        export(function, torch.ones(3), *more)
    assert not any(tmp_path.iterdir())


def test_training_mode_is_refused_and_changes_nothing(export):
    model = nn.BatchNorm1d(3)
    with pytest.raises(CompileError, match=r"the call changes .* Call eval\(\)"):
        export(model, torch.randn(4, 3))
    assert model.num_batches_tracked == 0


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.hidden, self.is_busy = 0, None, False

    def forward(self, x):
        before, self.is_busy = self.is_busy, True
        self.calls += 1
        self.hidden = x * self.calls if self.hidden is None else self.hidden + x
        self.latest, self.is_busy = self.hidden, before
        return self.hidden


def test_state_that_an_export_drops_is_named(export):
    x = torch.randn(3)
    with pytest.warns(UserWarning, match=r"changes \S*calls\S*, \S*hidden\S*, but each call"):
        folder = export(Remembering(), x)
    assert_like_eager(folder, Remembering(), x)


CHANGES = {
    "append": ([], lambda state, x: state.append(x)),
    "length": ([], lambda state, x: state.append(1)),
    "eviction": (collections.deque([torch.ones(3)], maxlen=1), lambda state, x: state.append(x)),
    "order": ([1, 2], lambda state, x: state.reverse()),
    "member": ({1}, lambda state, x: state.add(len(state) + 1)),
    "deletion": ({1: 2}, lambda state, x: state.pop(1, None)),
    "key": ({}, lambda state, x: state.__setitem__(len(state), x)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_container_that_the_call_reads_and_changes_is_named(export, name):
    state, change = CHANGES[name]

    class Model(nn.Module):
        def forward(self, x):
            before = len(self.history) if name == "length" else sum(self.history)
            change(self.history, x)
            return x + before

    model = Model()
    model.history = state
    with pytest.warns(UserWarning, match="the call changes .*history"):
        export(model, torch.randn(3))


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.pending = 0, torch.ones(1)

    def forward(self, x):
        if len(x) == 1:
            self.position += 1
        if hasattr(self, "pending"):
            x = x + self.pending
            del self.pending
        return x + self.position


def test_state_that_is_deleted_or_changes_at_a_small_size_is_named(export):
    with pytest.warns(UserWarning, match=r"changes \S*pending\S*, \S*position"):
        export(Stream(), dynamic(torch.randn(5), 0))


def test_a_default_device_leaves_sizes_dynamic(export):
    model = nn.Linear(4, 3)
    with torch.device("cpu"):
        folder = export(model, dynamic(torch.randn(5, 4), 0))
    assert_like_eager(folder, model, torch.randn(300, 4))


@pytest.mark.filterwarnings("error")
def test_a_container_that_is_restored_or_never_read_is_no_state(export):
    stack, log, x = [2.0], [], torch.randn(3)

    def function(x):
        stack.append(3.0)
        log.append(x)
        return x * sum(stack) + stack.pop()

    assert_like_eager(export(function, x), function, x)


def test_bad_arguments_are_named(tmp_path):
    x = torch.ones(3)
    (tmp_path / "manifest.json").write_text("mine")
    cases = [
        (TypeError, "args must be a tuple", x, {}),
        (TypeError, "dynamic must be", (x,), {"dynamic": 1}),
        (ValueError, "unknown target 'sse'; the valid ones are", (x,), {"targets": ["sse"]}),
        (ValueError, "unknown target", (x,), {"targets": []}),
        (ValueError, "the input args.0 has dtype complex64", (x.cfloat(),), {}),
        (ValueError, "not a plain tensor", (x.to_sparse(),), {}),
        (FileExistsError, "its manifest.json is not replaced", (x,), {}),
    ]
    for kind, cause, args, options in cases:
        with pytest.raises(kind, match=cause):
            pycompile.export(torch.neg, args, tmp_path, **options)
    assert (tmp_path / "manifest.json").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_refused_by_name(export):
    x = torch.ones(3)
    for model in torch.jit.script(nn.Linear(3, 2)), torch.jit.trace(lambda x: x * 2, x):
        with pytest.raises(TypeError, match="a TorchScript model cannot be exported"):
            export(model, x)


def test_an_export_replaces_one_that_is_running(export):
    first, second, x = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(3)
    folder = export(first, x)
    running = pycompile.load_exported(folder)
    pycompile.export(pycompile.compile(second), (x,), folder, targets=manifest_of(folder)["targets"])
    assert_like_eager(folder, second, x)
    assert running(x.numpy())[0].tolist() == pytest.approx(first(x).tolist(), abs=1e-6)
