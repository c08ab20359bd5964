import pytest
import torch
from flex_functions import masks_on, scores_on
from helpers import assert_compiled, assert_same
from torch.nn.attention import flex_attention as flex

import pycompile

SCORES, MASKS = scores_on("cpu"), masks_on("cpu")


@pytest.fixture(autouse=True)
def plain_eager(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def inputs(queries=230, keys=300):
    return torch.randn(2, queries, 4, 16).transpose(1, 2), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 16)


@pytest.mark.parametrize(("score", "mask"), [*zip(SCORES, MASKS, strict=True), ("alibi", "none"), ("none", "window")])
def test_runs_in_the_template(score, mask):
    blocks = MASKS[mask] and flex.create_block_mask(MASKS[mask], 2, 4, 230, 300, device="cpu")
    arguments = (*inputs(), SCORES[score], blocks, None, True)
    explanation = pycompile.explain(flex.flex_attention)(*arguments)
    assert_same(explanation.result, flex.flex_attention(*arguments))
    assert_compiled()
    names = [kernel.name.split()[1] for kernel in explanation.kernels]
    assert "flex_attention" in names and "gemm" not in names


def test_masked_blocks_are_never_read():
    query, key, value = inputs(64, 300)
    blocks = flex.create_block_mask(MASKS["window"], None, None, 64, 300, device="cpu")
    want = flex.flex_attention(query, key, value, None, blocks, None, True)
    value[:, :, 160:] = torch.nan
    assert_same(pycompile.compile(flex.flex_attention)(query, key, value, None, blocks, None, True), want)
    assert_compiled()


def test_symbolic_lengths_and_log_sums():
    def attend(*tensors):
        result, extra = flex.flex_attention(
            *tensors, SCORES["alibi"], enable_gqa=True, return_aux=flex.AuxRequest(True)
        )
        return result, extra.lse

    compiled = pycompile.compile(attend, fullgraph=True, dynamic=True)
    for tensors in (inputs(40, 50), inputs(130, 77)):
        assert_same(compiled(*tensors), attend(*tensors), strides=False)
    assert_compiled()


def test_a_function_that_reduces_is_not_mistaken_for_an_elementwise_one():
    with pytest.raises(RuntimeError, match="flex_attention calls"):
        pycompile.compile(flex.flex_attention, fullgraph=True)(*inputs(), lambda s, *_: s.sum(), enable_gqa=True)


def test_fewer_values_than_keys_are_refused():
    query, key, value = inputs()
    with pytest.raises(RuntimeError, match="size"):
        pycompile.compile(flex.flex_attention)(query, key, value[:, :, :100].clone(), enable_gqa=True)
