"""What a later process finds in the cache. Where a new process is not the point, `reset()` stands in for one."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same, compare, leaf, run_python
from torch import nn

import pycompile
from pycompile.capture.dispatch import storage
from pycompile.capture.guards import queries
from pycompile.capture.interpreter import numbers
from pycompile.runtime.cache import store
from pycompile.runtime.cache.store import source_digest
from pycompile.runtime.cpu.isa import PORTABLE

PROGRAM = """
import json, sys, warnings
import torch, pycompile
from torch import nn

warnings.simplefilter("error")
SHIFT = 1.5

class Net(nn.Module):
    gain = 2

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(40, 48), nn.BatchNorm1d(48)

    def forward(self, x, power=2):
        x = self.norm(self.first(x)).relu() * self.gain + SHIFT
        print(end="")
        return {"loss": (nn.functional.dropout(x, 0.0) ** power).mean()}

if sys.argv[1:2] == ["load"]:
    pycompile.load_cache(sys.argv[2])
net = Net()
compiled, optimizer = pycompile.compile(net), torch.optim.Adam(net.parameters())
step = pycompile.compile(lambda: optimizer.step())
for rows in (8, 9, 10):
    x = torch.randn(rows, 40)
    losses = [model(x)["loss"] for model in (compiled, net)]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, net.first.weight)) for loss in losses])
    compiled(x)["loss"].backward()
    step()
if sys.argv[1:2] == ["save"]:
    pycompile.save_cache(sys.argv[2])
print(json.dumps([vars(pycompile.stats()), [name for name in sys.modules if name.startswith("pycompile.")]]))
"""
# Each module costs every start half a millisecond. These are the beginnings of names.
NEVER_ON_A_CPU = """
    api.exporting api.inspecting api.quantizing capture.numpy commands diagnostics.explanation diagnostics.page
    driver.explaining driver.verification exporting inductor.cpp.standalone inductor.cpp.templates.quantized
    inductor.triton quantization runtime.gpu.cubins runtime.gpu.cuda runtime.gpu.launchers runtime.gpu.recordings
""".split()
NEVER_WHEN_WARM = """
    api.bundling autograd.compiler capture.interpreter capture.pytorch capture.stdlib driver.pipelines inductor prims
    runtime.gpu.triton_kernels runtime.plan tracing.tracer
""".split()


def run_program(*arguments, unwanted, **environment):
    """Its `stats()`."""
    stats, modules = json.loads(run_python(*arguments, **environment))
    assert not [name for name in modules if name.removeprefix("pycompile.").startswith(tuple(unwanted))]
    return stats


def test_a_new_process_neither_traces_nor_builds_and_imports_only_what_it_needs(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    cache, bundle = tmp_path / "cache", tmp_path / "bundle"
    unwanted = {*NEVER_ON_A_CPU, *NEVER_WHEN_WARM}
    cold = run_program(tmp_path / "program.py", "save", bundle, unwanted=NEVER_ON_A_CPU, PYCOMPILE_CACHE_DIR=cache)
    warm = run_program(tmp_path / "program.py", unwanted=unwanted, PYCOMPILE_CACHE_DIR=cache, CXX="false")
    assert cold["traces"] and cold["kernels"] and warm == cold | {"traces": 0}

    moved = (tmp_path / "program.py").rename(tmp_path / "moved.py")
    nowhere = {"PYCOMPILE_CACHE_DIR": "", "HOME": "/proc/none", "XDG_CACHE_HOME": "", "CXX": "none"}
    assert run_program(moved, "load", bundle, unwanted=unwanted - {"api.bundling"}, **nowhere) == warm


def test_a_variant_that_names_the_tracer_is_noticed(monkeypatch, variants_load_without_the_tracer):
    monkeypatch.setattr(queries, "is_special_float", numbers.is_number)
    scale = pycompile.compile(lambda x, factor: x * factor, backend="eager")
    for factor in (2.5, 3.5):
        scale(torch.ones(2), factor)
    assert variants_load_without_the_tracer == {b"pycompile.capture.interpreter.numbers"}
    variants_load_without_the_tracer.clear()


SOURCE = """
SHIFT = 1
class Base: gain = 2
class Other: pass
class Thing(Base):
    def scale(self, x, by=3): return x * by * self.gain
def program(x, thing): return thing.scale(x).sin() + SHIFT + isinstance(thing, Other)
"""
CHANGES = {
    "nothing": ("", ""),
    "source": (".sin", ".cos"),
    "global": ("SHIFT = 1", "SHIFT = 4"),
    "default": ("by=3", "by=5"),
    "class attribute": ("gain = 2", "gain = 7"),
    "method": ("x * by", "x + by"),
    "base": ("Thing(Base)", "Thing(Base, Other)"),
    "alias of a base": ("class Other: pass", "Other = Base"),
}


def traces_of(source, **options):
    pycompile.reset()
    exec(source, scope := {"__name__": "edited"})
    x, thing = torch.randn(5), scope["Thing"]()
    assert_same(pycompile.compile(scope["program"], **options)(x, thing), scope["program"](x, thing))
    assert_compiled()
    return pycompile.stats().traces


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_program_is_a_miss(change):
    assert [traces_of(SOURCE), traces_of(SOURCE.replace(*CHANGES[change]))] == [1, change != "nothing"]


def test_a_miss_reads_again_only_the_variants_that_may_fit_new_objects(monkeypatch):
    def program(x, thing):
        return thing.scale(x)

    def new_thing():
        exec(SOURCE, scope := {"__name__": "edited"})
        return scope["Thing"]()

    compiled, thing, read = pycompile.compile(program), new_thing(), []
    unpickled = storage.unpickled
    monkeypatch.setattr(storage, "unpickled", lambda key, names: read.extend(names) or unpickled(key, names))
    for x in (torch.randn(5), torch.randn(1)):
        assert_same(compiled(x, thing), program(x, thing))
    assert not read
    assert_same(compiled(x, new_thing()), program(x, thing))
    assert read and pycompile.stats().traces == 2


def test_a_stored_graph_break_ends_with_its_cause():
    def apply(function, x):
        return function(x.sin()).cos()

    x, seen = torch.randn(5), []
    for function in (copy.deepcopy, copy.deepcopy, torch.relu):
        pycompile.reset()
        assert_same(pycompile.compile(apply)(function, x), apply(function, x))
        seen.append((pycompile.stats().graph_breaks, bool(pycompile.stats().traces)))
    assert seen == [(1, True), (1, False), (0, True)]


def test_classes_of_one_name_are_told_apart():
    source = SOURCE.replace(
        "class Other: pass", "def twin():\n class Base: gain = 2\n return Base\nBase = twin()\nOther = {}"
    )
    assert [traces_of(source.format(other)) for other in ("twin()", "twin()")] == [1, 0]
    assert traces_of(source.format("Base")) == 1


@pytest.mark.parametrize("change", ["option", "torch", "pycompile", "processor"])
def test_a_changed_setting_is_a_miss(change, monkeypatch):
    assert traces_of(SOURCE) == 1
    patches = {
        "torch": (torch, "__version__", "9"),
        "pycompile": (store, "source_digest", str),
        "processor": (storage, "host", lambda: PORTABLE._replace(vector_bytes=8)),
    }
    if change in patches:
        monkeypatch.setattr(*patches[change])
    assert traces_of(SOURCE, eager_random=change == "option") == 1


@pytest.mark.parametrize("marker", [pycompile.allow_in_graph, pycompile.assume_constant_result])
def test_what_is_not_guarded_is_not_stored(marker):
    for gain in (2, 3):
        pycompile.reset()
        helper = marker(lambda x, gain=gain: x * gain if marker is pycompile.allow_in_graph else gain)
        compare(*[wrap(lambda x, helper=helper: x + helper(x)) for wrap in (lambda f: f, pycompile.compile)], leaf(3))
        assert_compiled()


def test_frozen_weights_are_not_stored_with_the_code():
    for traces in (1, 0):
        pycompile.reset()
        model, x = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)).eval(), torch.randn(1, 16, 9, 9)
        with torch.no_grad():
            assert_same(pycompile.compile(model, freezing=True)(x), model(x))
        assert (pycompile.stats().traces, pycompile.stats().graphs) == (traces, 1)


def test_the_digest_of_the_compiler_changes_with_any_of_its_sources(monkeypatch, tmp_path):
    original = Path(pycompile.__file__).parent
    package = shutil.copytree(original, tmp_path / "pycompile", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    digests = [source_digest.__wrapped__()]
    monkeypatch.setattr(store, "__file__", str(package / Path(store.__file__).relative_to(original)))
    assert source_digest.__wrapped__() == digests[0]
    for name in ("options.py", "inductor/cpp/prelude.h"):
        with open(package / name, "a") as file:
            file.write("\n")
        digests.append(source_digest.__wrapped__())
    assert len(set(digests)) == 3
