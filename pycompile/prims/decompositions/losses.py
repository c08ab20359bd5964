"""Losses and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.activations import log_sigmoid, sigmoid
from pycompile.prims.decompositions.helpers import aten, filled, is_float, positions, reduce
from pycompile.prims.decompositions.indexing import bounds_checked, gather
from pycompile.prims.registry import contiguous, decomposes, decomposes_static, elementwise
from pycompile.symbolic.scope import less, same_shape

NONE, MEAN, SUM = range(3)


def _total(x: Value) -> Value:
    return reduce(ops.sum, x, range(x.ndim), False)


def _class_weights(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Value, Value, Value]:
    """Which targets count, the targets made safe to index with, and the weight of each."""
    dim = min(x.ndim - 1, 1)
    require(is_float(x) and x.ndim and less(0, x.meta.numel) and target.dtype == torch.int64)
    require(same_shape(target.shape, ops.replaced(x.shape, dim)))
    counts = ops.ne(target, ignored)
    classes = bounds_checked(ops.where(counts, target, 0), x.shape[dim])
    if weight is None:
        return counts, classes, filled(x.widened(), 1, target.shape)
    require(weight.dtype == x.dtype and same_shape(weight.shape, x.shape[dim : dim + 1]))
    return counts, classes, ops.take(weight, target.shape, [classes]).widened()


@decomposes(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> tuple[Value, Value]:
    require(x.ndim in (2, 4) or (x.ndim == 1 and reduction != NONE))
    dim, (counts, classes, weights) = min(x.ndim - 1, 1), _class_weights(x, target, weight, ignored)
    picked = ops.select(gather(x, dim, ops.unsqueeze(classes, dim)), dim, 0).widened()
    losses, total_weight = ops.where(counts, -picked * weights, 0), _total(ops.where(counts, weights, 0))
    if reduction == NONE:
        return losses.to(x.dtype), filled(x, 0, ())
    return (_total(losses) / total_weight if reduction == MEAN else _total(losses)).to(x.dtype), total_weight.to(
        x.dtype
    )


@decomposes(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, total_weight: Value
) -> Value:
    dim = min(x.ndim - 1, 1)
    require(x.ndim in (1, 2, 4) and less(x.shape[dim], 2**31))
    counts, classes, weights = _class_weights(x, target, weight, ignored)
    grad = grad.widened() / total_weight.widened() if reduction == MEAN else grad.widened()
    chosen = ops.unsqueeze(ops.where(counts, classes, -1).to(torch.int32), dim)
    return ops.where(ops.eq(positions(x, dim, torch.int32), chosen), ops.unsqueeze(-grad * weights, dim), 0).to(x.dtype)


def _like_operands(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    return (elementwise if result.ndim else contiguous)(result, {name: arguments[name] for name in ("self", "target")})


def _operands(x: Value, *others: Value | None) -> list[Any]:
    require(is_float(x) and all(other is None or other.dtype == x.dtype for other in others))
    return [operand and operand.widened() for operand in (x, *others)]


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == NONE else _total(losses) / losses.meta.numel if reduction == MEAN else _total(losses)


def _distance_loss(forward: Any, backward: Any, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    """A loss that depends only on the difference between input and target."""

    @decomposes(forward, layout=_like_operands)
    def value(x: Value, target: Value, reduction: int = MEAN, *options: float) -> Value:
        require(all(option > 0 for option in options))
        return _reduced(loss(ops.sub(*_operands(x, target)), *options), reduction).to(x.dtype)

    @decomposes(backward)
    def gradient(grad: Value, x: Value, target: Value, reduction: int, *options: float) -> Value:
        require(all(option > 0 for option in options))
        result = slope(ops.sub(*_operands(x, target)), *options) * _operands(x, grad)[1]
        return _averaged(result, reduction).to(x.dtype)


def _huber(gap: Value, delta: float = 1.0) -> Value:
    return ops.where(ops.abs(gap) < delta, 0.5 * gap * gap, delta * (ops.abs(gap) - 0.5 * delta))


def _huber_slope(gap: Value, delta: float) -> Value:
    return ops.minimum(ops.maximum(gap, -delta), delta)


_distance_loss(aten.mse_loss, aten.mse_loss_backward, lambda gap: gap * gap, lambda gap: gap * 2)
_distance_loss(aten.huber_loss, aten.huber_loss_backward, _huber, _huber_slope)
_distance_loss(
    aten.smooth_l1_loss,
    aten.smooth_l1_loss_backward,
    lambda gap, beta=1.0: _huber(gap, beta) / beta,
    lambda gap, beta: _huber_slope(gap, beta) / beta,
)


@decomposes(aten.binary_cross_entropy_with_logits, layout=_like_operands)
def binary_cross_entropy_with_logits(
    logits: Value, target: Value, weight: Value | None = None, positive: Value | None = None, reduction: int = MEAN
) -> Value:
    x, target, weight, positive = _operands(logits, target, weight, positive)
    losses = (1 - target) * x - log_sigmoid(x) * (1 if positive is None else (positive - 1) * target + 1)
    return _reduced(losses if weight is None else losses * weight, reduction).to(logits.dtype)


def _as_probability(x: Value) -> Value:
    """Eager refuses anything else. The check of an index stands in for a check of its own."""
    return x + bounds_checked(ops.bitwise_not((x >= 0) & (x <= 1)).to(torch.int64), 1).to(x.dtype)


@decomposes_static(aten.binary_cross_entropy)
def binary_cross_entropy(given: Value, target: Value, weight: Value | None = None, reduction: int = MEAN) -> Value:
    x, target, weight = _operands(given, target, weight)
    x, target = _as_probability(x), _as_probability(target)
    losses = (target - 1) * ops.maximum(ops.log1p(-x), -100) - target * ops.maximum(ops.log(x), -100)
    return _reduced(losses if weight is None else losses * weight, reduction).to(given.dtype)


@decomposes_static(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    grad: Value, given: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    x, grad, target, weight = _operands(given, grad, target, weight)
    slopes = grad * (x - target) / ops.maximum((1 - x) * x, 1e-12)
    return _averaged(slopes if weight is None else slopes * weight, reduction).to(given.dtype)


def _averaged(slopes: Value, reduction: int) -> Value:
    return slopes / slopes.meta.numel if reduction == MEAN else slopes


@decomposes_static(aten.soft_margin_loss)
def soft_margin_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    return _reduced(ops.log1p(ops.exp(-ops.mul(*_operands(x, target)))), reduction).to(x.dtype)


@decomposes_static(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(grad: Value, given: Value, target: Value, reduction: int) -> Value:
    x, grad, target = _operands(given, grad, target)
    return _averaged(-grad * target * sigmoid(-x * target), reduction).to(given.dtype)
