"""Other spellings of torch's functions whose C++ compiles badly, or asks for concrete sizes, often for the gradient.

Each takes its original's arguments, and gives `NotImplemented` where the original must serve.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pycompile.graph.literals import from_numbers

FLOATS = (torch.float32, torch.float64)


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def moments(
    is_root: bool,
    with_mean: bool,
    /,
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> object:
    """`var`, `std`, `var_mean` and `std_mean`. Like that of `std`, a norm's gradient is zero at zero."""
    if isinstance(dim, bool):  # as in `var(x, False)`
        return moments(is_root, with_mean, input, None, dim, keepdim, correction=correction)
    if input.dtype not in FLOATS or not (_needs_gradient(input) and input.numel()):
        return NotImplemented
    dims = [dim] if isinstance(dim, (int, torch.SymInt)) else list(dim or range(input.ndim))
    mean = input.mean(dims, keepdim=True)
    count, lost = input.numel() // mean.numel(), int(unbiased) if correction is None else correction
    if isinstance(count, int) or count <= math.ceil(lost):
        return NotImplemented
    divisor = from_numbers(count, input.dtype, input.device) - lost
    if is_root:
        spread = torch.linalg.vector_norm(input - mean, dim=dims, keepdim=keepdim) / divisor.sqrt()
    else:
        spread = (input - mean).square().sum(dims, keepdim) / divisor
    return (spread, input.mean(dims, keepdim)) if with_mean else spread


def masked_select(input: Tensor, mask: Tensor) -> object:
    if not (_needs_gradient(input) and mask.dtype == torch.bool and input.ndim):
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


def sgn(input: Tensor) -> object:
    return NotImplemented if input.is_complex() else input.sign()


def kron(input: Tensor, other: Tensor) -> object:
    if input.ndim != other.ndim or not input.ndim:
        return NotImplemented
    blocks, within = (slice(None), None) * input.ndim, (None, slice(None)) * input.ndim
    shape = [a * b for a, b in zip(input.shape, other.shape, strict=True)]
    return (input[blocks] * other[within]).contiguous().view(shape)


def circular_pad(input: Tensor, pad: Sequence[int]) -> object:
    """Eager assigns one slice after another, and each would be a pass over the whole."""
    ends = list(zip(pad[::2], pad[1::2], strict=False))
    if len(pad) not in (2, 4, 6) or input.ndim - len(ends) not in (1, 2) or not input.numel():
        return NotImplemented
    if not all(0 <= amount <= input.shape[-1 - at] for at, pair in enumerate(ends) for amount in pair):
        return NotImplemented
    (before, after), length = ends[0], input.shape[-1]
    for at, (above, below) in enumerate(ends[1:], 2):
        count = input.shape[-at]
        positions = torch.arange(count - above, 2 * count + below, device=input.device)
        input = input.index_select(-at, positions.fmod(count))
    with torch._C._DisableAutocast():  # which has a rule for `cat`
        return torch.cat([input[..., length - before :], input, input[..., :after]], -1).contiguous()


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> object:
    width = n_fft if win_length is None else win_length
    is_usual = input.dtype in FLOATS and input.ndim in (1, 2) and return_complex and 0 < width <= n_fft
    if not is_usual or (window is not None and (window.dtype != input.dtype or window.shape != (width,))):
        return NotImplemented
    if center:
        input = F.pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    window = input.new_ones(width) if window is None else window
    frames = input.unfold(-1, n_fft, n_fft // 4 if hop_length is None else hop_length)
    windowed = frames * F.pad(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    transform = torch.fft.fft if onesided is False else torch.fft.rfft
    return transform(windowed, norm="ortho" if normalized else None).transpose(-1, -2)
