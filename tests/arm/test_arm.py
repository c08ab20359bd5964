"""Models that are exported for AArch64, under QEMU: without dot products, with them, and with i8mm and bfloat16."""

import random

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate, widened
from convolutions import convolutions
from deployed import DEPLOYED
from exports import Server, run_exported, tensors_of

import pycompile
from pycompile.exporting import folder as steps
from pycompile.inductor.cpp import standalone

PROCESSORS = ("cortex-a72", "neoverse-n1", "max")
SIZES = (1, 2, 3, 5, 7, 16, 17, 31, 49, 65, 97, 130, 385)


@pytest.fixture
def under_qemu(tmp_path):
    """Exports a function, and gives each processor's outputs for the example."""

    def run(function, *inputs, processors=PROCESSORS):
        pycompile.export(function, inputs, tmp_path / "model", targets=["aarch64"])
        for cpu in processors:
            with Server(tmp_path / "model", cpu) as server:
                yield server(*tensors_of(inputs))

    return run


@pytest.fixture
def levels(monkeypatch):
    """The features of each level that is exported."""
    found, make = [], steps.Level
    monkeypatch.setattr(steps, "Level", lambda features, variants: found.append(features) or make(features, variants))
    return found


def some(strategy, count):
    drawn = []
    hypothesis.settings(max_examples=count)(hypothesis.given(strategy)(lambda case: drawn.append(case)))()
    return drawn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_templates_at_odd_shapes_and_in_each_way(under_qemu, levels, monkeypatch, dtype):
    rng, cases = random.Random(str(dtype)), []
    for _ in range(14):
        m, k, n = (rng.choice(SIZES) for _ in range(3))
        is_linear = rng.random() < 0.5
        b = torch.randn((n, k) if is_linear else (k, n)) / k**0.5
        cases.append((F.linear if is_linear else torch.matmul, torch.randn(m, k), b))
    for case in some(convolutions(ranks=(1, 2, 2, 2, 3)), 12):
        cases.append((lambda x, w, case=case: torch.convolution(x, w, None, *case.options), *case.operands(dtype)))
    for queries, keys, width in [(1, 130, 17), (5, 31, 64), (97, 49, 31), (65, 130, 64)] * (dtype != torch.float64):
        heads = [torch.randn(1, 2, length, width) for length in (queries, keys, keys)]
        cases.append((lambda *x, causal=queries > 70: F.scaled_dot_product_attention(*x, is_causal=causal), *heads))
    inputs = [[x.to(dtype) for x in operands] for _, *operands in cases]

    def function(inputs):
        return [case[0](*operands) for case, operands in zip(cases, inputs, strict=True)]

    def any_template(ctx, node, names, choose=standalone.choose_without_library):
        return choose(ctx, node, rng.sample(names, len(names)))

    monkeypatch.setattr(standalone, "choose_without_library", any_template)
    wide = [[x.float() if x.itemsize == 2 else x for x in operands] for operands in inputs]
    eager, exact = [x.to(dtype) for x in function(wide)], function(widened(inputs))
    for got in under_qemu(function, inputs, processors=PROCESSORS[::2]):
        assert_accurate(got, eager, exact, roundings=2 if dtype.itemsize == 2 else 32, scale=1.0)
    assert levels == ([("bf16",), ()] if dtype == torch.bfloat16 else [()])


def test_integer_products_are_exact_at_every_partial_tile(under_qemu, levels):
    """The scales are powers of two, and the sums small enough for float32."""

    def function(inputs):
        results = []
        for a, b, nibbles, scales in inputs:
            unpacked = torch.stack((nibbles & 15, nibbles >> 4), -1).flatten(-2).float() - 8
            grouped = (unpacked.unflatten(1, (-1, 32)) * scales[..., None]).flatten(1)
            results += [torch._int_mm(a, b.T), a.float() @ grouped.T, (a.float() * 0.5) @ (b.float() * scales[:, :1]).T]
        return results

    def operands(m, n, k):
        a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
        a[0, :64] = b[0, :64] = -128
        return a, b, torch.randint(256, (n, k // 2), dtype=torch.uint8), 2.0 ** torch.randint(2, (n, k // 32))

    inputs = [operands(*sizes) for sizes in [(1, 70, 256), (3, 33, 1152), (25, 37, 96), (26, 42, 64), (27, 31, 2080)]]
    inputs += [operands(*sizes) for sizes in [(28, 48, 32), (29, 29, 128), (130, 7, 64)]]
    for got in under_qemu(function, inputs):
        assert all(map(torch.equal, got, function(inputs)))
    assert levels == [("dot", "i8mm"), ("dot",), ()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_generated_kernels_match_eager(under_qemu, dtype):
    names = "exp exp2 expm1 log log1p log2 sin cos tan asin atan sinh asinh tanh erf erfc sigmoid".split()
    exact_names = "sqrt round floor ceil trunc abs sign".split()

    def function(x, index):
        unary = [getattr(torch, name)(x) for name in (*names, *exact_names)]
        integers = (index // 3).to(torch.int8), index.short() * -7 % 5, x.nan_to_num().argmax(0), x > 1
        others = x.abs() ** 1.7, x.atan2(x.flip(0)), x.fmod(0.7), x.bfloat16().half(), x[index], x[9:].softmax(0)
        return *unary, *integers, *others

    special = torch.tensor([0.0, -0.0, 0.5, 1.5, 2.5, torch.inf, -torch.inf, torch.nan, 1e-40], dtype=dtype)
    inputs = torch.cat([special, torch.randn(1002, dtype=dtype) * 3]), torch.randint(-50, 50, (37,))
    [got] = under_qemu(function, *inputs, processors=PROCESSORS[:1])
    for a, b in zip(got, function(*inputs), strict=True):
        ulps = 16 * torch.finfo(b.dtype).eps if b.is_floating_point() else 0
        torch.testing.assert_close(a, b, rtol=ulps, atol=1e-38 * bool(ulps), equal_nan=True)


def test_a_bad_index_is_an_error(tmp_path, capfd):
    pycompile.export(lambda x, at: x[at], (torch.ones(5), torch.arange(3)), tmp_path / "model", targets=["aarch64"])
    with pytest.raises(AssertionError), Server(tmp_path / "model", "max") as server:
        server(torch.ones(5), torch.tensor([1, 2, 99]))
    assert "an index is out of range" in capfd.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", DEPLOYED)
@torch.no_grad()
def test_pretrained_models_give_what_they_do_here(tmp_path, name, precision):
    """In int8, a rounding error may move an activation to the next integer."""
    model, example, [inputs, *_] = DEPLOYED[name]()
    wanted = model(*inputs)
    model = pycompile.quantize(model, precision) if precision == "int8" else model
    pycompile.export(model, example, tmp_path / "model", targets=["aarch64", "avx2"])
    [here] = run_exported(tmp_path / "model", *inputs)
    with Server(tmp_path / "model", "max") as server:
        [there] = server(*inputs)
    apart, error = (float((here - other).norm() / wanted.norm()) for other in (there, wanted))
    print(f"{apart:.1e} from x86-64, which is {error:.1e} from eager in float32")
    assert apart <= max(2 * error, 1e-5)
