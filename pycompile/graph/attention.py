"""Attention whose mask has rows that are not contiguous. On a GPU, that alone makes eager store all the scores."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pycompile.graph.ir import Graph, Node

HIDING_BIAS = -65504.0  # the highest that counts as a mask: the least float16, which torch gives cuDNN for False
ABSORBING = -(2.0**29)  # a bias below this leaves nothing of a usual score that it is added to, in float32


def with_dense_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor,
    dropout_p: float,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> object:
    """The values and strides of eager's math path, by a call that a fused kernel can take. Or `NotImplemented`."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    is_bool = attn_mask.dtype == torch.bool
    is_usual = query.ndim == key.ndim == 4 and attn_mask.ndim >= 2 and key.shape[0] == query.shape[0]
    if not is_usual or torch.float64 in (query.dtype, attn_mask.dtype) or not (query.numel() and key.numel()):
        return NotImplemented
    if not torch.backends.cuda.math_sdp_enabled():  # eager raises
        return NotImplemented
    # The fused kernels cannot give the keys their gradient from a row that is absorbed.
    is_exact = is_bool or not (key.requires_grad and torch.is_grad_enabled())
    if not is_exact or attn_mask.dtype not in (torch.bool, dtype, query.dtype):
        return NotImplemented

    bias = attn_mask.expand(*query.shape[:3], key.shape[2])
    if not bias.requires_grad:
        bias = bias[tuple(slice(None if step else 1) for step in bias.stride()[:3])]
    if is_bool:  # cuDNN would be given a finite number, with which a row that is all masked attends to every key
        bias = torch.where(bias, 0.0, -math.inf).to(dtype)
    else:
        query, bias = _without_absorption(query, bias.to(dtype))
    result = F.scaled_dot_product_attention(
        query, key, value, bias.contiguous(), dropout_p, scale=scale, enable_gqa=enable_gqa
    )
    return result.clone(memory_format=torch.contiguous_format)


def _without_absorption(query: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A row that is filled with a dtype's minimum has equal scores in the math path, and overflows in the others."""
    peak = bias.detach().amax(-1, keepdim=True)
    is_absorbed = (peak < ABSORBING) & peak.isfinite()
    return torch.where(is_absorbed, query - query.detach(), query), torch.where(is_absorbed, bias - peak, bias)


def with_math_attention(calls: Graph, even_with_dropout: bool = False) -> Graph:
    """The torch calls with such attention as it was written, which can be differentiated twice.

    That draws other numbers for its dropout.
    """

    def is_restored(node: Node) -> bool:
        return node.target is with_dense_mask and (even_with_dropout or not node.args[4])

    if not any(map(is_restored, calls.nodes)):
        return calls
    calls = Graph.of(calls.inputs, calls.nodes, calls.outputs)
    for node in filter(is_restored, calls.nodes):
        node.target = F.scaled_dot_product_attention
    return calls
