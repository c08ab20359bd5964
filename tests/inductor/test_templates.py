"""Products, convolutions and attention: every way of computing each, on every instruction set."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from forcing import forced
from helpers import assert_compiled, check, fresh_copy, gradients, leaf
from hypothesis import given
from hypothesis import strategies as st

import pycompile
from pycompile.inductor.cpp import invocations
from pycompile.inductor.cpp.templates import epilogue

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def check_way(way, function, *inputs, **options):
    """Compiles with the `way`-th template wherever there is a choice, and compares with eager in float64."""
    with forced(way) as launched:
        arguments = fresh_copy(inputs)
        result = pycompile.compile(function, mode="max-autotune", fullgraph=True, **options)(*arguments)
        got = [result, *(gradients(result, arguments) or ())]
    exact = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    wanted = function(*exact)
    for a, b in zip(got, [wanted, *(gradients(wanted, exact) or ())], strict=True):
        assert a.shape == b.shape and a.dtype == inputs[0].dtype
        assert (a - b).abs().max() <= TOLERANCES[a.dtype] * max(b.abs().max(), 1)
    assert_compiled()
    return launched


def matrix(rows, columns, transposed=False, dtype=torch.float32, batch=()):
    x = torch.randn(*batch, columns, rows).mT if transposed else torch.randn(*batch, rows, columns)
    return x.to(dtype).requires_grad_()


@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_with_an_epilogue(each_host, way, dtype):
    def function(x, weight, bias):
        return F.linear(x, weight, bias).tanh()

    inputs = matrix(101, 830, dtype=dtype), (matrix(77, 830) / 30).detach().to(dtype), matrix(1, 77, dtype=dtype)
    assert "gemm" in check_way(way, function, inputs[0], inputs[1].requires_grad_(), inputs[2])


SIZES = st.sampled_from([2, 3, 5, 6, 7, 16, 17, 48, 50, 64, 97, 200, 401])


@given(SIZES, SIZES, SIZES, st.tuples(*[st.booleans()] * 2), st.integers(0, 2), st.sampled_from(list(TOLERANCES)))
def test_every_transpose_and_size(rows, columns, depth, transposed, way, dtype):
    batch, depth = (rows % 3 + 1,), depth + 9000 // (rows * columns)
    a, b = matrix(rows, depth, transposed[0], dtype, batch), matrix(depth, columns, transposed[1], dtype, batch)
    assert check_way(way, torch.matmul, a.detach(), b.detach())


@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize("sizes", [(2100, 1700, 400), (40, 33, 20011), (130, 100, 6007), (5000, 9, 3)])
def test_large_products(way, sizes):
    assert check_way(way, torch.matmul, matrix(sizes[0], sizes[2]), matrix(sizes[2], sizes[1]))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemv(each_host, rows, dtype):
    def function(x, a, b):
        return (x @ a).relu() @ b / 100

    inputs = matrix(rows, 131, dtype=dtype), matrix(131, 9001, True, dtype), matrix(9001, 45, dtype=dtype)
    assert check_way(0, function, *[x.detach() for x in inputs]) == ["gemv"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_symbolic_batch_of_a_few_rows(each_host, dtype):
    def function(x, up, down):
        return F.linear(F.linear(x, up).tanh() * 2, down) + x

    shapes = (299, 139), (139, 299)
    weights = [torch.nn.Parameter((torch.randn(shape) / 16).to(dtype), requires_grad=False) for shape in shapes]
    compiled = pycompile.compile(function, dynamic=True, freezing=True)
    for rows in (*range(2, 18), 300):
        x = torch.randn(rows, 139).to(dtype)
        exact = function(*[operand.double() for operand in (x, *weights)])
        assert (compiled(x, *weights) - exact).abs().max() <= TOLERANCES[dtype] * exact.abs().max()
    assert_compiled()


def test_an_epilogue_stores_in_another_order_and_keeps_what_the_backward_needs():
    def function(x, weight, skip):
        return (F.gelu(x @ weight) + skip).view(3, 30, 4, 24).transpose(1, 2).contiguous()

    for way in range(2):
        assert check_way(way, function, matrix(90, 70), matrix(70, 96), matrix(90, 96))


@pytest.mark.parametrize("function", [torch.matmul, lambda a, b: a.mT @ b, lambda a, b: a @ b.mT])
def test_small_products_read_both_operands_in_sequence(function, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "kernels")
    check(function, torch.randn(40, 16, 16), torch.randn(40, 16, 16), kernels=1)
    code = capsys.readouterr().err
    assert "load<" in code and "gather" not in code


def test_small_products_of_patches_use_a_template(monkeypatch, capsys):
    def mix_taps(weights, image):
        return weights @ F.unfold(image, 3).view(16, 9, 144).permute(2, 1, 0)

    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    check(mix_taps, torch.randn(144, 9, 9), torch.randn(1, 16, 14, 14))
    assert "pycompile gemm" in capsys.readouterr().err


def test_bias_and_activation_need_no_pass_of_their_own(monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    with torch.no_grad():
        check_way(0, lambda x, w, b: F.gelu(F.linear(x, w, b)) + x, matrix(64, 64), matrix(64, 64), torch.randn(64))
    plan_text = capsys.readouterr().err
    assert plan_text.count("with pycompile gemm") == 1 and "pycompile kernel" not in plan_text
    assert_compiled(kernels=1)


@pytest.mark.parametrize("way", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_computed_operand_is_never_stored(way, dtype, monkeypatch, capsys):
    def function(x, scale, weight, image, kernel):
        gated = F.conv2d(image * scale[:, :50, None, None], kernel)
        return (x.tanh() * scale[0]) @ weight + gated.permute(0, 2, 3, 1).flatten(0, 2)

    image = torch.randn(2, 50, 25, 29).contiguous(memory_format=torch.channels_last)
    inputs = torch.randn(1450, 421), torch.randn(2, 421), torch.randn(421, 37) / 20, image, torch.randn(37, 50, 1, 1)
    check_way(way, function, *[x.to(dtype, copy=True).requires_grad_() for x in inputs])
    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    assert (
        check_way(way, function, *[x.to(dtype) for x in inputs]) and "pycompile kernel" not in capsys.readouterr().err
    )


# Input channels, output channels, kernel, and other arguments.
CONVOLUTIONS = {
    "3x3": (48, 40, (3, 3), dict(padding=1)),
    "deep": (128, 24, (3, 3), dict(padding=1, stride=2)),
    "1x1": (33, 70, (1, 1), {}),
    "strided 1x1": (8, 24, (1, 1), dict(stride=2)),
    "stem": (3, 20, (7, 5), dict(stride=2, padding=(3, 2))),
    "one channel": (1, 5, (2, 3), dict(padding=(0, 4))),
    "dilated": (19, 17, (3, 2), dict(dilation=(2, 3), stride=(2, 3), padding=2)),
    "few outputs": (40, 2, (3, 4), dict(padding=(2, 1))),
    "few strided outputs": (40, 2, (4, 5), dict(padding=(1, 3), stride=(2, 3))),
    "few inputs": (2, 33, (3, 2), dict(stride=(2, 3))),
    "grouped": (48, 72, (3, 3), dict(groups=3, padding=1)),
    "depthwise": (43, 43, (5, 3), dict(groups=43, padding=(2, 1))),
    "strided depthwise": (16, 16, (3, 3), dict(groups=16, padding=1, stride=2)),
}


@pytest.mark.parametrize("way", [0, 1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, transposed, way):
    inputs, outputs, kernel, options = CONVOLUTIONS[name]
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    weight = torch.randn(shape[0], shape[1] // options.get("groups", 1), *kernel) / 8
    convolve = F.conv_transpose2d if transposed else F.conv2d
    x, bias = torch.randn(2, inputs, 13, 18, requires_grad=True), torch.randn(outputs, requires_grad=True)
    assert check_way(way, lambda *args: convolve(*args, **options).tanh(), x, weight.requires_grad_(), bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_depthwise_windows_slide_along_lines_of_any_length(each_host, dtype):
    def windows(x, weight):
        sizes = [(3, 1, 0), (5, 1, 2), (7, 1, 5), (5, 2, 2)]
        return [F.conv2d(x, weight[..., :taps, :taps], None, step, pad, groups=27) for taps, step, pad in sizes]

    compiled = pycompile.compile(windows, dynamic=True, fullgraph=True)
    weight = torch.randint(-1, 2, (27, 1, 7, 7)).to(dtype)
    for height, width in [(5, 7), (3, 4), (4, 8), (6, 9), (9, 131)]:
        x = torch.randint(-1, 2, (2, 27, height, width)).to(dtype).requires_grad_()
        wide = x.detach().double().requires_grad_()
        got, exact = compiled(x, weight), windows(wide, weight.double())
        seeds = [torch.randint_like(y, -1, 2) for y in got]
        got += torch.autograd.grad(got, x, seeds)
        exact += torch.autograd.grad(exact, wide, [seed.double() for seed in seeds])
        assert all(torch.equal(ours.double(), theirs) for ours, theirs in zip(got, exact, strict=True))
    assert_compiled(graphs=None)


def test_templates_are_told_what_their_epilogues_stream(monkeypatch):
    found = []
    monkeypatch.setattr(invocations, "streams", lambda template: found.append(epilogue.streams(template)) or found[-1])
    check(
        lambda x, weight, bias, residual: (x @ weight + bias + residual[3:, 5:]).bfloat16(),
        *[torch.randint(4, shape).float() for shape in [(64, 40), (40, 48), (48,), (67, 53)]],
    )
    [(stored, loaded)] = found
    assert (stored.data.offset, stored.row_bytes, stored.element_bytes) == (0, 48 * 2, 2)
    assert (loaded.data.offset, loaded.row_bytes, loaded.element_bytes) == (3 * 53 + 5, 53 * 4, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_of_convolutions(each_host, dtype):
    def block(x, first, second, third):
        hidden = F.conv2d(F.conv2d(x, first, padding=1), second, padding=1, groups=24).tanh()
        return F.conv2d(hidden, third) + x

    shapes = (3, 32, 9, 11), (24, 32, 3, 3), (24, 1, 3, 3), (32, 24, 1, 1)
    inputs = [(torch.randn(shape) / 4).to(dtype).requires_grad_() for shape in shapes]
    launched = {name for way in range(3) for name in check_way(way, block, *inputs)}
    assert {"gemm", "winograd", "depthwise", "depthwise_weight_gradient"} <= launched


@pytest.mark.parametrize("outlier", [0.0, 1e12, torch.inf, torch.nan])
def test_winograd_keeps_an_outlier_from_its_neighbours(outlier):
    x, weight = torch.randn(2, 72, 30, 31), torch.randn(64, 72, 3, 3)
    x[0, :, 5:19, 6:] = 0
    x[:, 3, 11, 14] = x[1, 70, 29, 30] = outlier
    assert "winograd" in check_way(0, lambda x, w: F.conv2d(x, w, padding=1), x.nan_to_num(0, 0), weight)
    got = pycompile.compile(lambda x, w: F.conv2d(x, w, padding=1))(x, weight)
    wanted = F.conv2d(x.double(), weight.double(), padding=1).float()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=5e-4, equal_nan=True)
    assert torch.equal(got == 0, wanted == 0)
    assert_compiled(graphs=2)


EXACT_WEIGHTS = {
    "identity": lambda: torch.eye(64)[:, :, None, None] * torch.rand(64, 64, 3, 3),
    "whole numbers": lambda: torch.randint(1, 5, (64, 64, 3, 3)).float(),
    "binary fractions": lambda: torch.randint(0, 8, (64, 64, 3, 3)) / 8 + 1 / 16,
    "pruned": lambda: torch.randn(64, 64, 3, 3) * (torch.rand(64, 64, 3, 3) < 0.2),
    "a hidden centre": lambda: torch.randn(64, 64, 3, 3) * (torch.arange(9).view(3, 3) != 4),
    "one stencil": lambda: torch.cat([torch.randn(63, 64, 3, 3), torch.ones(1, 64, 3, 3)]),
}


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_winograd_leaves_exact_sums_exact(each_host, convolve):
    """The same compiled code gets each kind of weights, after learnt ones."""
    masks = F.one_hot(torch.randint(0, 64, (2, 24, 24)), 64).permute(0, 3, 1, 2).float()
    with forced("winograd") as launched:
        compiled = pycompile.compile(lambda x, w: convolve(x, w, padding=1), mode="max-autotune")
        compiled(masks, torch.randn(64, 64, 3, 3))
    for name, make in EXACT_WEIGHTS.items():
        weight = make() if convolve is F.conv2d else make().transpose(0, 1).contiguous()
        got, exact = compiled(masks, weight), convolve(masks.double(), weight.double(), padding=1)
        is_exact = exact * 16 == (exact * 16).round()
        assert is_exact.any() or name == "a hidden centre"
        assert torch.equal(got.double()[is_exact], exact[is_exact]), name
        assert (got - exact).abs().max() < 2e-6, name
    assert launched == ["winograd"]
    assert_compiled()


def test_one_dimension_and_symbolic_sizes():
    def function(x, weight, other):
        return F.conv_transpose1d(F.conv1d(x, weight, stride=2, padding=1).relu(), other, stride=3)

    weights = [torch.nn.Parameter(torch.randn(shape) / 8) for shape in ((20, 17, 3), (20, 9, 4))]
    assert check_way(0, function, torch.randn(3, 17, 50, requires_grad=True), *weights)
    compiled = pycompile.compile(function, dynamic=True)
    pycompile.reset()
    for x in (torch.randn(3, 17, 50), torch.randn(5, 17, 333)):
        torch.testing.assert_close(compiled(x, *weights), function(x, *weights), rtol=1e-4, atol=1e-4)
    assert_compiled()


def heads(count, length, width, dtype=torch.float32):
    return torch.randn(2, length, count, width).transpose(1, 2).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask", ["none", "causal", "keys", "each"])
def test_attention(each_host, mask, dtype):
    masks = {"keys": [torch.rand(2, 1, 1, 211) > 0.3], "each": [torch.rand(150, 211) > 0.5]}.get(mask, [])
    if mask == "each":
        masks[0][7] = False

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=mask == "causal", enable_gqa=True)

    inputs = heads(4, 150, 20, dtype), heads(2, 211, 20, dtype), heads(2, 211, 20, dtype)
    assert check_way(0, attend, *inputs, *masks) == ["attention", "attention_backward"]


@pytest.mark.parametrize("queries, keys, width", [(2, 2, 1), (300, 5, 64), (129, 129, 72), (3, 400, 130)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_of_odd_sizes(queries, keys, width, causal):
    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=causal, scale=0.3)

    assert check_way(0, attend, heads(3, queries, width), heads(3, keys, width), heads(3, keys, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries, group, keys, width", [(1, 3, 403, 64), (5, 7, 99, 45)])
def test_attention_of_a_few_queries(each_host, queries, group, keys, width, dtype):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    mask = torch.rand(2, 1, queries, keys) > torch.tensor([0.3, 1]).view(2, 1, 1, 1)
    mask[..., :200] &= keys < 200  # so that a whole part of the keys is hidden
    inputs = heads(2 * group, queries, width, dtype), heads(2, keys, width, dtype), heads(2, keys, width, dtype)
    assert check_way(0, attend, *inputs, mask) == ["decoding_attention", "attention_backward"]


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_reads_repeated_heads_where_they_lie(queries, monkeypatch, capsys):
    def attend(query, key, value):
        key = key[:, :, None].expand(2, 2, 3, 90, 32).reshape(2, 6, 90, 32)
        return F.scaled_dot_product_attention(query, key, value.repeat_interleave(3, dim=1))

    monkeypatch.setenv("PYCOMPILE_LOG", "plan")
    check(attend, torch.randn(2, 6, queries, 32), torch.randn(2, 2, 90, 32), torch.randn(2, 2, 90, 32), kernels=0)
    assert "attention" in capsys.readouterr().err


def test_nan_and_infinity_reach_the_same_places():
    def function(x, weight, image, kernel):
        attended = F.scaled_dot_product_attention(x[None, None], weight[None, None], weight[None, None])
        return x @ weight, F.conv2d(image, kernel, padding=1), attended

    inputs = torch.randn(30, 40), torch.randn(40, 40), torch.randn(1, 32, 12, 12), torch.randn(32, 32, 3, 3)
    inputs[0][3, 5], inputs[2][0, 1, 5, 5], inputs[2][0, 2, 0, 11] = torch.nan, torch.inf, torch.nan
    torch.testing.assert_close(
        pycompile.compile(function)(*inputs), function(*inputs), equal_nan=True, rtol=1e-4, atol=1e-3
    )
    assert_compiled()


def test_the_result_does_not_depend_on_the_number_of_threads():
    def function(x, weight, image, kernel, taps, query):
        decoded = F.scaled_dot_product_attention(query[:, :, :2], query, query)
        images = F.conv2d(image, kernel), F.conv2d(image, kernel, stride=2), F.conv2d(image, taps, groups=64)
        return (
            (x @ weight).relu(),
            x[:2] @ weight,
            *images,
            decoded,
            F.scaled_dot_product_attention(query, query, query),
        )

    def results(threads):
        torch.set_num_threads(threads)
        outputs = compiled(*inputs)
        return outputs, gradients(outputs, inputs)

    shapes = (300, 500), (500, 333), (2, 64, 30, 30), (64, 64, 3, 3), (64, 1, 3, 3), (2, 3, 200, 16)
    inputs, compiled, before = [leaf(*shape) for shape in shapes], pycompile.compile(function), torch.get_num_threads()
    try:
        first, *others = map(results, (1, 2, 3, 7))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    torch.testing.assert_close(first[0], function(*inputs), rtol=1e-4, atol=1e-3)
    assert_compiled()


def test_layers_of_any_width_share_the_kernel_of_their_epilogue():
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    widths = 64, 96, 160, 48
    weights = [torch.randn(a, b) / 8 for a, b in itertools.pairwise(widths)]
    check(layers, torch.randn(40, 64), *weights, kernels=1)


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_line_takes_the_layout_of_its_weight(convolve, taps):
    check(lambda x, weight: convolve(x.mT, weight.mT), torch.randn(2, 11, 8), torch.randn(8, taps, 8))
