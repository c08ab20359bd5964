"""Choosing a weight's integers and scales."""

from __future__ import annotations

import torch
from torch import Tensor

from pycompile.quantization.arithmetic import INT4_OFFSET, INT8_LIMIT, LEAST_SCALE, pack

# The search tries these as the multiple of the scale at which a group's largest element lies. Those past 8 clip it.
REACHES = (7.0, 7.3, 7.6, 7.9, 8.2)
CHUNK = 1 << 16  # elements that a thread takes at a time, so that the temporaries stay in its cache


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(1, keepdim=True) / INT8_LIMIT).clamp_min_(LEAST_SCALE)
    return (groups / scales).round_(), scales


def _nearest_int4(multiples: Tensor) -> Tensor:
    return multiples.round_().clamp_(-INT4_OFFSET, INT4_OFFSET - 1)


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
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
    # bfloat16 has float32's range, and its rounding costs nothing, as the integers are chosen after it.
    scales = (best_fit * unit).bfloat16()[:, None]
    return pack(_nearest_int4(groups / scales.float())), scales


def _rows_at_a_time(weight: Tensor) -> int:
    if weight.is_meta:
        return len(weight)
    return max(1, CHUNK * (torch.get_num_threads() if weight.is_cpu else 128) // weight[0].numel())


def column_statistics(weight: Tensor) -> Tensor:
    """Each column's mean absolute deviation, and its mean.

    A head's huge inputs meet columns that are nearly constant. Once those are standardized, and the inputs scaled the
    other way, neither has outliers.
    """
    chunks = weight.split(_rows_at_a_time(weight))
    mean, deviation = weight.new_zeros((2, weight.shape[1]), dtype=torch.float32)
    for rows in chunks:
        mean += rows.float().sum(0) / len(weight)
    for rows in chunks:
        deviation += (rows.float() - mean).abs_().sum(0) / len(weight)
    return torch.stack((deviation.clamp_min(LEAST_SCALE), mean))


def round_weight(weight: Tensor, bits: int, group: int, columns: Tensor | None) -> tuple[Tensor, Tensor]:
    """The integers and scales of a weight whose first dimension is its outputs, and whose last is its inputs."""
    outputs, width = len(weight), weight[0].numel()
    if bits == 4:
        integers, rounding = weight.new_empty((outputs, width // 2), dtype=torch.uint8), _to_int4
    else:
        integers, rounding = weight.new_empty(weight.shape, dtype=torch.int8), _to_int8
    scales = weight.new_empty((outputs, width // group), dtype=torch.bfloat16 if bits == 4 else torch.float32)
    if weight.is_meta:
        return integers, scales
    step = _rows_at_a_time(weight)
    for rows, *targets in zip(weight.split(step), integers.split(step), scales.split(step), strict=True):
        rows = rows.float() if columns is None else (rows.float() - columns[1]) / columns[0]
        for target, values in zip(targets, rounding(rows.reshape(-1, group)), strict=True):
            target.copy_(values.reshape(target.shape))
    return integers, scales
