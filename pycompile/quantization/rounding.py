"""Choosing a weight's integers and scales, and the groups that share a scale."""

from __future__ import annotations

import torch
from torch import Tensor

from pycompile.quantization.arithmetic import INT4_OFFSET, INT8_LIMIT, LEAST_SCALE, pack

# The first that divides a row is used. Each group costs a float update of the GEMM's register tile, so they are as
# large as quality allows.
INT4_GROUPS = (32,)
INPUT_GROUPS = (128, 64, 32)

# The search tries these as the multiple of the scale at which a group's largest element lies. Those past 8 clip it.
REACHES = (7.0, 7.5, 8.0, 8.4, 8.8, 9.3)
CHUNK = 1 << 17  # elements that are searched at a time, so that the temporaries stay in the cache


def group_of(width: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if width % size == 0), width)


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(1, keepdim=True) / INT8_LIMIT).clamp_min_(LEAST_SCALE)
    return (rows / scales).round_(), scales


def _nearest_int4(multiples: Tensor) -> Tensor:
    return multiples.round_().clamp_(-INT4_OFFSET, INT4_OFFSET - 1)


def _to_int4(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """For each group, the scale with the least squared error among the least-squares fits to several roundings."""
    groups = rows.view(-1, group).T.clone(memory_format=torch.contiguous_format)  # sums down columns vectorise best
    low, high = groups.amin(0), groups.amax(0)
    # The scale's sign sends the largest element to the negative side, which has one more integer.
    unit = torch.maximum(-low, high).clamp_min_(8 * LEAST_SCALE).copysign_(-low - high)
    groups /= unit
    best_gain, best_fit = torch.zeros_like(unit), torch.ones_like(unit)
    for reach in REACHES:
        integers = _nearest_int4(groups * reach)
        overlap = (integers * groups).sum(0)
        fit = overlap / integers.square_().sum(0).clamp_min_(1)
        gain = fit * overlap  # by which the squared error is less than the group's own square
        best_gain, best_fit = torch.maximum(gain, best_gain), torch.where(gain > best_gain, fit, best_fit)
    scales = (best_fit * unit).bfloat16()
    integers = _nearest_int4(rows.reshape(-1, group) / scales.float()[:, None])
    return pack(integers.view(len(rows), -1)), scales.view(len(rows), -1)


def round_weight(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """The integers and scales of a weight whose first dimension is its outputs, and whose last is its inputs."""
    outputs, width = len(weight), weight[0].numel()
    is_int4 = precision == "int4" and width % 2 == 0
    group = group_of(width, INT4_GROUPS)
    if is_int4 and group in INT4_GROUPS:
        integers = weight.new_empty((outputs, width // 2), dtype=torch.uint8)
        scales = weight.new_empty((outputs, width // group), dtype=torch.bfloat16)
    else:
        integers = weight.new_empty(weight.shape, dtype=torch.int8)
        scales = weight.new_empty((outputs, 1), dtype=torch.float32)
    if weight.is_meta:
        return integers, scales
    step = max(1, (CHUNK if weight.is_cpu else 64 * CHUNK) // width)
    for start in range(0, outputs, step):
        part = slice(start, start + step)
        rows = weight[part].to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(1)
        rounded = _to_int8(rows) if integers.dtype == torch.int8 else _to_int4(rows, group)
        integers.flatten(1)[part], scales[part] = rounded
    return integers, scales
