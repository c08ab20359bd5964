"""The kernel of `flex_attention`, run by Triton's interpreter."""

import random

import pytest
import torch
from accuracy import assert_accurate, widened
from flex_functions import masks_on, scores_on
from helpers import assert_compiled, assert_same
from torch.nn.attention import flex_attention as flex

import pycompile


@pytest.fixture(autouse=True)
def plain_eager(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def inputs(queries, keys, depth=16, width=16, dtype=torch.float32):
    query = torch.randn(2, queries, 4, depth).transpose(1, 2)
    return [x.to(dtype) for x in (query, torch.randn(2, 2, keys, depth), torch.randn(2, 2, keys, width))]


def attend(query, key, value, score=None, blocks=None):
    return flex.flex_attention(query, key, value, score, blocks, enable_gqa=True)


def block_mask(name, queries, keys):
    mask = masks_on("cpu")[name]
    return mask and flex.create_block_mask(mask, 2, 4, queries, keys, device="cpu")


def has_own_attention(kernels):
    return any("decay" in kernel for kernel in kernels)


@pytest.mark.parametrize("seed", range(0, 9, 2))
def test_scores_masks_and_shapes(seed, listed_kernels):
    choose = random.Random(seed).choice
    lengths, dtype = (choose([1, 7, 64, 150]), choose([40, 128, 290])), choose([torch.float32, torch.bfloat16])
    tensors = inputs(*lengths, choose([16, 40]), choose([16, 72]), dtype)
    functions = list(scores_on("cpu").values())[seed % 3], block_mask(list(masks_on("cpu"))[seed // 3], *lengths)
    got, want = pycompile.compile(attend)(*tensors, *functions), attend(*tensors, *functions)
    assert_accurate(got, want, attend(*widened(tensors), *functions))
    assert_compiled()
    assert has_own_attention(listed_kernels)


def test_hidden_keys_at_either_end_are_not_read():
    query, key, value = inputs(64, 300)
    blocks = flex.create_block_mask(lambda b, h, q, k: (k - q - 128).abs() < 20, None, None, 64, 300, device="cpu")
    want = attend(query, key, value, None, blocks)
    value[:, :, :96] = value[:, :, 224:] = torch.nan
    assert_same(pycompile.compile(attend)(query, key, value, None, blocks), want)
    assert_compiled()


def test_symbolic_lengths(listed_kernels):
    compiled, score = pycompile.compile(attend, dynamic=True), scores_on("cpu")["alibi"]
    for lengths in ((20, 50), (203, 277)):
        arguments = *inputs(*lengths), score, block_mask("window", *lengths)
        assert_same(compiled(*arguments), attend(*arguments))
    assert_compiled(graphs=None)
    assert has_own_attention(listed_kernels)


def test_a_score_that_ignores_the_product(listed_kernels):
    arguments = *inputs(40, 50), lambda score, b, h, q, k: k / 10
    assert_same(pycompile.compile(attend)(*arguments), attend(*arguments))
    assert has_own_attention(listed_kernels)


@pytest.mark.parametrize("lengths", [(40, 50), (50, 40)])
def test_lengths_with_equally_many_blocks(lengths, listed_kernels):
    def twice(first, second):
        return [attend(*x, lambda score, b, h, q, k: torch.where(k % 2 == 0, score, -score)) for x in (first, second)]

    arguments = [inputs(20, keys) for keys in lengths]
    assert_same(pycompile.compile(twice)(*arguments), twice(*arguments))
    assert_compiled()
    assert has_own_attention(listed_kernels)
