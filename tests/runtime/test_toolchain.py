import subprocess
import sys

import pytest
import torch
from helpers import assert_compiled, assert_same, check

import pycompile
from pycompile.errors import CompileWarning


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache, with 'odd' $name"
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(folder))
    return folder


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_one_warning_says_how_to_get_one(empty_cache, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    x = torch.randn(5)
    with pytest.warns(CompileWarning, match="apt install g\\+\\+") as warnings:
        results = [pycompile.compile(f)(x) for f in (lambda x: x.sin() + 1, lambda x: x * 3) for _ in range(2)]
    assert len(warnings) == 1 and pycompile.stats().eager_frames == 2
    assert_same(results, [x.sin() + 1] * 2 + [x * 3] * 2)


def test_kernels_come_back_from_disk(empty_cache, monkeypatch):
    def function(x):
        return x.exp().softmax(0)

    check(function, torch.randn(33), kernels=1)
    monkeypatch.setenv("CXX", "false")
    check(function, torch.randn(33), kernels=1)


def test_a_damaged_library_is_built_again(empty_cache):
    script = "import torch, pycompile; pycompile.compile(lambda x: x.cos() * 5, fullgraph=True)(torch.ones(9))"
    subprocess.run([sys.executable, "-c", script], check=True)
    for library in empty_cache.rglob("*.so"):
        library.write_bytes(b"damaged")
    assert_same(pycompile.compile(lambda x: x.cos() * 5)(torch.ones(9)), torch.ones(9).cos() * 5)
    assert_compiled(kernels=1)
