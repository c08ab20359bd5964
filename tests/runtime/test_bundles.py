import itertools
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_compiled, assert_same, run_python

import pycompile
from pycompile.commands import cache as command
from pycompile.errors import CompileError, CompileWarning
from pycompile.runtime.cache import store
from pycompile.runtime.cpu import isa

on_x86 = pytest.mark.skipif(isa.host() not in isa.HOSTS.values(), reason="it needs two instruction sets")


@pytest.fixture(autouse=True)
def no_bundles(monkeypatch):
    monkeypatch.setattr(store, "bundled", {})
    monkeypatch.setattr(store, "bundled_features", set())


def program(x):
    return x.exp().softmax(0)


def serve(*sizes):
    for x in map(torch.randn, sizes or [5]):
        assert_same(pycompile.compile(program)(x), program(x))


def elsewhere(monkeypatch, tmp_path):
    """As in a new process with an empty cache and no compiler."""
    pycompile.reset()
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "false")


def test_a_bundle_of_format_1_opens():
    with pytest.warns(CompileWarning, match="earlier release"):
        pycompile.load_cache(Path(__file__).with_name("format1.bundle"))
    assert any(name.startswith("frames/") for name in store.bundled)
    serve()
    assert pycompile.stats().traces == 1


@pytest.mark.parametrize("difference", ["torch", "pycompile", pytest.param("instruction set", marks=on_x86)])
def test_what_differs_is_named(difference, monkeypatch, tmp_path, capsys):
    serve()
    pycompile.save_cache(path := tmp_path / "bundle")
    assert command.run(str(path), False) == 0 and "1 of program" in capsys.readouterr().out
    patches = {
        "torch": (torch, "__version__", "9"),
        "pycompile": (store, "source_digest", lambda: "other"),
        "instruction set": (torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT"),
    }
    monkeypatch.setattr(*patches[difference])
    with pytest.raises(ValueError, match=f"cannot serve this process: it is for (the )?{difference}"):
        pycompile.load_cache(path, strict=True)
    assert not store.bundled
    with pytest.warns(CompileWarning, match=difference) as caught:
        pycompile.load_cache(path), pycompile.load_cache(path)
    assert len(caught) == 1
    assert command.run(str(path), False) == 1 and difference in capsys.readouterr().out.splitlines()[-1]


def test_a_stance_uses_all_of_a_bundle(monkeypatch, tmp_path):
    serve(5, 6, 1)
    pycompile.save_cache(path := tmp_path / "bundle")
    elsewhere(monkeypatch, tmp_path)
    pycompile.load_cache(path, strict=True)
    with pycompile.set_stance("fail_on_recompile"):
        serve(1, 700, 5)
        with pytest.raises(CompileError, match="ndim"):
            serve((2, 2))
    assert pycompile.stats().traces == 0
    assert_compiled(graphs=2)


@on_x86
def test_code_for_fewer_features_serves_and_code_for_more_does_not(monkeypatch, tmp_path):
    capability, plain = torch.backends.cpu.get_cpu_capability(), isa.host()._replace(features=())
    rich = plain._replace(features=isa.FEATURES[plain.name][:1])
    for name, host in (("rich", rich), ("plain", plain)):
        pycompile.reset()
        monkeypatch.setitem(isa.HOSTS, capability, host)
        serve()
        pycompile.save_cache(tmp_path / name)
    elsewhere(monkeypatch, tmp_path)
    with pytest.raises(ValueError, match=rich.features[0]):
        pycompile.load_cache(tmp_path / "rich", strict=True)
    monkeypatch.setitem(isa.HOSTS, capability, rich)
    pycompile.load_cache(tmp_path / "plain", strict=True)
    serve()
    assert pycompile.stats().traces == 0
    assert_compiled()


PROGRAM = """
import json, sys, warnings
import torch, pycompile
from torch import nn

warnings.simplefilter("error")
if sys.argv[1] == "load":
    pycompile.load_cache(sys.argv[2], strict=True)
net = nn.Sequential(nn.Linear(40, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 8))
net[1].register_forward_hook(lambda *_: print(end=""))
for rows in (30, 300):
    x = torch.randn(rows, 40)
    losses = [model(x).square().mean() for model in (pycompile.compile(net, dynamic=True), net)]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, net[0].weight)) for loss in losses])
with torch.no_grad():
    torch.testing.assert_close(pycompile.compile(net[0], freezing=True)(x), net[0](x))
if sys.argv[1] == "save":
    pycompile.save_cache(sys.argv[2], targets=["portable", "avx2", "avx512+avx512_vnni"])
print(json.dumps([pycompile.stats().graphs, pycompile.stats().traces, pycompile.stats().eager_frames]))
"""


@on_x86
def test_one_bundle_serves_several_instruction_sets(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    graphs, traces, eager_frames = json.loads(run_python(script, "save", tmp_path / "bundle"))
    assert graphs >= 3 and traces and not eager_frames
    other = {"PYCOMPILE_CACHE_DIR": tmp_path / "empty", "CXX": "false", "ATEN_CPU_CAPABILITY": "default"}
    assert json.loads(run_python(script, "load", tmp_path / "bundle", **other)) == [graphs, 0, 0]


@pytest.mark.parametrize("target", ["sse", "avx2+amx_tile"])
def test_an_unknown_target_is_refused(target, tmp_path):
    with pytest.raises(ValueError, match="the valid ones are"):
        pycompile.save_cache(tmp_path / "bundle", targets=[target])


@pytest.mark.parametrize("fault", ["newer", "damaged", "foreign"])
def test_a_bad_bundle_is_refused_whole(tmp_path, fault):
    serve()
    pycompile.save_cache(path := tmp_path / "bundle")
    if fault == "newer":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("format", "2")
    else:
        path.write_bytes(
            pickle.dumps(1) if fault == "foreign" else path.read_bytes()[:300] + b"!" + path.read_bytes()[301:]
        )
    with pytest.raises(ValueError, match="newer" if fault == "newer" else "damaged"):
        pycompile.load_cache(path)
    assert not store.bundled


def test_any_flipped_bit_in_a_bundle_is_harmless_or_reported_as_damage(tmp_path, monkeypatch):
    blobs = {"frames/a/b": b"variant" * 9, "kernels/c": b"library"}
    monkeypatch.setattr(store, "in_use", blobs)
    pycompile.save_cache(path := tmp_path / "bundle")
    data, refused = path.read_bytes(), 0
    for position, bit in zip(range(len(data)), itertools.cycle(range(8)), strict=False):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :])
        try:
            pycompile.load_cache(path)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused and store.bundled == blobs
    with pytest.raises(FileNotFoundError):
        pycompile.load_cache(tmp_path / "absent")
