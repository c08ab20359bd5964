import os
import subprocess
import sys

import pytest
import torch
from helpers import assert_compiled

import pycompile
from pycompile.inductor.cpp import rules
from pycompile.runtime.cpu import isa, toolchain

# The largest error in units of the last place, and the range to look in.
BOUNDS = {"exp": (2, -103, 88), "log": (2, 0, 3e38), "tanh": (7, -10, 10), "erf": (7, -5, 5)}
BOUNDS |= {"sigmoid": (4, -80, 80), "expm1": (4, -20, 88), "log1p": (4, -1, 1e30)}


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds(name):
    bound, low, high = BOUNDS[name]
    x = torch.arange(-(2**31), 2**31, 1021).int().view(torch.float32)
    x = x[(x > low) & (x < high)]
    function = getattr(torch, name)
    got, exact = pycompile.compile(lambda x: function(x))(x), function(x.double())
    spacing = torch.nextafter(exact.float().abs(), torch.tensor(torch.inf)) - exact.float().abs()
    assert ((got - exact).abs() / spacing).max() <= bound
    assert_compiled(kernels=1)


def test_saturation_is_exact():
    x = torch.tensor([-1e9, -200.0, 200.0, 1e9])
    tanh, erf, exp = pycompile.compile(lambda x: (x.tanh(), x.erf(), x.exp()))(x)
    assert tanh.tolist() == erf.tolist() == [-1, -1, 1, 1] and exp.tolist() == [0, 0, torch.inf, torch.inf]
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_conversions_are_exact(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = torch.arange(-(2**31), 2**31, 4096).int().view(torch.float32)  # holds every halfway case
    convert = pycompile.compile(lambda every, wide: (every.float(), wide.to(dtype), (wide * 1.0001).to(dtype).float()))
    expected = every.float(), wide.to(dtype), (wide * 1.0001).to(dtype).float()
    torch.testing.assert_close(convert(every, wide), expected, rtol=0, atol=0, equal_nan=True)
    assert_compiled()


@pytest.mark.parametrize("capability", ["native", "portable"])
def test_small_halves_survive_flush_denormal(capability, monkeypatch):
    """They are normal numbers in float32. Vectors, single lanes and templates each convert in their own way."""

    def convert(small, ones):
        wide = small.float()
        return wide * 1e6, small[:3].float() * 1e6, (wide * 0.75).half().float(), small.view(32, 64) @ ones

    if capability == "portable":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
        monkeypatch.setattr(rules, "is_library_faster", lambda *args: False)
    inputs = torch.arange(1, 2049).short().view(torch.float16), torch.ones(64, 20, dtype=torch.float16)
    wanted = convert(*inputs)
    torch.set_flush_denormal(True)
    try:
        got = pycompile.compile(convert)(*inputs)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert_compiled()


EVERYTHING = """
import torch, pycompile, torch.nn.functional as F
def f(x, mask, index):
    y = F.gelu(x).masked_fill(mask, -9).softmax(-1) + x.floor().abs().sqrt().log1p()
    integers = x[:, index] * index.short(), (index // 3).to(torch.int8)
    return y, x.bfloat16().half(), x.double().amax(0), *integers, x @ x.t()
args = torch.randn(70, 45), torch.rand(45) < 0.3, torch.randint(0, 45, (21,))
"""


def test_portable_code_on_a_host_without_vector_instructions():
    script = (
        EVERYTHING
        + "torch.testing.assert_close(pycompile.compile(f, fullgraph=True)(*args), f(*args), rtol=1e-4, atol=1e-4)"
    )
    script += "\nassert pycompile.stats().kernels and not pycompile.stats().eager_frames"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}, check=True)


@pytest.mark.skipif(isa.host() is isa.PORTABLE, reason="needs a compiler for x86")
@pytest.mark.parametrize("capability", isa.HOSTS)
def test_every_x86_variant_builds(capability, monkeypatch, tmp_path):
    """This host may not be able to run them all, so the test stops at the assembler."""
    built = []

    def build_then_stop(sources):
        built.extend(map(len, build(sources)))
        raise pycompile.errors.ToolchainError("stop")

    build, scope = toolchain.build_libraries, {}
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(toolchain, "build_libraries", build_then_stop)
    exec(EVERYTHING, scope)
    with pytest.raises(pycompile.errors.CompileError, match="stop"):
        pycompile.compile(scope["f"], fullgraph=True)(*scope["args"])
    assert built and all(built)
