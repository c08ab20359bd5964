"""The kernels for a few rows and a few queries, run by Triton's interpreter."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_accurate, widened
from helpers import assert_compiled, check, compare, leaf

import pycompile


def attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def operands(batch, heads, key_heads, queries, keys, width, dtype=torch.float32):
    shapes = [(batch, heads, queries, width), *[(batch, key_heads, keys, width)] * 2]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def has_own_attention(kernels):
    return any("decay" in kernel for kernel in kernels)


MASKS = {
    "none": lambda q, k: None,
    "boolean": lambda q, k: torch.rand(q.size(0), 1, q.size(2), k.size(2)) < 0.5,
    "bias": lambda q, k: torch.randn(q.size(1), 1, k.size(2))[None].to(q.dtype),
    "window": lambda q, k: (torch.arange(k.size(2)) - torch.randint(k.size(2), (q.size(2), 1))).abs() < 70,
}


@pytest.mark.parametrize("seed", range(12))
def test_attention_of_few_queries(seed, listed_kernels):
    choose = random.Random(seed).choice
    key_heads, dtype = choose([1, 2]), choose([torch.float32, torch.bfloat16, torch.float16])
    sizes = choose([1, 2]), key_heads * choose([1, 3]), key_heads, choose([1, 1, 7]), choose([2, 37, 600])
    inputs = operands(*sizes, choose([8, 40, 64]), dtype)
    inputs.append(list(MASKS.values())[seed % len(MASKS)](*inputs[:2]))
    scale = choose([None, 0.3])
    got = pycompile.compile(attend)(*inputs, scale=scale)
    want = attend(*inputs, scale=scale)
    assert_accurate(got, want, attend(*widened(inputs), scale=scale))
    assert got.stride() == want.stride()
    assert_compiled()
    assert has_own_attention(listed_kernels)


def test_a_cache_of_any_length(listed_kernels):
    def step(q, cache, position):
        return attend(q, *cache, (torch.arange(cache.size(3)) <= position)[None])

    compiled = pycompile.compile(step, dynamic=False)
    for keys in (5, 900):
        inputs = torch.randn(1, 2, 1, 16), torch.randn(2, 1, 1, keys, 16), torch.tensor(keys - 2)
        pycompile.mark_dynamic(inputs[1], 3)
        torch.testing.assert_close(compiled(*inputs), step(*inputs))
    assert_compiled()
    assert has_own_attention(listed_kernels) and len(listed_kernels) == 3


@pytest.mark.parametrize("keys", [40, 700])
def test_rows_that_see_nothing_and_values_that_are_not_numbers(keys):
    q, k, v = operands(1, 1, 1, 5, keys, 16)
    mask = torch.zeros(5, keys)
    mask[0], mask[1], mask[2, :-1] = -torch.inf, torch.finfo().min, -torch.inf
    mask[3, 3] = v[0, 0, 7, 2] = torch.nan
    check(attend, q, k, v.nan_to_num(), mask)
    check(attend, q[:, :, 1:], k, v, mask[1:])


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo().min, -65504.0])
def test_the_unused_ends_of_a_cache_are_not_read(hidden):
    q, k, v = operands(1, 2, 1, 1, 700, 16)
    mask = torch.full((1, 700), hidden)
    mask[:, 100:450] = 0
    want = attend(q, k, v, mask)
    k[:, :, :100] = v[:, :, 450:] = torch.nan
    torch.testing.assert_close(pycompile.compile(attend)(q, k, v, mask), want)
    assert_compiled()


def test_repeated_heads_are_read_once_from_the_cache_that_was_just_written(listed_kernels):
    def step(q, keys, values, position):
        keys.index_copy_(2, position, q[:, ::4] * 2)
        repeated = [x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (keys, values)]
        result = attend(q.sin(), *repeated, (torch.arange(50) <= position)[None])
        values.index_copy_(2, position, q[:, ::4])
        return result

    check(step, *operands(1, 8, 2, 1, 50, 16), torch.tensor([20]))
    assert any("decay" in kernel and "tile // (tiles * 2) " in kernel for kernel in listed_kernels)


def test_attention_with_gradients_is_the_librarys(listed_kernels):
    compare(attend, pycompile.compile(attend), *[leaf(1, 2, length, 16) for length in (1, 30, 30)])
    assert_compiled()
    assert not has_own_attention(listed_kernels)


def gated(x, gate, up, bias):
    return F.silu(F.linear(x, gate)) * F.linear(x, up, bias)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "rows, dtype", [(1, torch.float32), (1, torch.bfloat16), (5, torch.bfloat16), (20, torch.half)]
)
def test_products_of_few_rows(rows, dtype, is_transposed, listed_kernels):
    weights = [torch.randn(520, 40).t() if is_transposed else torch.randn(40, 520) for _ in range(2)]
    inputs = [x.to(dtype) for x in (torch.randn(rows, 520) / 20, *weights, torch.randn(40))]
    assert_accurate(pycompile.compile(gated)(*inputs), gated(*inputs), gated(*widened(inputs)))
    assert_compiled()
    assert any("add_product" in kernel or "tl.sum" in kernel for kernel in listed_kernels)
    assert len(listed_kernels) == 1 or rows > 1 or is_transposed


@pytest.mark.parametrize("rows, is_transposed", [(1, True), (3, False), (20, True)])
def test_a_norm_adds_up_the_pieces_of_a_deep_product(rows, is_transposed, listed_kernels):
    def function(x, weight, bias, residual):
        total = residual + F.linear(x, weight, bias)
        return total, F.layer_norm(total, [40])

    weight = torch.randn(576, 40).t() if is_transposed else torch.randn(40, 576)
    inputs = [x.half() for x in (torch.randn(rows, 576) / 20, weight, torch.randn(40), torch.randn(rows, 40))]
    assert_accurate(pycompile.compile(function)(*inputs), function(*inputs), function(*widened(inputs)))
    assert_compiled()
    assert len(listed_kernels) == 2 and "piece" in listed_kernels[0]


def test_attention_that_is_written_out_reads_repeated_heads_in_place(monkeypatch):
    def function(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return (q @ k.mT / 8).softmax(-1) @ v

    monkeypatch.setattr(torch, "bmm", None)
    compiled = check(function, *operands(1, 4, 2, 1, 300, 64), dynamic=True)
    compare(function, compiled, *operands(1, 4, 2, 1, 7, 64))
    assert_compiled()


def test_a_matrix_times_a_vector_of_any_length():
    def function(matrix, vector):
        return (matrix @ vector).relu(), matrix.sum(1) @ matrix

    compiled = check(function, leaf(33, 600) / 30, leaf(600), dynamic=True)
    compare(function, compiled, leaf(3, 9001) / 100, leaf(9001))
    assert_compiled()


def test_a_row_through_a_matrix_and_back_is_split_into_few_pieces(listed_kernels):
    def function(x, up, down):
        return (x @ up).relu() @ down

    check(function, torch.randn(1, 512), *torch.randn(2, 512, 512) / 23)
    assert int(re.search(r"r_mask = r < (\d+)", listed_kernels[-1])[1]) <= 16


def test_products_of_one_row_share_a_launch(listed_kernels):
    weights = [torch.randn(columns, 512) / 20 for columns in (600, 40, 40)]
    check(lambda x, weights: [F.linear(x, weight) for weight in weights], torch.randn(1, 512), weights)
    assert len(listed_kernels) == 1


def test_neighbouring_writes_keep_their_order_and_can_be_undone():
    def write(keys, values, new, position):
        keys[:, position] = new.sin()
        values[:, position] = new * 2
        keys[:, position + 1] = values[:, :1] + 1  # which must see the write before it

    caches = torch.randn(3, 9, 40), torch.randn(3, 9, 40)
    compiled = check(write, *caches, torch.randn(3, 1, 40), torch.tensor([0]))
    before = [cache.clone() for cache in caches]
    with pytest.raises(IndexError):
        compiled(*caches, torch.randn(3, 1, 40), torch.tensor([9]))
    assert all(map(torch.equal, caches, before))
