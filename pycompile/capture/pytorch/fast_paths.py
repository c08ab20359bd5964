"""The fast paths of `nn.MultiheadAttention` and the transformer encoder, in calls that fuse.

Masks and returned weights are left to these operators, except in an export, which cannot call them. The functions here
are interpreted, and call only torch's C functions, since a patch of `torch.nn.functional` does not reach eager's fast
paths either.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.proxies import PaddedBatch
from pycompile.capture.registry import TailCall, handler
from pycompile.errors import Unsupported
from pycompile.graph.assumptions import add_checks
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import Condition
from pycompile.tracing.standin import StandIn

NN: Any = torch._C._nn
FUNCTIONS: Any = torch._C._VariableFunctions
linear = NN.linear
gelu = NN.gelu
scaled_dot_product_attention = NN.scaled_dot_product_attention
arange = FUNCTIONS.arange
layer_norm = FUNCTIONS.layer_norm
relu = FUNCTIONS.relu

KEY_PADDING = 1  # the type of a mask whose dimensions are the batch and the keys


@handler(PaddedBatch.__getattr__)
def _other_attribute(t: Trace, batch: object, name: str) -> None:
    raise Unsupported(f"the attribute {name} of a nested tensor")


def _left_aligned(is_token: Tensor) -> Tensor:
    """The mask with each row's tokens moved to its start."""
    return arange(is_token.shape[1], device=is_token.device) < is_token.sum(1, keepdim=True)


def _misplaced(is_token: Tensor) -> object:
    return (_left_aligned(is_token) != is_token).sum().item()


def _assert_left_aligned(is_token: Tensor) -> None:
    torch._assert((_left_aligned(is_token) == is_token).all(), "padding must come last")


def _require_batch_and_mask(t: Trace, batch: object, is_token: object) -> None:
    batch, is_token = t.realize(batch), t.realize(is_token)
    if not (isinstance(batch, StandIn) and isinstance(is_token, StandIn) and is_token.dtype == torch.bool):
        raise Unsupported("a nested tensor is made of unusual arguments")
    if batch.ndim != 3 or batch.shape[:2] != is_token.shape:
        raise Unsupported("a padding mask does not fit its batch")


@handler(FUNCTIONS._nested_tensor_from_mask_left_aligned)
def is_left_aligned(t: Trace, batch: object, is_token: object) -> bool:
    """Assumes that padding comes last, as it nearly always does. The graph checks that when it runs."""
    _require_batch_and_mask(t, batch, is_token)
    if not t.loops.dynamism.has_library:
        t.call(_assert_left_aligned, is_token)
        return True
    t.scope.assume(Condition(from_torch(t.call(_misplaced, is_token)), "=="))
    add_checks(t.recorder.graph)
    return True


def _padded(batch: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
    is_token = _left_aligned(is_token)
    return batch.masked_fill(~is_token[..., None], 0), is_token


@handler(FUNCTIONS._nested_tensor_from_mask)
def nest(t: Trace, batch: object, is_token: object, mask_check: object = True) -> object:
    _require_batch_and_mask(t, batch, is_token)
    is_for_layers = t.stack.frames[-1].function.__globals__.get("__name__") == "torch.nn.modules.transformer"
    if t.as_constant(mask_check) or not is_for_layers:
        raise Unsupported("a nested tensor is made")
    return t.note_created(PaddedBatch(*t.call(_padded, batch, is_token)))


def _attend(
    inputs: Sequence[Tensor],
    heads: int,
    weights: Sequence[Tensor],
    mask: Tensor | None,
    mask_type: int | None,
    need_weights: bool = False,
    is_visible: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result and the attention weights. Any value but 0 in `mask` hides a key, and hiding all gives NaN."""
    in_weight, in_bias, out_weight, out_bias = weights
    parts = zip(inputs, in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = [linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts]
    if mask is None and not need_weights:
        attended, shares = scaled_dot_product_attention(query, key, value, is_visible), None
    else:
        scores = query * query.shape[-1] ** -0.5 @ key.transpose(2, 3)
        if mask is not None:
            scores = scores.masked_fill((mask[:, None, None] if mask_type == KEY_PADDING else mask) != 0, -math.inf)
        shares = scores.softmax(-1)
        attended = shares @ value
    return linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), shares


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`torch._native_multi_head_attention`."""
    weights = in_weight, in_bias, out_weight, out_bias
    result, shares = _attend((query, key, value), heads, weights, mask, mask_type, need_weights)
    if shares is None or not need_weights:
        return result, None
    return result, shares.mean(1) if average_weights else shares


def _encoder_layer(
    source: Tensor | PaddedBatch,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None = None,
) -> Tensor:
    """`torch._transformer_encoder_layer_fwd`."""
    x = source.values if isinstance(source, PaddedBatch) else source
    is_visible = source.is_token[:, None, None] if isinstance(source, PaddedBatch) else None

    def attend(y: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attend((y, y, y), heads, weights, mask, mask_type, is_visible=is_visible)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return linear((gelu if uses_gelu else relu)(linear(y, up_weight, up_bias)), down_weight, down_bias)

    blocks = (attend, first_norm_weight, first_norm_bias), (feed_forward, second_norm_weight, second_norm_bias)
    for block, weight, bias in blocks:
        if norm_first:
            x = block(layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x.contiguous()


def _fast_path(
    function: object,
    fused: Callable[..., object],
    switches: Sequence[str],
    t: Trace,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Interprets `fused` in place of `function`, in an export or if the arguments in `switches` are None or False."""
    given = dict(zip(inspect.signature(fused).parameters, args, strict=False))

    def is_off(name: str) -> bool:
        return name in given and t.type_of(given[name]) in (type(None), bool) and not t.realize(given[name])

    if not kwargs and (all(map(is_off, switches)) or not t.loops.dynamism.has_library):
        source = t.realize(args[0])
        if type(source) is StandIn:
            return TailCall(fused, args)
        if type(source) is PaddedBatch and fused is _encoder_layer:
            return t.note_created(PaddedBatch(t.call(fused, *args), source.is_token))
    return t.recorder.call(function, args, kwargs, must=True)


for _function, _fused, _switches in (
    (FUNCTIONS._native_multi_head_attention, _attention, ("mask", "need_weights")),
    (FUNCTIONS._transformer_encoder_layer_fwd, _encoder_layer, ("mask",)),
):
    handler(_function)(functools.partial(_fast_path, _function, _fused, _switches))
