"""Generated Triton kernels, run by Triton's interpreter on CPU tensors."""

import sys

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate
from helpers import assert_compiled, assert_same, check, compare, gradients, leaf, outcome

import pycompile
from pycompile.errors import CompileWarning
from pycompile.inductor import compiler
from pycompile.runtime import timing
from pycompile.runtime.gpu import triton_kernels

FUNCTIONS = {
    "pointwise": lambda x, w: (F.gelu(x + w) * 0.5 + x.tanh(), x.t().relu() * 2, (x > w) | (x < -1)),
    "softmax": lambda x, w: (x * 0.5).masked_fill(w > 1, -1e9).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "reductions": lambda x, w: (x.sum(0), x.mean(), x.amax(1), x.argmin(1), (x > 2).any(1)),
    "movement": lambda x, w: (torch.cat([x, x * w]), F.pad(x, (2, 1)), x[(w.detach() > 0).long()]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_and_backward(name, dynamic):
    check(FUNCTIONS[name], leaf(13, 37), leaf(37), dynamic=dynamic)
    assert pycompile.stats().kernels > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int32])
def test_other_dtypes(dtype):
    check(lambda x: ((x * 3 + 1).abs(), x.sum(1), x.amax(0)), (torch.randn(12, 1500) * 4).to(dtype))


def test_nan_survives_and_a_bad_index_raises():
    check(lambda x: (x.amax(1), x.relu()), torch.tensor([[1.0] * 11 + [torch.nan], [2.0] * 12]))
    compiled = pycompile.compile(lambda x, index: x[index] + 1)
    assert outcome(compiled, torch.ones(3), torch.tensor([0, 3]))[0] == "IndexError"
    assert_compiled(graphs=2)


def sources(listed_kernels):
    return "".join(listed_kernels)


@pytest.mark.parametrize("name, shortcut", [("softmax", "add_exponentials"), ("layer norm", "add_deviations")])
def test_long_rows_are_walked_twice_and_no_more(name, shortcut, listed_kernels):
    x = torch.randn(3, 9000) * 3 + 50
    x[1, :5000] = -torch.inf if name == "softmax" else 40
    check(FUNCTIONS[name], x, torch.randn(9000))
    [kernel] = listed_kernels
    assert shortcut in kernel and kernel.count("for first in") == 2


@pytest.mark.parametrize("length", [8199, 20_481])
@pytest.mark.parametrize("name", ["softmax", "layer norm", "reductions"])
def test_long_rows_of_odd_length_are_rotated(name, length, listed_kernels):
    check(lambda x, w: FUNCTIONS[name](x.flip(0), w), leaf(9, length), leaf(length))
    assert "r = lanes + " in sources(listed_kernels)


def normalised_twice(x, w):
    x = x + w
    return F.layer_norm(x, w.shape, w, w * 2) + x * x.square().mean(-1, keepdim=True).rsqrt() * w


@pytest.mark.parametrize("shape, dynamic", [((2, 257, 1030), False), ((1030, 130), None)])
def test_a_norm_s_gradients_come_from_one_pass(shape, dynamic, listed_kernels):
    x, w = leaf(*shape, dtype=torch.float64), leaf(shape[-1], dtype=torch.float64)
    if dynamic is None:
        pycompile.mark_dynamic(x, 0)
    compiled = pycompile.compile(normalised_twice, dynamic=dynamic)
    for rows in (x, *([leaf(3, 130, dtype=x.dtype)] if dynamic is None else [])):
        got, want = (gradients(run(rows, w), [rows, w]) for run in (compiled, normalised_twice))
        assert_same(got, want)
    assert_compiled()
    assert sources(listed_kernels).count(", 0)[None, :]") == 4  # each use of `w` has a sum


@pytest.mark.parametrize("margins", [(0, 32), (32, 0), (8, 40, 1, 2), (-8, 16)])
def test_padding_by_whole_vectors_clamps_no_column(margins, listed_kernels):
    check(lambda x: F.pad(x.sin(), margins, value=2) * 3, torch.randn(5, 24))
    assert len(margins) > 2 or "imum(" not in sources(listed_kernels)


def test_the_rows_and_the_columns_of_a_square_are_summed_apart(listed_kernels):
    check(lambda x: (x.sum(0), x.sum(1)), torch.randn(64, 64))
    assert len(listed_kernels) == 2


def test_a_long_softmax_keeps_infinities_and_nan_apart():
    x = torch.randn(4, 9001)
    x[0], x[1, 7], x[2, 9000] = -torch.inf, torch.inf, torch.nan
    check(lambda x: (x.softmax(1), x.logsumexp(1)), x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "shape, dims", [((70_001,), (0,)), ((2048, 33), (0,)), ((1031, 3), (0,)), ((8, 2, 4500), (0, 2))]
)
def test_reductions_with_few_results_are_split(shape, dims, dynamic):
    check(lambda x: (x.mean(dims), x.amax(dims)), torch.randn(shape), dynamic=dynamic)
    assert pycompile.stats().kernels > 1


@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm_reads_its_input_once_for_its_statistics(channels_last, listed_kernels):
    def function(x):
        return F.batch_norm(x, None, None, training=True)

    compiled = pycompile.compile(function, dynamic=True)
    for batch in (11, 2, 37):  # the second leaves some pieces empty
        x = torch.randn(batch, 3, 57, 59) + torch.arange(batch).view(-1, 1, 1, 1) + 1000
        x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        assert_accurate(compiled(x), function(x), function(x.double()))
    assert_compiled(kernels=None)
    assert len(listed_kernels) == 3
    x[5, 1, 7, 7] = torch.inf
    assert_same(compiled(x)[:, 1], function(x)[:, 1])


@pytest.mark.parametrize("length", [9001, 70_001])
def test_an_infinite_distance_from_another_reduction_stays_infinite(length):
    x, y = torch.randn(2, 2, length)
    x[0, 5] = torch.inf
    check(lambda x, y: (x - y.mean(1, keepdim=True)).square().sum(1), x, y)


def test_a_negative_float_reaches_a_byte_through_a_signed_integer(listed_kernels):
    check(lambda x: x.to(torch.uint8), torch.tensor([-1.0, -100.5, 7.9]))
    assert ".to(tl.int64).to(tl.uint8)" in sources(listed_kernels)  # the interpreter would wrap even without


def test_a_transpose_is_tiled(listed_kernels):
    check(lambda x, y: (x.mT + y).contiguous().relu(), torch.randn(3, 70, 45), torch.randn(3, 45, 70))
    assert "program // across" in sources(listed_kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_scatters_that_meet_add_up(dtype):
    index = torch.arange(60) % 7
    check(lambda x, values: x.index_add(0, index, values), torch.ones(9, 5).to(dtype), torch.ones(60, 5).to(dtype))


def test_a_scatter_of_a_constant():
    check(lambda x, index: x.index_add(0, index, torch.ones(60, 5)), torch.randn(9, 5), torch.arange(60) % 7)


def test_random_numbers_are_those_of_the_cpp_kernels(monkeypatch):
    drawn = []
    for target in ("triton", "cpp"):
        monkeypatch.setenv("PYCOMPILE_TARGET", target)
        pycompile.reset()
        torch.manual_seed(1)
        drawn.append(pycompile.compile(lambda x: F.dropout(x, 0.25) + torch.rand_like(x))(torch.ones(50, 60)))
        assert_compiled()
    assert_same(*drawn)
    assert abs(drawn[0].mean() - 1.5) < 0.05


def test_wide_indices(monkeypatch):
    monkeypatch.setattr(triton_kernels, "NARROW_INDICES", 100)
    check(FUNCTIONS["movement"], leaf(13, 37), leaf(37), dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tile", ["128x128", "64x16"])
def test_the_product_template_takes_an_epilogue(tile, dtype, monkeypatch, listed_kernels):
    monkeypatch.setattr(compiler.autotune, "choose", lambda *_: f"tiles of {tile}")
    monkeypatch.setattr(timing, "ROUNDS", 1)
    inputs = [x.to(dtype) for x in (torch.randn(70, 45), torch.randn(150, 45) / 6, torch.randn(150))]
    check(lambda x, w, b: F.linear(x * 2, w, b).relu(), *inputs, mode="max-autotune")
    assert any("add_product" in kernel and "maximum(" in kernel for kernel in listed_kernels)


def test_autotuning_races_the_library_the_tiles_and_the_blocks(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYCOMPILE_LOG", "autotune")
    check(lambda x, w: (x @ w).softmax(1), torch.randn(40, 30), torch.randn(30, 50), mode="max-autotune")
    log = capsys.readouterr().err
    assert all(word in log for word in ("library", "tiles of 64x32", "Blocks("))


def test_a_split_variance_may_end_exactly_where_a_piece_begins():
    def f(x):
        return x.var(0), F.batch_norm(x, None, None, training=True)

    compiled = check(f, torch.randn(1500, 6), dynamic=True)
    for rows in (16, 32, 64, 128, 320):
        compare(f, compiled, torch.randn(rows, 6))
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16])
def test_an_empty_piece_does_not_count_in_a_split_reduction(dtype):
    def f(low, high):
        return low.amax(0), high.amin(0), (low > 0).any(0), (high > 0).all(0)

    def inputs(rows):
        low = torch.full((rows, 6), -3 if dtype.is_signed else 0)
        return low.to(dtype), (low + 100).to(dtype)

    compiled = check(f, *inputs(1500), dynamic=True)
    compare(f, compiled, *inputs(20))
    assert_compiled()


def test_the_deviations_of_no_elements_add_up_to_zero():
    def f(x):
        chosen = x[x > 0]
        deviations = chosen - chosen.sum() / chosen.shape[0]
        return (deviations * deviations).sum(), (chosen - chosen.mean()).exp().sum()

    compiled = check(f, torch.randn(50), fallbacks=1)
    compare(f, compiled, -torch.ones(50))
    assert_compiled(fallbacks=1)


def test_the_library_adds_a_lone_bias_and_gets_aligned_rows(monkeypatch, capsys):
    monkeypatch.setattr("pycompile.inductor.triton.tiles.beats_library", lambda *_: False)
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    check(F.linear, *[x.bfloat16() for x in (torch.randn(4, 40, 32), torch.randn(64, 32), torch.randn(64))], kernels=0)
    assert "addmm" in capsys.readouterr().err
    shapes, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b: (shapes.append(b.shape), mm(a, b))[1])
    check(lambda x, w: F.linear(x, w).relu(), torch.randn(256, 257).bfloat16(), (torch.randn(259, 257) / 16).bfloat16())
    assert shapes == [(264, 264)]


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y - 1000], ids=["returned", "computed with"])
def test_a_wide_sum_with_a_bias_stays_wide_for_those_who_do_not_round_it(use):
    def f(x, w, bias):
        y = (x @ w).float() + bias.float()
        return y.half(), use(y)

    inputs = torch.ones(40, 32).half(), torch.full((32, 48), 1 / 256).half(), torch.full((48,), 1000).half()
    assert all(map(torch.equal, pycompile.compile(f)(*inputs), f(*inputs)))
    assert_compiled()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(40, 32, 64), (256, 257, 259)], ids=["biased", "padded"])
def test_tiles_can_compute_a_rewritten_product(monkeypatch, rows, depth, columns):
    chosen = []

    def choose_tiles(compile, ctx, node, names):
        chosen.append(node.target.name)
        return names[-1]

    monkeypatch.setattr("pycompile.inductor.lowering.autotune.choose", choose_tiles)
    inputs = torch.randn(rows, depth), torch.randn(columns, depth) / 16, torch.randn(columns)
    check(F.linear, *[x.bfloat16() for x in inputs], mode="max-autotune")
    assert chosen == ["biased_matmul"]


def test_without_triton_there_is_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    x = torch.randn(5)
    with pytest.warns(CompileWarning, match="`triton` extra") as warnings:
        results = [pycompile.compile(f)(x) for f in (lambda x: x.sin() + 1, lambda x: x * 3)]
    assert len(warnings) == 1 and pycompile.stats().eager_frames == 2
    assert_same(results, [x.sin() + 1, x * 3])


def test_a_sum_is_accurate_far_beyond_its_example():
    def function(x):
        return x.sum(0), (x - x.amax(0) * 2).square().sum(0), x.logsumexp(0)

    compiled = pycompile.compile(function, dynamic=True)
    for rows in (40, 33_000):
        x = torch.full((rows, 8), 100.1)
        assert_accurate(compiled(x), function(x), function(x.double()))
    assert_compiled()


def test_a_small_tensor_takes_an_index_that_passes_32_bits_on_its_way():
    def function(x):
        positions = torch.arange(len(x))
        return x[(positions * 1_000_003_011).fmod(len(x))], x[(positions * 3_000_000_019).fmod(7)]

    for dynamic in (False, True):
        check(function, torch.randn(11), dynamic=dynamic)
