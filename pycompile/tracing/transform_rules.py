"""The operators that have no batching rule or no forward derivative in torch's C++, written in others that do.

Eager takes these from torch's compiler. Ours are registered above all transforms, under a spare dispatch key that is on
only while capture traces a transform.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

C: Any = torch._C
KEY_NAME = "TESTING_ONLY_GenericWrapper"
index = torch.ops.aten.index.Tensor  # the batching rule of `gather` would fix the batch's size
NONE, MEAN, SUM = range(3)  # ATen's reductions of a loss


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize < 4 else x


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    """Selects by comparison, so that the gradient is elementwise too."""
    dim = min(x.ndim - 1, 1)
    count = x.shape[dim]
    fits = target.dtype == torch.int64 and target.shape == (*x.shape[:dim], *x.shape[dim + 1 :])
    if not (fits and x.is_floating_point() and (weight is None or (weight.shape, weight.dtype) == ((count,), x.dtype))):
        raise RuntimeError("the target or the weights do not fit the input")
    counts = target != ignored
    classes = torch.arange(count, device=x.device)
    label = index(classes, [target.where(target >= 0, count).where(counts, 0)])  # which checks its range
    is_label = classes.view(count, *[1] * (x.ndim - dim - 1)) == label.unsqueeze(dim)
    scale = counts.to(x.dtype) if weight is None else index(weight, [label]).where(counts, 0)
    losses = (-x.where(is_label, 0).sum(dim) * scale).where(counts, 0)
    if reduction == NONE:
        return losses, scale.sum()
    return losses.sum() / scale.sum() if reduction == MEAN else losses.sum(), scale.sum()


def _loss_backward(slope: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a loss whose derivative is a function of the difference between input and target."""

    def backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, *options: float) -> Tensor:
        result = slope(x - target, *options) * gradient
        return result / x.numel() if reduction == MEAN else result

    return backward


def _addr(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    outer = torch.outer(left, right)
    outer = outer if alpha == 1 else outer * alpha
    x = x.expand(outer.shape)
    return outer + torch.zeros_like(x) if beta == 0 else (x if beta == 1 else x * beta) + outer


def _trace(x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise RuntimeError("trace: expected a matrix")
    return x.diagonal().sum()


def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient, y = _widened(gradient), _widened(y)
    return (y * (gradient - (gradient * y).sum(dim, keepdim=True))).to(dtype).contiguous()


def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient, y = _widened(gradient), _widened(y)
    return (gradient - y.exp() * gradient.sum(dim, keepdim=True)).to(dtype).contiguous()


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each side of zero has its own formula, so that the derivatives at zero are right."""
    is_negative = x < 0
    return x.where(is_negative, 0) - x.where(is_negative, -x).exp().log1p(), x.new_empty(0)


def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = _widened(x)
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        tanh = (scale * (wide + 0.044715 * wide * wide * wide)).tanh()
        slope = 0.5 * (1 + tanh) + 0.5 * wide * (1 - tanh * tanh) * scale * (1 + 3 * 0.044715 * wide * wide)
    else:
        slope = 0.5 * (1 + (wide * math.sqrt(0.5)).erf()) + wide * (-0.5 * wide * wide).exp() / math.sqrt(2 * math.pi)
    return (gradient * slope).to(x.dtype)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    affine = [part for part in (weight, bias) if part is not None]
    fits = all(list(part.shape) == shape and part.dtype in (x.dtype, _widened(x).dtype) for part in affine)
    if not (fits and shape and x.is_floating_point() and list(x.shape[-len(shape) :]) == shape):
        raise RuntimeError("the shape, the weight or the bias does not fit the input")
    dims = [*range(-len(shape), 0)]
    wide = _widened(x)
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    rstd = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    result = centred * rstd if weight is None else centred * rstd * weight
    kept = (affine[0] if affine else x).dtype if x.is_cpu else wide.dtype  # the statistics' dtype
    result = result if bias is None else result + bias
    return result.to(x.dtype).contiguous(), mean.detach().to(kept), rstd.detach().to(kept)


def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    rstd: Tensor,
    is_training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Sequence[object]:
    """The saved statistics have no derivatives, so it computes them again."""
    dims = [0, *range(2, x.ndim)]
    along = [x.shape[1], *[1] * (x.ndim - 2)]
    wide, gradient = _widened(x), _widened(gradient)
    centred = wide - (wide.mean(dims, keepdim=True) if is_training else running_mean.view(along))
    variance = (centred * centred).mean(dims, keepdim=True) if is_training else _widened(running_var).view(along)
    rstd = (variance + eps).rsqrt()
    normalized = centred * rstd
    scaled = gradient if weight is None else gradient * weight.view(along)
    if is_training:
        scaled = scaled - scaled.mean(dims, keepdim=True) - normalized * (scaled * normalized).mean(dims, keepdim=True)
    affine = [
        terms.sum(dims).to((x if weight is None else weight).dtype) for terms in (gradient * normalized, gradient)
    ]
    results = (scaled * rstd).to(x.dtype), *affine
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, mask, strict=True))


RULES: dict[str, Callable[..., object]] = {
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    "mse_loss_backward": _loss_backward(lambda error: 2 * error),
    "huber_loss_backward": _loss_backward(lambda error, delta: error.clamp(-delta, delta)),
    "smooth_l1_loss_backward": _loss_backward(
        lambda error, beta: (error / beta).clamp(-1, 1) if beta else error.sign()
    ),
    "addr": _addr,
    "trace": _trace,
    "log_sigmoid_forward": _log_sigmoid,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    # torch's batching rules for these would fix the batch's size.
    "gelu_backward": _gelu_backward,
    "native_layer_norm": _layer_norm,
}


def _without_autocast(rule: Callable[..., object], *args: object, **kwargs: object) -> object:
    with C._DisableAutocast():
        return rule(*args, **kwargs)


@functools.cache
def _libraries() -> tuple[torch.library.Library, ...]:
    """They hold the registrations, which programs without transforms need not pay for."""
    every_operator, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_operator.fallback(torch.library.fallthrough_kernel, KEY_NAME)
    for name, rule in RULES.items():
        aten.impl(name, functools.partial(_without_autocast, rule), KEY_NAME)
    return every_operator, aten


@contextlib.contextmanager
def transform_rules() -> Iterator[None]:
    _libraries()
    with C._IncludeDispatchKeyGuard(C._parse_dispatch_key(KEY_NAME)):
        yield
