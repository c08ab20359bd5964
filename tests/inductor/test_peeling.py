"""Padding and assigned slices, whose interior gets a loop without masks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, compare

import pycompile
from pycompile.inductor.cpp import printer


def relax(p):
    p = p.clone()
    p[1:-1, 1:-1] = (p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1]) / 4
    p[:, -1] = p[:, -2]
    p[0] = 0
    return p


def with_a_stripe(x):
    third = x.shape[1] // 3
    return x.slice_scatter(x[:, :third] * 2, 1, third, 2 * third)


PROGRAMS = {
    "walls": relax,
    "differences": lambda x: F.pad(x.diff(), (0, 1)) - F.pad(x.diff(), (1, 0)),
    "a padded column": lambda x: F.pad(x[:, :1].expand(x.shape), (3, 2, 1, 1), value=7) * 2,
    "a maximum": lambda x: F.pad(-x.abs() - 1, (2, 2), value=-0.5).amax(1),
    "a stripe": with_a_stripe,
    "every other one": lambda x: F.pad(x, (3, 3))[:, ::2].flip(1) + 1,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_interior_and_the_borders_are_right_at_any_size(name, dtype, monkeypatch):
    interiors, find = [], printer.interiors_of
    monkeypatch.setattr(printer, "interiors_of", lambda nest: interiors.append(find(nest)) or interiors[-1])
    compiled = pycompile.compile(PROGRAMS[name], dynamic=dtype == torch.float32)
    for shape in [(20, 67), *[(4, 7), (5, 12), (7, 1003)] * (dtype == torch.float32)]:
        compare(PROGRAMS[name], compiled, torch.randn(shape, dtype=dtype))
    assert_compiled()
    assert any(interiors)


def borders(x):
    padded = [F.pad(x, (2, 1, 0, 1), mode) for mode in ("constant", "circular")]
    return *padded, F.pad(x, (11, 10))[..., 1::2], x[..., torch.arange(-3, 40).clamp(0, x.shape[-1] - 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.complex64])
def test_vectors_that_cross_a_border(dtype):
    compiled = pycompile.compile(borders, dynamic=dtype in (torch.float32, torch.uint8))
    for length in (19, *[3, 8, 14, 203] * (dtype in (torch.float32, torch.uint8))):
        compare(borders, compiled, torch.randint(1, 99, (2, 5, length)).to(dtype))
    assert_compiled(graphs=None, fallbacks=None if dtype.is_complex else 0)


def test_circular_padding_has_eagers_layout_and_gradient():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    check(lambda x: F.pad(x, (5, 0, 1, 2), "circular") * 2, x)
    check(lambda x: F.pad(x, (-1, 2, 1, 0), "circular"), x)
