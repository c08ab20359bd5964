"""Complex numbers in generated code."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import widened
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome

import pycompile

DTYPES = [torch.complex64, torch.complex128]
FUNCTIONS = {
    "add": torch.add,
    "sub": lambda z, w: z.sub(w, alpha=2),
    "rsub": lambda z, w: 1j - z,
    "mul": torch.mul,
    "times a real": lambda z, w: z * w.real,
    "times a number": lambda z, w: z * 2.5,
    "div": torch.div,
    "neg": lambda z, w: -z,
    "conj": lambda z, w: z.conj_physical(),
    "reciprocal": lambda z, w: z.reciprocal(),
    "square": lambda z, w: z**2,
    "abs": lambda z, w: z.abs(),
    "angle": lambda z, w: z.angle(),
    "sgn": lambda z, w: z.sgn(),
    "exp": lambda z, w: z.exp(),
    "log": lambda z, w: z.log(),
    "sqrt": lambda z, w: z.sqrt(),
    "polar": lambda z, w: torch.polar(z.real, z.imag),
    "eq": torch.eq,
    "isnan": lambda z, w: z.isnan(),
    "bool": lambda z, w: z.bool(),
}


def agree(a, b):
    a, b = (torch.view_as_real(x) if x.is_complex() else x[:, None].double() for x in (a, b))
    has_other_zero = (a == 0) & (b == 0) & (a.signbit() != b.signbit())
    return (torch.isclose(a, b, atol=1e-7, equal_nan=True) & ~has_other_zero).all(1)


def all_functions(z, w):
    return {name: function(z, w) for name, function in FUNCTIONS.items()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_are_eagers(dtype):
    """Eager's vector loop and its scalar one, which takes operands with gaps, differ in a few of them."""
    values = [0.0, -0.0, 1.0, -2.0, math.inf, -math.inf, math.nan, 4.0]
    z, w = torch.view_as_complex(torch.tensor([*itertools.product(values, repeat=4)]).view(-1, 2, 2)).to(dtype).T
    got = pycompile.compile(all_functions)(z, w)
    assert_compiled()
    scalar, vector = all_functions(z, w), all_functions(z.contiguous(), w.contiguous())
    for name, ours in got.items():
        differs = ~agree(ours, scalar[name]) & ~agree(ours, vector[name])
        assert not differs.any(), (name, z[differs], w[differs], ours[differs], scalar[name][differs])


def test_huge_and_tiny_numbers_and_those_near_one_lose_no_accuracy():
    def functions(z, ends, exponents):
        return z.abs(), z.sgn(), z / z.conj_physical(), ends.log(), ends.sqrt(), exponents.exp()

    circle = torch.polar(torch.ones(50), torch.linspace(-3, 3, 50))
    z = torch.cat([*[circle * size for size in (1e-36, 1e-25, 0.7, 1e20, 1e37)], 1 + circle * 1e-4])
    inputs = z, torch.cat([z, torch.tensor([3e38 + 3e38j, 1e-44 - 1e-43j])]), torch.tensor([89 + 0.8j, -80 + 3j])
    for got, exact in zip(pycompile.compile(functions)(*inputs), functions(*widened(inputs)), strict=True):
        torch.testing.assert_close(got, exact.to(got.dtype), rtol=1e-6, atol=0)
    assert_compiled()


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_is_one_kernel(dtype):
    def step(psi, potential, dt):
        return psi * torch.exp(-1j * dt * (potential + psi.abs() ** 2)) / (1 + psi)

    check(step, torch.randn(5, 37, dtype=dtype), torch.randn(37, dtype=dtype.to_real()), 0.1, kernels=1)


def test_gradients_at_two_sizes():
    def loss(z, w, x):
        mixed = (z * w).exp().log() / (w + 3) + x * z.sqrt() - z.sgn() * torch.polar(x.abs(), x)
        return mixed.sum(0), mixed.angle().cos() + mixed.real * mixed.imag, torch.linalg.vector_norm(z, dim=1)

    def inputs(n):
        return leaf(3, n, dtype=torch.cdouble), leaf(n, dtype=torch.cdouble), leaf(3, n, dtype=torch.float64)

    compare(loss, check(loss, *inputs(5), dynamic=True), *inputs(1003))
    assert_compiled()


def test_moving_elements_keeps_sizes_symbolic():
    def move(z, x, index):
        joined = torch.cat([z, x, z.flip(1)], 1).roll(1, 0)
        joined[:, 1:3] = z[:, :2] * 2j
        added = z.index_add(1, index, z[:, index])
        return joined.T, F.pad(z, (1, 2)).cumsum(1), added, torch.where(x > 0, z, 1 - 2j).mean(1)

    def inputs(n):
        return leaf(3, n, dtype=torch.cfloat), leaf(3, n), torch.tensor([1, 4, 1, 0, 2, 2])

    compare(move, check(move, *inputs(5), dynamic=True), *inputs(203))
    assert_compiled()


def test_a_rotary_embedding_by_complex_numbers_is_one_kernel():
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    check(rotate, torch.randn(3, 7, 38), torch.randn(7, 19, dtype=torch.cfloat), kernels=1)
    check(rotate, leaf(3, 7, 38), leaf(7, 19, dtype=torch.cfloat))


@pytest.mark.parametrize("widen", [torch.view_as_complex, lambda x: x.view(torch.float64)])
@pytest.mark.parametrize("inner", [0, 1])
def test_a_view_of_wider_elements_must_start_at_one(widen, inner):
    def function(x):
        return widen(x[inner:][:8].view(4, 2)) * 2

    compiled, memory = pycompile.compile(function, backend="prims"), torch.randn(12)
    for start in (0, 2, 1):
        x = memory[start : start + 9]
        assert_same(outcome(compiled, x), outcome(function, x))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 70, 90), (40, 50, 60)])
def test_products(shape):
    m, k, n = shape
    check(lambda a, b: (a @ b) * 1j, leaf(2, m, k, dtype=torch.cdouble), leaf(2, k, n, dtype=torch.cdouble))


def test_only_the_transforms_of_a_spectral_layer_are_calls():
    def layer(x, weights):
        spectrum = torch.fft.rfft(x)
        kept = torch.zeros_like(spectrum)
        kept[..., :4] = torch.einsum("bix,iox->box", spectrum[..., :4], weights)
        return torch.fft.irfft(kept)

    check(layer, leaf(2, 3, 16), leaf(3, 3, 4, dtype=torch.cfloat), fallbacks=None)
    assert all("fft" in name for name in pycompile.stats().fallbacks)


def test_an_input_is_written():
    check(lambda z, w: z.mul_(w)[1].add_(1j).abs(), *torch.randn(2, 3, 9, dtype=torch.cfloat).clone())


def test_a_conjugate_that_is_only_read_is_no_break():
    def function(z, w):
        return (z * w.conj()).real + z.conj().imag, z.mH @ w, z.conj().conj() * 2

    check(function, leaf(4, 5, dtype=torch.cfloat), leaf(4, 5, dtype=torch.cfloat))
    check(lambda z: (function(z, z), z.add_(1)), torch.randn(4, 5, dtype=torch.cfloat))


def test_a_gradient_may_arrive_conjugated():
    def story(compile):
        z = leaf(4, 5, dtype=torch.cfloat)
        return torch.autograd.grad(compile(lambda z: z * z)(z), z, torch.randn_like(z).conj())

    check_story(story, graphs=1)


def read_after_a_write(z):
    view = z.conj().conj().conj()
    z.mul_(2)
    return view + 1


NOTICED = {
    "returned": lambda z: (z * 2).conj()[0],
    "its negated part is returned": lambda z: (z * 2).conj().imag,
    "written": lambda z: (z * 2, z.conj().mul_(1j))[0],
    "asked": lambda z: z * 2 + z.conj().is_conj(),
    "read after a write": lambda z: read_after_a_write(z * 2),
}


@pytest.mark.parametrize("name", NOTICED)
def test_a_conjugate_stays_a_view_where_that_shows(name):
    check(NOTICED[name], torch.randn(4, 5, dtype=torch.cfloat), graphs=None, breaks=None, stored=False)
    assert pycompile.stats().graph_breaks
