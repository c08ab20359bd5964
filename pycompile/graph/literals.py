"""Tensors made of numbers that change between calls. torch's own factories would ask for the numbers' values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch

Real: TypeAlias = int | float | torch.SymInt | torch.SymFloat
Data: TypeAlias = "Real | Sequence[Data]"


def from_numbers(data: Data, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """`torch.tensor`. Like it, this rounds a float that is too large for the dtype to infinity."""
    if isinstance(data, Sequence):
        return torch.stack([from_numbers(item, dtype, device) for item in data])
    exact = torch.float64 if dtype.is_floating_point else dtype
    return torch.scalar_tensor(data, dtype=exact, device=device).to(dtype)


def spaced(start: Real, end: Real, steps: int, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """`torch.linspace` of two or more steps. Each half counts from its own end, so that both ends are exact."""
    first, last, gaps = (from_numbers(number, torch.float64, device) for number in (start, end, steps - 1))
    place = torch.arange(steps, device=device)
    step = (last - first) / gaps
    return torch.where(place < steps // 2, first + place * step, last - (gaps - place) * step).to(dtype)
