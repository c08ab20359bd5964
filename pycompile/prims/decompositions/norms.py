"""Layer, batch and group normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.helpers import (
    along,
    aten,
    average,
    count,
    filled,
    is_float,
    keep_dims,
    reduce,
    rsqrt,
)
from pycompile.prims.registry import contiguous, decomposes, format_of
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import equal, less, same_shape

Optional = Value | None


def _statistics_dtype(x: Value, shape: Sequence[Size], *parameters: Optional) -> torch.dtype:
    """Checks the parameters. A 16-bit input may have float32 ones, and then its statistics are float32 too."""
    present = [parameter for parameter in parameters if parameter is not None]
    dtype = present[0].dtype if present else x.dtype
    require(is_float(x) and less(0, x.meta.numel) and dtype in (x.dtype, x.widened().dtype))
    require(all(parameter.dtype == dtype and same_shape(parameter.shape, shape) for parameter in present))
    return dtype


def _kept_dtype(x: Value, dtype: torch.dtype) -> torch.dtype:
    """Of the statistics that a backward gets. On a GPU they are never 16-bit."""
    return dtype if x.device.type == "cpu" else x.widened().dtype


def _moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    mean = average(x, dims, False)
    deviation = x - keep_dims(mean, dims)
    return mean, average(deviation * deviation, dims, False)


def _affine(x: Value, weight: Optional, bias: Optional) -> Value:
    x = x if weight is None else x * weight.widened()
    return x if bias is None else x + bias.widened()


def _input_gradient(grad: Value, normalised: Value, rstd: Value, dims: Sequence[int]) -> Value:
    return (grad - average(grad, dims) - normalised * average(grad * normalised, dims)) * rstd


def _wanted(mask: Sequence[bool], gradients: Sequence[Value], dtypes: Sequence[torch.dtype]) -> tuple[Optional, ...]:
    return tuple(
        grad.to(dtype) if wanted else None for wanted, grad, dtype in zip(mask, gradients, dtypes, strict=True)
    )


@decomposes(aten.native_layer_norm)
def layer_norm(x: Value, shape: Sequence[Size], weight: Optional, bias: Optional, eps: float) -> tuple[Value, ...]:
    require(0 < len(shape) <= x.ndim and same_shape(x.shape[-len(shape) :], shape))
    dtype, dims = _statistics_dtype(x, shape, weight, bias), range(x.ndim - len(shape), x.ndim)
    mean, variance = _moments(x.widened(), dims)
    mean, rstd = keep_dims(mean, dims), keep_dims(rsqrt(variance + eps), dims)
    return _affine((x.widened() - mean) * rstd, weight, bias).to(x.dtype), *[
        y.to(_kept_dtype(x, dtype)) for y in (mean, rstd)
    ]


@decomposes(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[Size], mean: Value, rstd: Value, weight: Optional, bias: Optional, mask: Any
) -> tuple[Optional, ...]:
    dtype, rows = _statistics_dtype(x, shape, weight, bias), x.ndim - len(shape)
    grad, normalised = grad.widened(), (x.widened() - mean.widened()) * rstd.widened()
    gradients = [
        _input_gradient(_affine(grad, weight, None), normalised, rstd.widened(), range(rows, x.ndim)),
        reduce(ops.sum, grad * normalised, range(rows), False),
        reduce(ops.sum, grad, range(rows), False),
    ]
    return _wanted(mask, gradients, [x.dtype, dtype, dtype])


@decomposes(aten._fused_rms_norm)
def rms_norm(x: Value, shape: Sequence[Size], weight: Optional, eps: float | None) -> tuple[Value, Value]:
    """Only GPUs get here. On the CPU, ATen takes it apart itself."""
    require(0 < len(shape) <= x.ndim and same_shape(x.shape[-len(shape) :], shape))
    require(_statistics_dtype(x, shape, weight) == x.dtype)
    wide = x.widened()
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = rsqrt(average(wide * wide, range(x.ndim - len(shape), x.ndim)) + eps)
    return _affine(wide * rstd, weight, None).to(x.dtype), rstd


@decomposes(aten._fused_rms_norm_backward)
def rms_norm_backward(
    grad: Value, x: Value, shape: Sequence[Size], rstd: Value, weight: Optional, mask: Sequence[bool]
) -> tuple[Optional, ...]:
    rows, normalised, scaled = x.ndim - len(shape), x.widened() * rstd, _affine(grad.widened(), weight, None)
    gradients = [
        (scaled - normalised * average(scaled * normalised, range(rows, x.ndim))) * rstd,
        reduce(ops.sum, grad.widened() * normalised, range(rows), False),
    ]
    return _wanted(mask, gradients, [x.dtype] * 2)


def _per_channel(vector: Value, x: Value) -> Value:
    return along(vector.widened(), 1, x.ndim)


@decomposes(aten._native_batch_norm_legit_functional, layout=format_of("input"))
def batch_norm_and_statistics(
    x: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Optional, ...]:
    require(x.ndim >= 2 and (running_mean is None) == (running_var is None))
    dtype, dims = _statistics_dtype(x, x.shape[1:2], weight, bias, running_mean, running_var), (0, *range(2, x.ndim))
    if not training:
        if running_mean is None or running_var is None:
            raise AssertionError("eager checks that evaluation has running statistics")
        rstd = rsqrt(running_var.widened() + eps)
        scale = _affine(rstd, weight, None)
        shift = _affine(-running_mean.widened() * scale, None, bias)
        kept = [filled(x, 0, (0,)).to(dtype)] * 2 if x.device.type == "cpu" else [running_mean.widened(), rstd]
        result = x.widened() * _per_channel(scale, x) + _per_channel(shift, x)
        return result.to(x.dtype), *kept, running_mean, running_var
    mean, variance = _moments(x.widened(), dims)
    rstd = rsqrt(variance + eps)
    result = (x.widened() - _per_channel(mean, x)) * _per_channel(_affine(rstd, weight, None), x)
    result = result if bias is None else result + _per_channel(bias, x)
    unbiased = variance * count(x, dims) / (count(x, dims) - 1)
    running = [
        old and (old.widened() * (1 - momentum) + new * momentum).to(dtype)
        for old, new in ((running_mean, mean), (running_var, unbiased))
    ]
    return result.to(x.dtype), *[y.to(_kept_dtype(x, dtype)) for y in (mean, rstd)], *running


decomposes(aten.native_batch_norm, layout=format_of("input"))(lambda *args: batch_norm_and_statistics(*args)[:3])


@decomposes(aten.native_batch_norm_backward, layout=format_of("input"))
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Optional,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> tuple[Optional, ...]:
    dtype, dims = _statistics_dtype(x, x.shape[1:2], weight), (0, *range(2, x.ndim))
    mean, rstd = (mean, rstd.widened()) if training else (running_mean, rsqrt(running_var.widened() + eps))
    grad, deviation = grad.widened(), x.widened() - _per_channel(mean, x)
    grad_bias, grad_weight = ops.sum(grad, dims), ops.sum(grad * deviation, dims) * rstd
    if training:
        share = count(x, dims)
        grad = grad - _per_channel(grad_bias / share, x) - deviation * _per_channel(grad_weight * rstd / share, x)
    grad_input = grad * _per_channel(_affine(rstd, weight, None), x)
    return _wanted(mask, [grad_input, grad_weight, grad_bias], [x.dtype, dtype, dtype])


def _group_norm_layout(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    """Only the CPU has kernels for channels last."""
    return (format_of("input") if result.device.type == "cpu" else contiguous)(result, arguments)


def _grouped(x: Value, groups: int) -> Value:
    return ops.reshape(x.widened(), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@decomposes(aten.native_group_norm, layout=_group_norm_layout)
def group_norm(
    x: Value, weight: Optional, bias: Optional, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> tuple[Value, ...]:
    require(equal(x.meta.numel, batch * channels * area))
    dtype, dims = _statistics_dtype(x, (channels,), weight, bias), range(2, x.ndim + 1)
    grouped = _grouped(x, groups)
    mean, variance = _moments(grouped, dims)
    rstd = rsqrt(variance + eps)
    normalised = ops.reshape((grouped - keep_dims(mean, dims)) * keep_dims(rstd, dims), x.shape)
    result = _affine(normalised, weight and _per_channel(weight, x), bias and _per_channel(bias, x))
    return result.to(x.dtype), mean.to(dtype), rstd.to(dtype)


@decomposes(aten.native_group_norm_backward, layout=_group_norm_layout)
def group_norm_backward(
    grad: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Optional,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    mask: Sequence[bool],
) -> tuple[Optional, ...]:
    dtype, dims, others = _statistics_dtype(x, (channels,), weight), range(2, x.ndim + 1), (0, *range(2, x.ndim))
    grad, rstd = grad.widened(), keep_dims(rstd.widened(), dims)
    normalised = (_grouped(x, groups) - keep_dims(mean.widened(), dims)) * rstd
    weighted = _grouped(_affine(grad, weight and _per_channel(weight, x), None), groups)
    gradients = [
        ops.reshape(_input_gradient(weighted, normalised, rstd, dims), x.shape),
        ops.sum(grad * ops.reshape(normalised, x.shape), others),
        ops.sum(grad, others),
    ]
    return _wanted(mask, gradients, [x.dtype, dtype, dtype])
