"""Masks that are computed from positions are dropped, or let attention skip the keys that they hide."""

import pytest
import torch
import torch.nn.functional as F
from attention_masks import MASKS, attend_with, causal, found_patterns, mask_data
from helpers import assert_compiled, check, compare, forget_stored_variants, leaf
from torch import nn

import pycompile
from pycompile.inductor.attention.masks import Pattern


@pytest.mark.parametrize("name", MASKS)
def test_what_is_proved_holds_at_every_length(name):
    pattern, mask_of = MASKS[name]
    attend = attend_with(mask_of)
    forget_stored_variants()
    compiled = pycompile.compile(attend, dynamic=True)
    with found_patterns() as found:
        for length in (30, 203):
            compare(attend, compiled, *[leaf(2, 3, length, 16) for _ in range(3)], *mask_data(length))
    assert found == {pattern}
    assert_compiled(fallbacks=None)


@pytest.mark.parametrize(("queries", "pattern"), [(1, Pattern.ALL), (12, None)])
def test_queries_after_a_cache(queries, pattern):
    def attend(query, key):
        positions = torch.arange(key.shape[2])
        return F.scaled_dot_product_attention(query, key, key, positions <= positions[-queries:, None])

    with found_patterns() as found:
        check(attend, torch.randn(2, 3, queries, 16), torch.randn(2, 3, 40, 16), dynamic=True)
    assert found == {pattern}


def test_a_dropped_mask_still_checks_its_indices():
    def attend(x, indices):
        mask = causal(torch.arange(20)) & torch.ones(5, dtype=torch.bool)[indices]
        return F.scaled_dot_product_attention(x, x, x, mask)

    forget_stored_variants()
    compiled, x = pycompile.compile(attend), torch.randn(2, 3, 20, 16)
    with found_patterns() as found:
        compare(attend, compiled, x, torch.full([20], 4))
    assert found == {Pattern.CAUSAL}
    with pytest.raises(IndexError):
        compiled(x, torch.full([20], 5))


@pytest.mark.parametrize("trains", [False, True])
def test_layers_that_are_compiled_once_keep_their_own_masks(trains):
    layers = nn.ModuleList(nn.Linear(32, 96) for _ in range(6)).requires_grad_(trains)

    def model(x):
        at = torch.arange(x.shape[1])
        for layer, mask in zip(layers, [causal(at), causal(at), at <= at[:, None] + 2] * 2, strict=True):
            query, key, value = layer(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            x = (x + F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)).tanh()
        return x

    with found_patterns() as found:
        check(model, torch.randn(2, 50, 32, requires_grad=trains))
    assert found == {Pattern.CAUSAL, None}
