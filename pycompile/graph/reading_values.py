"""Other spellings of torch's functions whose C++ reads the values of tensors, which stand-ins do not have.

Each takes its original's arguments. A comparison gives its bool as a tensor. The others give `NotImplemented` where the
original must serve, or else a tuple: the result; then None, or a Boolean that is false where eager would raise or warn;
then any further tensor whose sizes depend on data, since a recorded call must show all of those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pycompile.graph.literals import from_numbers
from pycompile.graph.spellings import FLOATS

COUNTS = (torch.int32, torch.int64)
LEAST_ENVELOPE = 1e-11  # below which `istft` refuses its window


def equal(input: Tensor, other: Tensor) -> object:
    return (input == other).all()


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> object:
    input, other = input.detach(), other.detach()
    is_changing = torch.SymFloat in (type(rtol), type(atol))  # which `isclose` would make a constant
    if not (is_changing and input.dtype == other.dtype and input.is_floating_point() and type(equal_nan) is bool):
        return torch.isclose(input, other, rtol, atol, equal_nan).all()
    distance = (input - other).abs()
    close = (input == other) | (distance.isfinite() & (distance <= (other * rtol).abs() + atol))
    return (close | (input.isnan() & other.isnan()) if equal_nan else close).all()


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> object:
    if input.dtype not in FLOATS or input.ndim not in (1, 2) or not isinstance(correction, (int, torch.SymInt)):
        return NotImplemented
    rows, count = input if input.ndim == 2 else input[None], input.shape[-1]
    if fweights is None and aweights is None:
        if count <= correction or not count:
            return NotImplemented
        centered = rows - rows.mean(1, keepdim=True)
        freedom = from_numbers(count - correction, input.dtype, input.device)
        return (centered @ centered.T / freedom).squeeze(), None
    given = [(x, dtypes) for x, dtypes in ((fweights, COUNTS), (aweights, (input.dtype,))) if x is not None]
    if count < 2 or not all(
        x.shape == (count,) and x.dtype in dtypes and x.device == input.device for x, dtypes in given
    ):
        return NotImplemented
    weights = given[0][0] if len(given) == 1 else given[0][0] * given[1][0]
    total = weights.sum()
    centered = rows - ((rows * weights).sum(1) / total)[:, None]
    lost = correction if aweights is None or not correction else correction * (weights * aweights).sum() / total
    freedom = total - lost
    is_usual = (total != 0) & ~(freedom <= 0)
    for x, _ in given:
        is_usual = is_usual & (x >= 0).all()
    return (centered @ (centered * weights).T / freedom).squeeze(), is_usual


def corrcoef(input: Tensor) -> object:
    if not isinstance(found := cov(input), tuple):
        return NotImplemented
    covariance = found[0]
    if not covariance.ndim:
        return covariance / covariance, None
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1), None


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> object:
    width = n_fft if win_length is None else win_length
    hop = n_fft // 4 if hop_length is None else hop_length
    dtype = input.dtype.to_real()
    if not (input.is_complex() and dtype in FLOATS and input.ndim in (2, 3) and input.numel() and 0 < hop <= width):
        return NotImplemented
    bins, count = input.shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    if (return_complex and onesided) or width > n_fft or bins != (n_fft // 2 + 1 if onesided else n_fft):
        return NotImplemented
    window = input.new_ones(width, dtype=dtype) if window is None else window
    span, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0
    end = span - start if length is None else start + length
    if window.dtype != dtype and not (return_complex and window.dtype == input.dtype):
        return NotImplemented
    if window.shape != (width,) or window.device != input.device or not start < end <= span:
        return NotImplemented

    def overlap_add(frames: Tensor) -> Tensor:
        leading = frames.shape[:-2]
        signal: Tensor = torch.ops.aten.unfold_backward.default(frames, [*leading, span], len(leading), n_fft, hop)
        return signal[..., start:end]

    window = F.pad(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(input.mT, n_fft, norm="ortho" if normalized else None)
    envelope = overlap_add(window.square().expand(count, n_fft))
    return overlap_add(frames * window) / envelope, ~(envelope.detach().abs().amin() < LEAST_ENVELOPE)


def _lengths(lengths: Tensor | Sequence[int]) -> Tensor | None:
    if isinstance(lengths, Tensor):
        return lengths if lengths.is_cpu and lengths.dtype in COUNTS and lengths.ndim < 2 else None
    kinds = set(map(type, lengths)) if isinstance(lengths, Sequence) else set()
    if kinds == {int}:
        return torch.tensor(lengths, device="cpu")
    return from_numbers(lengths, torch.int64, torch.device("cpu")) if {int} | kinds == {int, torch.SymInt} else None


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> object:
    """The lengths are always tensors, so that new ones need no new graph."""
    if not (log_probs.is_cpu and targets.is_cpu and log_probs.ndim in (2, 3)) or reduction not in (
        "none",
        "mean",
        "sum",
    ):
        return NotImplemented
    steps, labels = _lengths(input_lengths), _lengths(target_lengths)
    if steps is None or labels is None or isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor):
        return NotImplemented
    if torch.is_autocast_enabled("cpu") and log_probs.dtype in (torch.float16, torch.bfloat16):
        log_probs = log_probs.float()
    batch = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    losses, table = torch.ops.aten._ctc_loss.Tensor(batch, targets, steps, labels, blank, zero_infinity)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses[0], None, table
    return losses.sum() if reduction == "sum" else (losses / labels.clamp(min=1)).mean(), None, table
