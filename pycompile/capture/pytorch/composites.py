"""torch functions whose own way down to ATen does not suit stand-ins. Each is recorded in another form."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import TailCall, handler
from pycompile.errors import Unsupported
from pycompile.graph import leaves, leaves_of, spellings
from pycompile.graph.attention import with_dense_mask
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
ATTENTION_OPTIONS = {"scale": None, "enable_gqa": False}
SCALE_UNITS = 64  # a scale that is a multiple of its reciprocal multiplies sizes without rounding
MAX_SCALE = 2**20
# By mode and number of dimensions.
RESAMPLERS = {
    **{("nearest", rank): getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)},
    **{("nearest-exact", rank): getattr(aten, f"_upsample_nearest_exact{rank}d").default for rank in (1, 2, 3)},
    ("linear", 1): aten.upsample_linear1d.default,
    ("bilinear", 2): aten.upsample_bilinear2d.default,
    ("bicubic", 2): aten.upsample_bicubic2d.default,
    ("trilinear", 3): aten.upsample_trilinear3d.default,
}


def _max_pool1d(function: Any, t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Records `max_pool1d` with eager's strides: without gradients, its CPU kernel gives a contiguous result."""
    result = _respelled(function, spellings.max_pool1d, (), t, *args, **kwargs)
    if type(result) is not StandIn or not result.is_cpu or result.requires_grad:
        return result
    if not result.is_floating_point():
        raise Unsupported("max_pool1d is given integers", "Convert them to floats.")
    return t.call(torch.Tensor.contiguous, result)


for _function in (torch.max_pool1d, F.max_pool1d):
    handler(_function)(functools.partial(_max_pool1d, _function))


def _each(value: Any, rank: int) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value] * rank


def _scaled(t: Trace, size: int, scale: float) -> object:
    """The size times the scale, rounded down. Unless that product is exact, the guards compute it."""
    if scale * SCALE_UNITS % 1 == 0:
        return size * int(scale * SCALE_UNITS) // SCALE_UNITS
    return t.call(math.floor, t.call(operator.mul, size, scale))


def _resampling(
    t: Trace,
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
    scales = _each(scale_factor, rank)
    sizes = _each(size, rank)
    resampler = RESAMPLERS.get((mode, rank))
    is_usual = not (antialias or ("nearest" in mode and align_corners is not None))
    if not (resampler and is_usual and len(scales) == len(sizes) == rank and (size is None) != (scale_factor is None)):
        return None
    if size is None:
        if not all(type(scale) in (int, float) and 0 < scale < MAX_SCALE for scale in scales):
            return None
        sizes = [_scaled(t, n, scale) for n, scale in zip(input.shape[2:], scales, strict=True)]
        scales = [None if recompute_scale_factor else float(scale) for scale in scales]
    elif recompute_scale_factor:
        return None
    if "nearest" in mode:
        return resampler, [input, sizes, *scales]
    return resampler, [input, sizes, bool(align_corners), *scales]


def _interpolate(function: Callable[..., object], t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    """Records `interpolate` on symbolic sizes as the ATen operator itself, since its wrapper refuses those."""
    call = inspect.signature(function).bind_partial(*args, **kwargs)
    call.apply_defaults()
    given = t.recorder.arguments({name: t.realize(value) for name, value in call.arguments.items()})
    found = given and "input" in given and t.recorder.may_record(function) and _resampling(t, **given)
    return t.recorder.call(*found, {}) if found else t.recorder.call(function, args, kwargs, must=True)


handler(F.interpolate)(functools.partial(_interpolate, F.interpolate))


def _rms_norm(
    function: Callable[..., object], t: Trace, /, input: object, normalized_shape: object, *args: Any, **kwargs: Any
) -> Any:
    """Records `rms_norm` on a GPU with a constant shape. There, ATen reads the bits of a symbolic size as a number."""
    input = t.heap.realize(input)
    if type(input) is StandIn and not input.is_cpu:
        normalized_shape = t.as_constant(normalized_shape)
    return t.recorder.call(function, (input, normalized_shape, *args), kwargs, must=True)


for _norm in (torch.rms_norm, F.rms_norm):
    handler(_norm)(functools.partial(_rms_norm, _norm))


def _respelled(
    function: Callable[..., object],
    spelling: Callable[..., object],
    fixed: Sequence[object],
    t: Trace,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Records another spelling of a call on symbolic sizes. `fixed` are its first arguments."""
    tensors = leaves_of(StandIn, t.recorder.arguments({"args": tuple(args)}))
    is_symbolic = any(torch.SymInt in map(type, tensor.shape) for tensor in tensors)
    if is_symbolic and t.recorder.may_record(function):
        try:
            inspect.signature(spelling).bind(*fixed, *args, **kwargs)
        except TypeError:
            return t.recorder.call(function, args, kwargs, must=True)
        if (result := t.recorder.call(spelling, (*fixed, *args), kwargs, must=True)) is not NotImplemented:
            return result
    return t.recorder.call(function, args, kwargs, must=True)


SPELLINGS: dict[str, tuple[Callable[..., object], tuple[object, ...]]] = {
    **{
        name: (getattr(spellings, name), ())
        for name in ("masked_select", "sgn", "kron", "stft", "gradient", "block_diag")
    },
    **{name: (spellings.moments, ("std" in name, "mean" in name)) for name in ("var", "std", "var_mean", "std_mean")},
}
for _name, _spelling in SPELLINGS.items():
    for _original in (getattr(owner, _name) for owner in (torch, torch.Tensor) if hasattr(owner, _name)):
        handler(_original)(functools.partial(_respelled, _original, *_spelling))
for _name in ("matrix_norm", "multi_dot"):
    _original = getattr(torch.linalg, _name)
    handler(_original)(functools.partial(_respelled, _original, getattr(spellings, _name), ()))


@handler(F.scaled_dot_product_attention)
def attention(t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records attention so that the strides of its mask do not keep it from a GPU's fused kernels."""
    given = dict(zip(ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
    query, key, value, mask = tensors = [t.realize(given.get(name)) for name in ATTENTION_ARGUMENTS[:4]]
    is_on_gpu = all(type(x) is StandIn and x.is_cuda and x.ndim for x in tensors)
    is_well_formed = len(given.keys() & {*ATTENTION_ARGUMENTS, *ATTENTION_OPTIONS}) == len(args) + len(kwargs)
    is_plain = is_on_gpu and is_well_formed and not t.recorder.transforms.cover(tensors)
    if is_plain and mask.stride(-1) != 1 and t.as_constant(given.get("is_causal", False)) is False:
        options = {name: given.get(name, default) for name, default in ATTENTION_OPTIONS.items()}
        operands = query, key, value, mask, given.get("dropout_p", 0.0)
        if (result := t.recorder.call(with_dense_mask, operands, options, must=True)) is not NotImplemented:
            return result
    return t.recorder.call(F.scaled_dot_product_attention, args, kwargs, must=True)


@handler(F.pad)
def pad(t: Trace, /, input: object, pad: object, mode: object = "constant", value: object = None) -> object:
    """Records circular padding as one concatenation."""
    is_circular = t.as_constant(mode) == "circular" and t.realize(value) is None and t.recorder.may_record(F.pad)
    result = t.recorder.call(spellings.circular_pad, (input, pad), {}, must=True) if is_circular else NotImplemented
    if result is not NotImplemented:
        return result
    return t.recorder.call(F.pad, (input, pad, mode, value), {}, must=True)


@handler(torch.Tensor.new)
def new(t: Trace, tensor: object, /, *args: object, **kwargs: object) -> object:
    """Records `Tensor.new`, to which a `torch.Size` is a shape and a tuple is data. A graph holds both as tuples."""
    if len(args) == 1 and t.type_of(args[0]) is torch.Size:
        return TailCall(torch._C.TensorBase.new_empty, (tensor, *args), kwargs)
    return t.recorder.call(torch._C.TensorBase.new, (tensor, *args), kwargs)


@handler(torch._C._nn.one_hot)
def one_hot(t: Trace, tensor: object, num_classes: object = -1) -> object:
    """Records `one_hot`, and a lookup of each class that fails where eager does. ATen skips that for stand-ins."""
    record = functools.partial(t.recorder.call, must=True)
    result = record(torch._C._nn.one_hot, (tensor, num_classes), {})
    valid = record(torch.arange, (result.shape[-1],), {"device": result.device})
    record(torch.gather, (valid, 0, record(torch.flatten, (tensor,), {})), {})
    return result


def _unsafe_split(safe: Callable[..., object], t: Trace, /, tensor: object, *args: object, **kwargs: object) -> object:
    """Records an unsafe split as `narrow` calls. Its pieces are views that may be written, which its schema hides."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    lengths = [piece.shape[t.as_constant(dim)] for piece in t.call(safe, tensor, *args, **kwargs)]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(t.call(torch.narrow, tensor, dim, *span) for span in zip(starts, lengths, strict=False))


for _name in ("chunk", "split", "split_with_sizes"):
    _spellings = [getattr(owner, f"unsafe_{_name}") for owner in (torch, torch.Tensor)]
    handler(*_spellings)(functools.partial(_unsafe_split, getattr(aten, _name)))


@handler(aten._unsafe_view, aten._unsafe_view.default)
def unsafe_view(t: Trace, /, *args: object, **kwargs: object) -> object:
    """Records `_unsafe_view` as `view`. Its result is a view, which its schema hides."""
    return TailCall(aten.view.default, args, kwargs)
