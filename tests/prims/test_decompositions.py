"""Each decomposition against eager: values, dtypes, strides and gradients, as primitives and as generated code."""

import pytest
import torch
import torch.nn.functional as F
from decomposition_cases import CASES, FORWARD_ONLY, LAYOUTS, inputs
from helpers import assert_compiled, check, compare, leaf

import pycompile
from pycompile.prims.core import PRIMS


def test_the_primitive_set_stays_small():
    assert len(PRIMS) < 100


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES | FORWARD_ONLY)
def test_generated_code(name, layout):
    check((CASES | FORWARD_ONLY)[name], *inputs(layout))


@pytest.mark.parametrize("name", CASES | FORWARD_ONLY)
def test_meaning_of_the_primitives(name):
    check((CASES | FORWARD_ONLY)[name], *inputs(), backend="prims", kernels=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["unary", "binary", "activations", "reductions", "softmax", "layer norm", "max pool"])
def test_other_floats(name, dtype):
    check(CASES[name], *inputs(dtype=dtype))


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    check(CASES[name], *inputs(grad=True))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_divide_as_in_eager(dtype):
    def arithmetic(a, b):
        divided = a // b, a % b, torch.fmod(a, b), a.div(b, rounding_mode="trunc"), a / b
        bits = a & b, a ^ ~b, a << b, a >> b, a >> 3
        return *divided, *bits, (a * b + 100) // 3, -a, a.abs(), a.sum(), a.amax(), (a - b) > 50, a.bool(), a.half()

    a, b = torch.arange(-130, 131, 7).to(dtype), torch.tensor([3, -5, 127, -1, 9] * 8)[:38].to(dtype)
    check(arithmetic, a, b)


@pytest.mark.parametrize("grad", [False, True])
def test_one_dimensional_max_pool_has_eagers_strides(grad):
    check(lambda x: F.max_pool1d(x, 2), torch.randn(2, 6, 4).mT.requires_grad_(grad))


@pytest.mark.parametrize("order", [torch.inf, -torch.inf])
def test_the_gradient_of_a_complex_infinity_norm_finds_its_element(order):
    def norms(z, w):
        return torch.linalg.vector_norm(z, order, 1, dtype=z.dtype), torch.dist(z, w, order)

    check(norms, *[torch.randn(200, 5, dtype=torch.complex64, requires_grad=True) for _ in range(2)], graphs=None)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_one_graph_serves_a_recurrent_cell_at_any_batch(kind, bias):
    cell = kind(4, 6, bias)

    def two_steps(x):
        return cell(x * 2, cell(x))

    compiled = pycompile.compile(two_steps, dynamic=True)
    for batch in 5, 7, 300:
        compare(two_steps, compiled, torch.randn(batch, 4, requires_grad=True))
    assert_compiled()
    with pytest.raises(RuntimeError, match="batch size"):
        pycompile.compile(cell, dynamic=True)(torch.randn(5, 4), cell(torch.randn(1, 4)))


@pytest.mark.parametrize("grad", [False, True])
def test_one_graph_pools_any_length(grad):
    def pooled(x):
        return F.max_pool1d(x, 2), torch.max_pool1d(x, 3, 2, 1), F.adaptive_avg_pool1d(x, 4)

    compiled = pycompile.compile(pooled, dynamic=True)
    for length in 12, 13, 700:
        compare(pooled, compiled, torch.randn(2, length, 3).mT.requires_grad_(grad))
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_windows_pick_the_first_maximum_and_the_last_nan(dtype):
    x = torch.tensor([-torch.inf] * 6 + [0, 1, 1, torch.nan], dtype=dtype)[torch.randint(0, 10, (3, 5, 6, 21))]
    x[1], x[2] = x[1].nan_to_num(neginf=-torch.inf), -torch.inf
    check(lambda x: (*F.max_pool3d(x, 3, 2, 1, 1, False, True), *F.adaptive_max_pool3d(x, (2, 6, 2), True)), x)


def test_a_long_diagonal_is_scattered():
    check(lambda x: (x.diag_embed(-2, 2, 0), x.diag_embed(1).diagonal(1, 1, 2) * x), leaf(2, 70))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_narrowing_conversions(dtype):
    x = torch.cat([torch.tensor([torch.nan, torch.inf, -0.0, 1e-7, 65520, 1 + 2**-8, 3.4e38]), torch.randn(30) * 99])
    narrowed = pycompile.compile(lambda x: (x.half(), x.bfloat16(), x.flip(0).bool(), x[:20].float()))
    for got, want in zip(narrowed(x.to(dtype)), (x.half(), x.bfloat16(), x.flip(0).bool(), x[:20]), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert_compiled()


def test_positions_of_nonzeros_have_eagers_strides():
    check(lambda x: (x.nonzero(), x.nonzero(as_tuple=True), x.argwhere() + 1), torch.eye(5), fallbacks=None)


def test_booleans():
    a, b = torch.rand(2, 37) < 0.5
    check(lambda a, b: (a + b, a * b, a < b, a <= b, ~a, a.sum(), a.any(), a.float(), a.where(b, ~a), a.max()), a, b)


def test_special_values_keep_their_meaning():
    def special(x):
        extremes = x.relu(), x.clamp(-1, 1), torch.maximum(x, x.flip(0)), x.amax(), x.argmin(), x.view(5, 7).softmax(1)
        return *extremes, x * 0, 1 / -x, 1 / (x + 0.0), x.exp(), x.log(), x.tanh(), x.erf(), x.log1p(), x.expm1()

    check(special, torch.tensor([0.0, -0.0, 2.0, -2.0, torch.inf, -torch.inf, torch.nan]).repeat(5))


def test_an_operator_without_a_decomposition_is_one_call():
    check(lambda x: (x.sin().logcumsumexp(1) + 1).sort(1).values * 2, torch.randn(3, 9), fallbacks=2, kernels=3)


def test_strides_of_a_stack_and_of_a_symbolic_size_that_is_one():
    check(lambda x: [torch.stack([x, x], dim) for dim in range(4)], torch.randn(2, 33, 17).mT)
    check(lambda x, y: x[..., ::2] > y, torch.randn(2, 3, 33, 1).permute(1, 2, 3, 0), torch.ones(2), dynamic=True)


def test_a_probability_out_of_range_raises_eagers_error():
    compiled = check(F.binary_cross_entropy, torch.rand(9), torch.rand(9))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(torch.rand(9) + 1, torch.rand(9))


def test_tensors_without_dimensions_or_elements():
    def edges(x, none, index):
        return x.gather(0, index), x.index_add(0, index, x), x.cumsum(0), none.softmax(0), torch.complex(none, none)

    check(edges, torch.tensor(2.0), torch.ones(3, 0), torch.tensor(0))


def test_gradients_through_conjugates():
    check(lambda x: torch.fft.ifft(x * 2).abs(), torch.randn(3, 8, requires_grad=True), fallbacks=None)


@pytest.mark.parametrize(("shifts", "dims"), [(1, 2), (4, 2), ((1, 0), (2, 3)), ((1, 2), (2, 3)), (1, None)])
def test_a_roll_keeps_channels_last_only_where_eager_does(shifts, dims):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: x.roll(shifts) if dims is None else x.roll(shifts, dims), x, backend="prims")
