"""Products of integers times scales: every spelling, micro-kernel and size, against float64."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, forget_stored_variants
from hypothesis import given
from hypothesis import strategies as st

import pycompile
from pycompile.inductor.cpp.templates import microkernels, quantized
from pycompile.runtime.cpu import isa


@contextlib.contextmanager
def microkernels_used():
    """Gives a list of the first word of each micro-kernel's name, for the launches of the quantized template."""
    used = []

    def launch(ctx, node, problems, *args, launch=quantized._launch):
        used.extend(microkernels.table(isa.host())[x.microkernel].name.split()[0] for x in problems)
        return launch(ctx, node, problems, *args)

    pycompile.reset()
    forget_stored_variants()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantized, "_launch", launch)
        yield used


def assert_close(got, function, *inputs, tolerance=1e-5):
    want = function(*[x.double() if x.is_floating_point() else x for x in inputs])
    assert got.shape == want.shape
    assert (got - want).abs().max() <= tolerance * want.abs().max()


def check_quantized(function, *inputs, tolerance=1e-5, **options):
    with microkernels_used() as used:
        assert_close(
            pycompile.compile(function, fullgraph=True, **options)(*inputs), function, *inputs, tolerance=tolerance
        )
    assert_compiled(graphs=None)
    return used


def integers(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def nibbles(rows, columns):
    return torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)


def scales(rows, columns, group, dtype=torch.float32):
    return torch.randn(rows, columns // (group or columns)).to(dtype)


def dequantized(x, scale, zero_point=None, dtype=torch.float32):
    dtype = torch.float64 if scale.dtype == torch.float64 else dtype
    if x.dtype == torch.uint8:
        x = torch.stack((x & 15, x >> 4), -1).flatten(-2).to(dtype)
        x = x - 8 if zero_point is None else x
    grouped = x.to(dtype).unflatten(-1, (scale.shape[-1], -1))
    if zero_point is not None:
        grouped = grouped - zero_point.unsqueeze(-1)
    return (grouped * scale.unsqueeze(-1)).flatten(-2)


def both_quantized(x, x_scale, weight, weight_scale):
    return F.linear(dequantized(x, x_scale), dequantized(weight, weight_scale)).abs()


def weights_quantized(x, weight, scale, zero_point=None):
    return F.linear(x, dequantized(weight, scale, zero_point, x.dtype))


WEIGHTS = {"int8": integers, "int4": nibbles}


def is_left_to_the_library(rows):
    return rows > 4 and isa.host().vector_bytes < 32


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("k", "groups"), [(1344, (64, 32)), (2190, (None, None))])
def test_every_number_of_rows_and_partial_tile(each_host, kind, k, groups):
    """One graph serves them all, by GEMV and by GEMM."""
    weight = WEIGHTS[kind](91, k), scales(91, k, groups[1], torch.float16)
    with microkernels_used() as used:
        compiled = pycompile.compile(both_quantized, fullgraph=True)
        for rows in (2, 1, 3, 4, 5, 6, 7, 17, 33, 50, 700):
            inputs = integers(rows, k), scales(rows, k, groups[0]), *weight
            if rows == 2:
                for x in inputs[:2]:
                    pycompile.mark_dynamic(x, 0)
            assert_close(compiled(*inputs), both_quantized, *inputs)
    assert used == [kind, kind]
    assert_compiled(graphs=2)


GROUPS = st.sampled_from([None, 32, 64, 128, 256])


@given(
    st.sampled_from([1, 2, 4, 9, 64, 201]),
    st.sampled_from([67, 96, 700]),
    st.integers(1, 5),
    GROUPS,
    GROUPS,
    st.sampled_from(list(WEIGHTS)),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_groups_of_any_two_sizes(rows, columns, length, x_group, weight_group, kind, dtype):
    k = 256 * length
    weight = WEIGHTS[kind](columns, k), scales(columns, k, weight_group, dtype)
    used = check_quantized(both_quantized, integers(rows, k), scales(rows, k, x_group), *weight)
    assert used == [kind] * (not is_left_to_the_library(rows))


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("rows", [2, 20])
def test_extreme_integers_do_not_saturate(each_host, kind, rows):
    k, ones = 4096, torch.ones(1, 1)
    compiled = pycompile.compile(both_quantized, fullgraph=True)
    for a, b in itertools.product((-128, 127), (-128, 127) if kind == "int8" else (0, 255)):
        inputs = integers(rows, k).fill_(a), ones.expand(rows, 1), WEIGHTS[kind](16, k).fill_(b), ones.expand(16, 1)
        assert torch.equal(compiled(*inputs), both_quantized(*inputs))
    assert_compiled(graphs=None)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("zero_point", [None, torch.int8, torch.float32])
def test_weights_alone(each_host, kind, zero_point):
    k = 1184
    weight = [WEIGHTS[kind](53, k), scales(53, k, 32)]
    if zero_point:
        weight.append(torch.randint(-20, 20, weight[1].shape).to(zero_point))
    with microkernels_used() as used:
        compiled = pycompile.compile(weights_quantized, fullgraph=True)
        for rows in (3, 4, 5, 300):
            pycompile.mark_dynamic(x := torch.randn(rows, k), 0)
            assert_close(compiled(x, *weight), weights_quantized, x, *weight)
    assert used == ["float32"]
    assert_compiled(graphs=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zero_points_that_are_zeros_but_for_one(each_host, dtype):
    """Each task looks at its own, and there are several."""
    x, weight, scale = torch.randn(1, 160), integers(9000, 160), scales(9000, 160, 32, dtype)
    with microkernels_used() as used:
        compiled = pycompile.compile(weights_quantized, fullgraph=True)
        for place in (slice(0), 0, 22_222, -1):
            points = torch.zeros(scale.shape, dtype=torch.int8)
            points.view(-1)[place] = 100
            assert_close(compiled(x, weight, scale, points), weights_quantized, x, weight, scale, points)
    assert used == ["float32"]


SPELLINGS = {
    "scales after": lambda x, w, s: F.linear(x, w.to(x.dtype)) * s,
    "scales first": lambda x, w, s: x @ (s * w.T),
    "weights on the left": lambda x, w, s: (w * s[:, None]) @ x.T,
    "one scale": lambda x, w, s: x @ (w * s[0]).T,
    "a number": lambda x, w, s: x @ (w.to(x.dtype) * 0.25).T,
    "repeated scales": lambda x, w, s: x @ (w * s[:6].repeat_interleave(64)).T,
    "a zero point in int32": lambda x, w, s: x @ ((w.int() - w[:, :1].int()) * s[:, None]).T,
    "a slice": lambda x, w, s: x[:, 3:300] @ (w * s[:, None])[5:, 7:304].T,
    "batches": lambda x, w, s: x.expand(2, -1, -1) @ (w * s[:, None]).view(2, 50, -1).mT,
}


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, rows):
    used = check_quantized(SPELLINGS[spelling], torch.randn(rows, 384), integers(100, 384), torch.randn(100))
    assert used == ["float32"] * (not is_left_to_the_library(100 if "left" in spelling else rows))


NOT_QUANTIZED = {
    "a difference that wraps": lambda x, w, s: x @ ((w.short() - 32700).to(x.dtype) * s[:, None]).T,
    "a scale for each element": lambda x, w, s: x @ (w * x[0]).T,
    "rounded to integers again": lambda x, w, s: x @ (w * s.round()[:, None]).int().to(x.dtype).T,
    "the nibbles swapped": lambda x, w, s: (
        x @ torch.stack((w.byte() >> 4, w.byte() & 15), -1).flatten(1)[:, :384].to(x.dtype).T
    ),
    "unsigned": lambda x, w, s: x @ (w.byte() * s[:, None]).T,
}


@pytest.mark.parametrize("spelling", NOT_QUANTIZED)
def test_what_only_looks_quantized(spelling):
    assert not check_quantized(NOT_QUANTIZED[spelling], torch.randn(2, 384), integers(100, 384), torch.randn(100))


def test_integers_that_are_overwritten_before_the_product():
    def function(x, cache, new):
        old = cache * 0.5
        cache[:2] = new
        return x @ old.T + x @ (cache * 0.5).T

    x, cache, new = torch.randn(2, 256), integers(90, 256), integers(2, 256)
    got = pycompile.compile(function, fullgraph=True)(x, cache.clone(), new)
    torch.testing.assert_close(got, function(x, cache, new), atol=0.01, rtol=1e-5)
    assert_compiled(graphs=None)


@pytest.mark.parametrize("rows", [1, 40])
def test_torch_s_own_product_with_int8_weights(rows):
    inputs = torch.randn(rows, 256).bfloat16(), integers(96, 256), torch.randn(96).bfloat16()
    with microkernels_used() as used:
        got = pycompile.compile(lambda *args: torch._weight_int8pack_mm(*args), fullgraph=True)(*inputs)
    want = torch._weight_int8pack_mm(*inputs)
    assert got.dtype == want.dtype and (got - want).abs().max() <= 0.01 * want.abs().max()
    assert used == ["float32"] * (not is_left_to_the_library(rows))
    assert_compiled(graphs=None)


@pytest.mark.parametrize("transposed", [False, True])
def test_sums_in_int32_are_exact_and_take_an_epilogue(each_host, transposed):
    def function(a, b):
        product = torch._int_mm(a, b)
        return product % 1000, product.float() * 0.5

    b = integers(70, 5003).abs().T if transposed else integers(5003, 70).abs()
    with microkernels_used() as used:
        compiled = pycompile.compile(function, fullgraph=True)
        for rows in (19, 3, 400):
            pycompile.mark_dynamic(a := integers(rows, 5003).abs() | 64, 0)
            exact = (a.double() @ b.double()).int()
            assert exact.abs().max() > 2**24
            assert all(map(torch.equal, compiled(a, b), (exact % 1000, exact.float() * 0.5)))
    assert used == ["int8"]
    assert_compiled(graphs=1)


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_scale_that_is_not_finite_spoils_only_its_own_results(kind, rows):
    x, x_scale, weight = integers(rows, 224), scales(rows, 224, 32), WEIGHTS[kind](80, 224)
    weight_scale = scales(80, 224, 32)
    x_scale[1, 0], weight_scale[5, 0], weight_scale[9, 6] = torch.inf, torch.nan, torch.nan
    inputs = x, x_scale, weight, weight_scale
    assert torch.equal(
        pycompile.compile(both_quantized, fullgraph=True)(*inputs).isnan(), both_quantized(*inputs).isnan()
    )
    assert_compiled(graphs=None)


CONVOLUTIONS = {
    "1x1": (F.conv2d, (1, 1), {}),
    "strided 1x1": (F.conv2d, (1, 1), {"stride": 2}),
    "padded": (F.conv2d, (3, 3), {"padding": 1}),
    "dilated": (F.conv2d, (3, 2), {"stride": (2, 1), "padding": (0, 3), "dilation": 2}),
    "transposed": (F.conv_transpose2d, (4, 3), {"stride": 2, "padding": 1}),
}


@pytest.mark.parametrize(("channels", "outputs", "size"), [(24, 40, 13), (530, 200, 5)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(each_host, name, channels, outputs, size):
    convolve, taps, options = CONVOLUTIONS[name]

    def function(x, x_scale, weight, weight_scale):
        weight = weight * weight_scale
        return convolve(x * x_scale, weight.transpose(0, 1) if name == "transposed" else weight, **options).relu()

    weight = integers(outputs, *taps, channels).movedim(-1, 1), torch.randn(outputs, 1, 1, 1)
    with microkernels_used() as used:
        compiled = pycompile.compile(function, fullgraph=True)
        for height in (size, 3 * size + 1):
            inputs = integers(2, channels, height, size + 1), torch.randn(2, 1, height, size + 1), *weight
            for x in inputs[:2]:
                pycompile.mark_dynamic(x, 2)
            assert_close(compiled(*inputs), function, *inputs)
    assert set(used) == ({"int8"} if isa.host().vector_bytes >= 32 else set())
    assert_compiled(graphs=None)


PADDINGS = {
    "zeros": (lambda x: F.pad(x, (1, 2, 0, 3)), True),
    "reflected": (lambda x: F.pad(x, (2, 1, 1, 1), mode="reflect"), True),
    "replicated": (lambda x: F.pad(x, (1, 1, 2, 0), mode="replicate"), True),
    "ones": (lambda x: F.pad(x, (1, 1, 1, 1), value=1), False),
    "channels": (lambda x: F.pad(x[:, 3:], (0, 0, 0, 0, 1, 2)), False),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_an_image_that_is_padded_before_its_convolution(name):
    pad, is_quantized = PADDINGS[name]

    def function(x, x_scale, weight, weight_scale):
        return F.conv2d(pad(x * x_scale), weight * weight_scale)

    weight = integers(40, 24, 3, 3), torch.randn(40, 1, 1, 1)
    with microkernels_used() as used:
        compiled = pycompile.compile(function, fullgraph=True)
        for height in (7, 45):
            inputs = integers(2, 24, height, 9), torch.randn(2, 1, height, 9), *weight
            assert_close(compiled(*inputs), function, *inputs)
    assert used == ["int8"] * 2 * (is_quantized and isa.host().vector_bytes >= 32)
    assert_compiled(graphs=2)


def test_products_of_one_input_share_its_integers_and_copy_no_weights(monkeypatch, capsys):
    def function(x, a, b, scale):
        x_scale = x.abs().amax(-1, keepdim=True) / 127
        x = (x / x_scale).round().to(torch.int8) * x_scale
        return F.linear(x, dequantized(a, scale)), F.linear(x, dequantized(b, scale))

    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    inputs = torch.randn(3, 256), nibbles(64, 256), integers(64, 256), scales(64, 256, 32, torch.float16)
    torch.testing.assert_close(
        pycompile.compile(function, fullgraph=True)(*inputs), function(*inputs), atol=0.01, rtol=1e-4
    )
    assert capsys.readouterr().err.count("pycompile quantized_gemm") == 2
    assert_compiled(kernels=1)
