import pytest
import torch
from helpers import assert_compiled, assert_same, check, leaf

import pycompile
from pycompile.driver import backends
from pycompile.errors import CompileWarning


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})


def test_a_registered_backend_gets_example_values():
    shapes = []

    @pycompile.register_backend
    def noting(module, inputs):
        shapes.extend(tuple(node.meta["example_value"].shape) for node in module.graph.nodes if node.op != "output")
        return module.forward

    check(lambda x: x.sum(0).cos(), leaf(3, 4), backend="noting")
    assert shapes == [(3, 4), (4,), (4,)] and "noting" in pycompile.list_backends()
    with pytest.raises(ValueError, match="already"):
        pycompile.register_backend(print, name="noting")
    with pytest.raises(ValueError, match="'noting'"):
        pycompile.compile(abs, backend="nothing")


@pytest.mark.parametrize("group", backends.ENTRY_POINT_GROUPS)
def test_entry_points(tmp_path, monkeypatch, group):
    (tmp_path / f"{group}.py").write_text("def backend(module, inputs): return lambda *x: [module(*x)[0] + 1]")
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text(f"[{group}]\nplugged = {group}:backend")
    monkeypatch.syspath_prepend(tmp_path)
    assert "plugged" in pycompile.list_backends()
    assert_same(pycompile.compile(lambda x: x * 2, backend="plugged")(torch.ones(2)), torch.full([2], 3.0))
    assert_compiled()


def test_install_redirects_both_of_torchs_ways(monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile)
    pycompile.install()
    pycompile.install()
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    want = layer(x)
    layer.compile(dynamic=False)
    with pytest.warns(CompileWarning, match="epilogue_fusion"):
        decorator = torch.compile(fullgraph=True, options={"epilogue_fusion": True, "fallback_random": True})
    assert_same((layer(x), decorator(lambda x: x.cos())(x)), (want, x.cos()))
    assert_compiled(graphs=2)
