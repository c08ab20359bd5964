"""Masks that are computed from positions, and what the compiler should prove of each."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from pycompile.inductor import attention
from pycompile.inductor.attention.masks import Pattern


def causal(positions):
    return positions <= positions[:, None]


def same_document(positions):
    """As transformers finds the texts that are packed into one row."""
    document = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return (document[:, :, None] == document[:, None])[:, None]


def filled(visible, fill):
    return torch.where(visible, 0.0, fill)


# Each takes the positions, and data: which keys are not padding, and positions that start again within a row.
MASKS = {
    "all": (Pattern.ALL, lambda at, keep, packed: (at[:, None] >= 0).expand(2, 1, -1, at.shape[0])),
    "padding": (Pattern.ONE_ROW, lambda at, keep, packed: (at[:, None] >= 0) & keep[:, None, None]),
    "causal": (Pattern.CAUSAL, lambda at, keep, packed: causal(at + 7)),
    "tril": (Pattern.CAUSAL, lambda at, keep, packed: keep.new_ones(at.shape * 2).tril()),
    "triu": (Pattern.CAUSAL, lambda at, keep, packed: at.new_full(at.shape * 2, -torch.inf, dtype=torch.float).triu(1)),
    "scaled": (Pattern.CAUSAL, lambda at, keep, packed: (1 - causal(at).float()) * -1e9),
    "one document": (Pattern.CAUSAL, lambda at, keep, packed: causal(at) & same_document(at.expand(2, -1))),
    "documents": (Pattern.WITHIN_CAUSAL, lambda at, keep, packed: filled(causal(at) & same_document(packed), -1e9)),
    "window": (Pattern.WITHIN_CAUSAL, lambda at, keep, packed: causal(at) & (at[:, None] - at < 9)),
    "padded": (Pattern.WITHIN_CAUSAL, lambda at, keep, packed: filled(causal(at) & keep[:, None, None], -torch.inf)),
    "padded, with a finite fill": (None, lambda at, keep, packed: filled(causal(at) & keep[:, None, None], -1e30)),
    "a mild fill": (None, lambda at, keep, packed: filled(causal(at), -3.0)),
    "one key ahead": (None, lambda at, keep, packed: at <= at[:, None] + 1),
    "a prefix": (None, lambda at, keep, packed: causal(at) | (at < 5)),
    "positions from data": (None, lambda at, keep, packed: causal(packed[0])),
}


def attend_with(mask_of):
    def attend(query, key, value, keep, packed):
        mask = mask_of(torch.arange(query.shape[2], device=query.device), keep, packed)
        return F.scaled_dot_product_attention(query, key, value, mask.to(query) if mask.is_floating_point() else mask)

    return attend


def mask_data(length, device="cpu"):
    """The second row is padded on the left, so that its first queries see no key."""
    positions = torch.arange(length, device=device).expand(2, -1)
    return positions >= torch.tensor([[0], [9]], device=device), positions % 21


@contextlib.contextmanager
def found_patterns():
    """The set of verdicts on the masks that are compiled meanwhile."""
    found, real = set(), attention.pattern_of

    def recording(*args):
        found.add(pattern := real(*args))
        return pattern

    with mock.patch.object(attention, "pattern_of", recording):
        yield found
