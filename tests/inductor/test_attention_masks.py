"""Masks that are computed from positions are dropped, or let attention skip the keys that they hide."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_masks import MASKS, attend_with, causal, found_patterns, mask_data
from helpers import assert_compiled, assert_same, check, compare, forget_stored_variants, gradients, leaf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile
from pycompile.graph.attention import with_dense_mask
from pycompile.inductor.attention import calls, heads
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


@pytest.mark.parametrize("is_shared", [False, True], ids=["apart", "keys as values"])
def test_grouped_heads_keep_their_gradients(is_shared, monkeypatch):
    """The rewrite is for a GPU's operators. The CPU's take grouped heads alike, and so can show its values."""
    monkeypatch.setattr(heads, "TAKE_GROUPED_HEADS", calls.OPERATORS)

    def attend(query, key, value):
        repeated = [x.repeat_interleave(3, 1) for x in (key * 2, value)]
        return F.scaled_dot_product_attention(query, repeated[is_shared], repeated[1], is_causal=True)

    with mock.patch.object(heads, "_rebuild", wraps=heads._rebuild) as rebuild:
        check(attend, leaf(2, 6, 20, 16), leaf(2, 2, 20, 16), leaf(2, 2, 20, 16), stored=False)
    assert rebuild.called != is_shared


@pytest.mark.parametrize("fill", [None, -torch.inf, torch.finfo().min, -1e9, -5.0])
def test_a_dense_mask_gives_what_the_math_path_gives(fill):
    query, key, value = leaf(2, 20, 3, 16).transpose(1, 2), torch.randn(2, 3, 20, 16), leaf(2, 3, 20, 16)
    visible = torch.ones(20, 20, dtype=torch.bool).triu(4)  # of which the first columns are empty
    mask = (visible if fill is None else torch.where(visible, torch.randn(20, 20), fill)).t()
    with sdpa_kernel(SDPBackend.MATH):
        want = F.scaled_dot_product_attention(query, key, value, mask)
    got = with_dense_mask(query, key, value, mask, 0.0, scale=None, enable_gqa=False)
    assert_same(got, want)
    assert_same(gradients(got, (query, value)), gradients(want, (query, value)), strides=False)
