"""Score and mask functions for `flex_attention`. Each is made for a device, where its tables lie."""

import torch
from torch.nn.attention import flex_attention as flex


def scores_on(device):
    slopes, table = torch.rand(4).to(device), torch.randn(4, 300).to(device)
    return {
        "none": None,
        "alibi": lambda score, b, h, q, k: score - slopes[h] * (q - k).abs(),
        "capped table": lambda score, b, h, q, k: 5 * torch.tanh(score / 5) + table[h][k] * b,
    }


def masks_on(device):
    documents = torch.arange(300, device=device) // 70
    return {
        "none": None,
        "window": lambda b, h, q, k: (k <= q) & (q - k < 24),
        "documents, some unseen": flex.and_masks(
            lambda b, h, q, k: documents[q] == documents[k], lambda b, h, q, k: q > h
        ),
    }
