"""Choosing a weight's integers and scales."""

from __future__ import annotations

import torch
from torch import Tensor

from pycompile.quantization.arithmetic import INT4_OFFSET, INT8_LIMIT, LEAST_SCALE, pack

# The search tries these as the multiple of the scale at which a group's largest element lies. Those past 8 clip it.
REACHES = (7.0, 7.5, 8.0, 8.4, 8.8, 9.3)
CHUNK = 1 << 16  # elements that a thread takes at a time, so that the temporaries stay in its cache


def _to_int8(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    spare = 1 + torch.finfo(dtype).eps  # so that a scale which is rounded down does not clip
    scales = (groups.abs().amax(1, keepdim=True) * (spare / INT8_LIMIT)).clamp_min_(LEAST_SCALE).to(dtype)
    return (groups / scales.float()).round_(), scales


def _nearest_int4(multiples: Tensor) -> Tensor:
    return multiples.round_().clamp_(-INT4_OFFSET, INT4_OFFSET - 1)


def _to_int4(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For each group, the best of the scales that weighted least squares fits to several roundings."""
    x = groups.T.clone(memory_format=torch.contiguous_format)  # sums down columns vectorise best
    low, high = x.amin(0), x.amax(0)
    # The scale's sign sends the largest element to the negative side, which has one more integer.
    unit = torch.maximum(-low, high).clamp_min_(16 * LEAST_SCALE).copysign_(-low - high)
    x /= unit
    # Large weights matter more than their share of the squared error: clipping by that alone gains nothing.
    importance = x.square()
    importance += importance.mean(0)
    weighted = importance * x
    best_gain, best_fit = torch.zeros_like(unit), torch.ones_like(unit)
    for reach in REACHES:
        integers = _nearest_int4(x * reach)
        overlap = (integers * weighted).sum(0)
        fit = overlap / integers.square_().mul_(importance).sum(0).clamp_min_(LEAST_SCALE)
        gain = fit * overlap  # by which the error is less than that of all zeros
        best_gain, best_fit = torch.maximum(gain, best_gain), torch.where(gain > best_gain, fit, best_fit)
    scales = (best_fit * unit).to(dtype)[:, None]
    return pack(_nearest_int4(groups / scales.float())), scales


def round_weight(weight: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """The integers and scales of a weight whose first dimension is its outputs, and whose last is its inputs."""
    outputs, width = len(weight), weight[0].numel()
    if bits == 4:
        integers, rounding = weight.new_empty((outputs, width // 2), dtype=torch.uint8), _to_int4
    else:
        integers, rounding = weight.new_empty(weight.shape, dtype=torch.int8), _to_int8
    # bfloat16 has float32's range, and its rounding costs nothing, as the integers are chosen after it.
    dtype = torch.float32 if bits == 8 and group == width else torch.bfloat16
    scales = weight.new_empty((outputs, width // group), dtype=dtype)
    if weight.is_meta:
        return integers, scales
    step = max(1, CHUNK * (torch.get_num_threads() if weight.is_cpu else 128) // width)
    for rows, *targets in zip(weight.split(step), integers.split(step), scales.split(step), strict=True):
        for target, values in zip(targets, rounding(rows.float().reshape(-1, group), dtype), strict=True):
            target.copy_(values.reshape(target.shape))
    return integers, scales
