"""Other spellings of torch's functions whose C++ compiles badly, or asks for concrete sizes, often for the gradient.

Each takes its original's arguments, and gives `NotImplemented` where the original must serve.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pycompile.graph.literals import from_numbers
from pycompile.symbolic.expr import hint
from pycompile.symbolic.node import from_torch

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


def block_diag(*tensors: Tensor) -> object:
    if len({(x.dtype, x.device) for x in tensors}) > 1 or any(x.ndim > 2 for x in tensors):
        return NotImplemented
    blocks = [x[(None,) * (2 - x.ndim)] for x in tensors]
    *starts, width = itertools.accumulate((x.shape[1] for x in blocks), initial=0)
    with torch._C._DisableAutocast():  # which has a rule for `cat`
        return torch.cat([F.pad(x, (at, width - at - x.shape[1])) for x, at in zip(blocks, starts, strict=True)])


def matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> object:
    """The norms that are the largest or smallest sum of a column or a row."""
    power = 2 if isinstance(ord, str) else abs(float(ord))
    if power not in (1, math.inf) or input.dtype not in FLOATS or not input.numel():
        return NotImplemented
    if len(dim) != 2 or not all(-input.ndim <= at < input.ndim for at in dim) or (dim[0] - dim[1]) % input.ndim == 0:
        return NotImplemented
    summed, compared = (int(at) % input.ndim for at in (dim if power == 1 else dim[::-1]))
    sums = torch.linalg.vector_norm(input, 1, summed, keepdim)
    return (torch.amax if float(ord) > 0 else torch.amin)(sums, compared - (summed < compared and not keepdim), keepdim)


def multi_dot(tensors: Sequence[Tensor]) -> object:
    """The order of the products is the cheapest for the example's sizes."""
    if len(tensors) < 3 or len({(x.dtype, x.device) for x in tensors}) > 1 or any(x.ndim != 2 for x in tensors):
        return NotImplemented
    sizes = [hint(from_torch(n)) for n in (tensors[0].shape[0], *[x.shape[1] for x in tensors])]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of the product of these tensors, and where it is split."""
        costs = (
            (cheapest(start, at)[0] + cheapest(at, end)[0] + sizes[start] * sizes[at] * sizes[end], at)
            for at in range(start + 1, end)
        )
        return min(costs, default=(0, start))

    def product(start: int, end: int) -> Tensor:
        at = cheapest(start, end)[1]
        return tensors[start] if at == start else torch.mm(product(start, at), product(at, end))

    return NotImplemented if torch._C._is_any_autocast_enabled() else product(0, len(tensors))


def gradient(
    input: Tensor,
    *,
    spacing: float | Sequence[float] | None = None,
    dim: int | Sequence[int] | None = None,
    edge_order: int = 1,
) -> object:
    dims = range(input.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    steps = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    if input.dtype not in FLOATS or edge_order not in (1, 2) or any(isinstance(step, Tensor) for step in steps):
        return NotImplemented
    axes = [int(at) % input.ndim for at in dims if -input.ndim <= at < input.ndim]
    if not len(set(axes)) == len(dims) == len(steps) or not all(input.shape[at] > edge_order for at in axes):
        return NotImplemented

    def along(axis: int, step: float) -> Tensor:
        count = input.shape[axis]
        first = [input.narrow(axis, at, 1) for at in range(edge_order + 1)]
        last = [input.narrow(axis, count - 1 - at, 1) for at in range(edge_order + 1)]
        inner = (input.narrow(axis, 2, count - 2) - input.narrow(axis, 0, count - 2)) / step / 2
        if edge_order == 1:
            return torch.cat([(first[1] - first[0]) / step, inner, (last[0] - last[1]) / step], axis)
        before = -1.5 * first[0] + 2 * first[1] - 0.5 * first[2]
        return torch.cat([before / step, inner, (0.5 * last[2] - 2 * last[1] + 1.5 * last[0]) / step], axis)

    return tuple(map(along, axes, steps))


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


def max_pool1d(
    input: Tensor,
    kernel_size: int | list[int],
    stride: int | list[int] | None = None,
    padding: int | list[int] = 0,
    dilation: int | list[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> object:
    if return_indices or not input.numel():
        return NotImplemented
    steps = () if stride is None else stride
    return torch.max_pool1d_with_indices(input, kernel_size, steps, padding, dilation, ceil_mode)[0]
