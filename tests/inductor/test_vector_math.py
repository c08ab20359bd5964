import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import assert_compiled

import pycompile
from pycompile.inductor.cpp import products
from pycompile.runtime.cpu import isa, toolchain

# The largest error in units of the last place, in float32 and in float64.
BOUNDS = {
    **dict.fromkeys("exp exp2 log log2 log10 pow hypot".split(), (2, 2)),
    **dict.fromkeys("sin cos asin acos atan atan2 cosh".split(), (3, 3)),
    **dict.fromkeys("expm1 log1p tan sinh asinh acosh atanh".split(), (4, 4)),
    "tanh": (7, 4),
    "erf": (7, 7),
    "lgamma": (8, 8),
    "erfc": (7, 7),
    "fmod": (0, 0),
}
BINARY = ("pow", "hypot", "atan2", "fmod")
NUMPY_NAMES = {"pow": "power", **{name: f"arc{name[1:]}" for name in "asin acos atan atan2 asinh acosh atanh".split()}}
SPECIAL = [
    0.0,
    0.5,
    1.0,
    2.0,
    3.0,
    2.5,
    1e-40,
    1e-310,
    88.5,
    89.2,
    709.5,
    710.2,
    1e10,
    3e38,
    1.7e308,
    torch.inf,
    torch.nan,
]


def samples(dtype):
    """Every exponent, the ranges where the functions bend, and the neighbours of 1 and of quarter turns."""
    integers = torch.int32 if dtype == torch.float32 else torch.int64
    bits = torch.randint(torch.iinfo(integers).min, torch.iinfo(integers).max, (40_000,), dtype=integers)
    spread = [torch.randn(20_000, dtype=dtype) * scale for scale in (0.5, 2, 10, 200, 1e5)]
    near_one = 1 + torch.randn(10_000, dtype=dtype) * torch.logspace(-12, -1, 10_000, dtype=dtype)
    turns = (torch.arange(90_000, dtype=torch.float64) * (torch.pi / 2)).to(dtype)
    x = torch.cat([bits.view(dtype), *spread, near_one, turns])
    return x[torch.randperm(len(x))]


def exact(name, *operands):
    """In long double. For what NumPy lacks, float64 is compared with eager's, which is good to one unit."""
    if name in ("erf", "erfc", "lgamma"):
        return getattr(torch, name)(operands[0].double()).numpy().astype(np.longdouble)
    with np.errstate(all="ignore"):
        return getattr(np, NUMPY_NAMES.get(name, name))(*[x.numpy().astype(np.longdouble) for x in operands])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds_and_special_values(name, dtype):
    function, special = getattr(torch, name), torch.tensor(SPECIAL, dtype=torch.float64).to(dtype)
    arity = 1 + (name in BINARY)
    special = torch.cartesian_prod(*[torch.cat([special, -special])] * arity).view(-1, arity).T
    operands = [torch.cat([samples(dtype), edges]) for edges in special]
    got = pycompile.compile(lambda *xs: function(*xs))(*operands).numpy()
    assert_compiled(kernels=1)

    precise = exact(name, *operands)
    with np.errstate(all="ignore"):
        rounded = precise.astype(got.dtype)
        size = abs(rounded)
        if name == "lgamma":  # of a negative number it is a difference, whose terms set the error
            size = np.where(operands[0] < 0, np.maximum(size, 1 + abs(function(-operands[0]).numpy())), size)
        errors = np.where(got == rounded, 0, abs(got - precise) / np.spacing(size))
    is_number = ~np.isnan(rounded)
    assert np.array_equal(~np.isnan(got), is_number)
    has_sign = is_number & (size == abs(rounded))
    assert np.array_equal(np.signbit(got[has_sign]), np.signbit(rounded[has_sign]))
    worst = np.where(is_number, np.nan_to_num(errors, nan=np.inf), 0).argmax()
    assert errors[worst] <= BOUNDS[name][dtype == torch.float64], [x[worst].item() for x in operands]


def test_square_roots_are_correctly_rounded():
    """The hardest lie next to the squares of whole numbers, and of the midpoints between neighbouring floats."""
    roots = np.concatenate([np.arange(1.0, 9000), np.random.default_rng(0).uniform(1, 2, 30_000)])
    middles = roots.astype(np.longdouble) + np.spacing(roots) / 2
    squares = np.concatenate([roots**2, (middles**2).astype(np.float64)])
    hard = [np.nextafter(squares, towards) * scale for towards in (0, squares, np.inf) for scale in (1, 2.0**-1000)]
    x = torch.cat([*map(torch.from_numpy, hard), samples(torch.float64), torch.tensor([-0.0, *SPECIAL]).double()])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(pycompile.compile(torch.sqrt)(x), np.sqrt(x.numpy()))
    assert_compiled(kernels=1)


def test_sigmoid_s_error_bound():
    x = samples(torch.float32).nan_to_num().clamp(-80, 80)
    got, precise = pycompile.compile(torch.sigmoid)(x), x.double().sigmoid()
    assert ((got - precise).abs() / torch.from_numpy(np.spacing(precise.float().numpy()))).max() <= 4
    assert_compiled(kernels=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    most = round(1 / torch.finfo(dtype).eps)
    triples = [(base, power, base**power) for base in range(-60, 61) for power in range(60) if abs(base**power) <= most]
    bases, powers, results = torch.tensor(triples, dtype=torch.float64).to(dtype).T
    twos, tens = torch.arange(-140, 128, dtype=dtype), torch.arange(11, dtype=dtype)
    exact_twos = torch.tensor([2.0**n for n in range(-140, 128)], dtype=dtype)

    def function(bases, powers, twos, tens):
        return bases**powers, twos.exp2(), (2**twos).log2(), (10**tens).log10()

    got = pycompile.compile(function)(bases, powers, twos, tens)
    assert all(map(torch.equal, got, (results, exact_twos, twos, tens)))
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_depends_on_neither_its_place_nor_its_neighbours(dtype):
    def function(x, wide):
        return x.sin() + x.abs() ** x.tanh(), wide + 1

    x, compiled = torch.randn(67, dtype=dtype), pycompile.compile(function, dynamic=False)
    x[::5] = 1e30
    in_vectors = compiled(x, x)[0]
    assert torch.equal(in_vectors, compiled(x, x.double())[0])
    assert torch.equal(in_vectors, torch.stack([compiled(each, each)[0] for each in x]))
    assert_compiled(graphs=None)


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
        monkeypatch.setattr(products, "is_library_faster", lambda *args: False)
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
    y = y + x.sin() + x.abs() ** y + x.double().tan().erf().float()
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

    def build_then_stop(sources, meanwhile):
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
