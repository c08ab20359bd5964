"""torch functions whose own way down to ATen does not suit stand-ins. Each is recorded in another form."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from pycompile.capture.models import Forward, model
from pycompile.graph import leaves
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

if TYPE_CHECKING:
    from pycompile.capture.trace import Trace

# By mode and number of dimensions.
RESAMPLERS = {
    **{("nearest", rank): getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)},
    ("linear", 1): aten.upsample_linear1d.default,
    ("bilinear", 2): aten.upsample_bilinear2d.default,
    ("bicubic", 2): aten.upsample_bicubic2d.default,
    ("trilinear", 3): aten.upsample_trilinear3d.default,
}


def _max_pool1d(function: Any, t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Without gradients, eager has a CPU kernel whose result is contiguous. Stand-ins are not given that route."""
    result = t.recorder.call(function, args, kwargs, must=True)
    is_direct = type(result) is StandIn and result.is_cpu and not result.requires_grad
    return t.call(torch.Tensor.contiguous, result) if is_direct else result


for _function in (torch.max_pool1d, F.max_pool1d):
    model(_function)(functools.partial(_max_pool1d, _function))


def _each(value: Any, rank: int) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value] * rank


def _resampling(
    input: Any,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: Any,
    recompute_scale_factor: Any,
    antialias: bool,
) -> tuple[Any, list[Any]] | None:
    """The operator and its arguments, if there are symbolic sizes and nothing unusual."""
    if type(input) is not StandIn or not any(type(n) is torch.SymInt for n in leaves((input.shape, size))):
        return None
    rank = input.ndim - 2
    scales, sizes, operator = _each(scale_factor, rank), _each(size, rank), RESAMPLERS.get((mode, rank))
    is_usual = not (antialias or recompute_scale_factor or (mode == "nearest" and align_corners is not None))
    if not (operator and is_usual and len(scales) == len(sizes) == rank and (size is None) != (scale_factor is None)):
        return None
    if size is None:
        if not all(type(scale) in (int, float) and scale % 1 == 0 for scale in scales):
            return None
        sizes, scales = (
            [n * int(scale) for n, scale in zip(input.shape[2:], scales, strict=True)],
            [*map(float, scales)],
        )
    return operator, [input, sizes, *[bool(align_corners)] * (mode != "nearest"), *scales]


@model(F.interpolate)
def interpolate(t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """ATen's front for these operators takes only concrete sizes."""
    call = inspect.signature(F.interpolate).bind_partial(*args, **kwargs)
    call.apply_defaults()
    given = t.recorder.arguments(call.arguments)
    found = given and "input" in given and _resampling(**given)
    return t.recorder.call(*found, {}) if found else t.recorder.call(F.interpolate, args, kwargs, must=True)


# The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, in calls that fuse. Masks, which these
# treat in ways of their own, are left to them.


def _attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> Any:
    weight, bias, out_weight, out_bias = rest[:4]
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = [F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts]
    return F.linear(
        F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2), out_weight, out_bias
    ), None


def _encoder_layer(x: Any, *rest: Any) -> Any:
    (width, heads), (uses_gelu, norm_first, eps) = rest[:2], rest[6:9]

    def attend(y: Any) -> Any:
        return _attention(y, y, y, width, heads, *rest[2:6])[0]

    def feed_forward(y: Any) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *rest[13:15])), *rest[15:17])

    for block, (weight, bias) in ((attend, rest[9:11]), (feed_forward, rest[11:13])):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x.contiguous()


def _fast_path(function: Any, slow: Any, switches: Sequence[int], t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """`switches` are the places of the arguments that must be None or False."""
    is_plain = not kwargs and len(args) > max(switches) and type(t.force(args[0])) is StandIn
    if is_plain and all(t.type_of(args[at]) in (type(None), bool) and not t.force(args[at]) for at in switches):
        return Forward(slow, args)
    return t.recorder.call(function, args, kwargs, must=True)


for _fast, _slow, _switches in (
    (torch._native_multi_head_attention, _attention, (9, 10)),
    (torch._transformer_encoder_layer_fwd, _encoder_layer, (18,)),
):
    model(_fast)(functools.partial(_fast_path, _fast, _slow, _switches))
