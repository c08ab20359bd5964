"""Activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.arithmetic import clamp
from pycompile.prims.decompositions.helpers import aten, filled, is_float, wrap_dim
from pycompile.prims.numbers import Number, as_float
from pycompile.prims.registry import decomposes, decomposes_static, elementwise, pointwise, preserving
from pycompile.symbolic.scope import equal

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
FLOAT32_SIXTH = 0.1666666716337204  # some of eager's kernels multiply by it in float64 too


def _is_cuda(x: Value) -> bool:
    return x.device.type == "cuda"


def _led_by_input(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    return elementwise(result, {name: arguments[name] for name in ("self", "grad_output")})


def _gated(value: Value | Number, x: Value) -> Value:
    """The value times the sigmoid of `x`."""
    divide = ops.approximate_div if x.device.type == "cuda" and is_float(x) else ops.div
    return divide(value, 1 + ops.exp(-x))


@pointwise(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    return _gated(1, x)


pointwise(aten.sigmoid_backward)(lambda grad, y: grad * (1 - y) * y)
pointwise(aten.tanh_backward)(lambda grad, y: grad * (1 - y * y))
pointwise(aten.relu)(lambda x: ops.maximum(x, 0))
pointwise(aten.threshold)(lambda x, limit, value: ops.where(x <= limit, value, x))
pointwise(aten.threshold_backward, layout=_led_by_input)(lambda grad, x, limit: ops.where(x <= limit, 0, grad))
pointwise(aten.hardtanh, layout=preserving)(lambda x, low=-1, high=1: clamp(x, low, high))
pointwise(aten.hardtanh_backward)(lambda grad, x, low, high: ops.where((x <= low) | (x >= high), 0, grad))
pointwise(aten.hardsigmoid)(lambda x: clamp(x + 3, 0, 6) * FLOAT32_SIXTH if _is_cuda(x) else clamp(x + 3, 0, 6) / 6)
pointwise(aten.hardsigmoid_backward)(lambda grad, x: ops.where((x > -3) & (x < 3), grad * FLOAT32_SIXTH, 0))
pointwise(aten.hardswish)(lambda x: x * (clamp(x + 3, 0, 6) * (FLOAT32_SIXTH if _is_cuda(x) else 1 / 6)))
pointwise(aten.hardswish_backward)(lambda g, x: ops.where(x <= -3, 0, ops.where(x < 3, g * (x / 3 + 0.5), g)))
pointwise(aten.leaky_relu)(lambda x, slope=0.01: ops.where(x > 0, x, x * slope))
pointwise(aten.leaky_relu_backward, layout=_led_by_input)(lambda g, x, slope, _: ops.where(x > 0, g, g * slope))
pointwise(aten._prelu_kernel)(lambda x, weight: ops.where(x > 0, x, x * weight))
pointwise(aten.silu)(lambda x: _gated(x, x))
pointwise(aten.silu_backward)(lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
pointwise(aten.mish)(lambda x: x * ops.tanh(ops.log1p(ops.exp(x))))


pointwise(aten.hardshrink)(lambda x, band=0.5: ops.where(ops.abs(x) <= band, 0, x))
pointwise(aten.softshrink)(lambda x, band=0.5: x - clamp(x, -band, band))
pointwise(aten.hardshrink_backward, aten.softshrink_backward)(lambda g, x, band: ops.where(ops.abs(x) <= band, 0, g))


@pointwise(aten.mish_backward, layout=None)
def mish_backward(grad: Value, x: Value) -> Value:
    gate = ops.tanh(ops.log1p(ops.exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@decomposes_static(aten._prelu_kernel_backward)
def prelu_backward(grad: Value, x: Value, weight: Value) -> tuple[Value, Value]:
    return ops.where(x > 0, grad, grad * weight), ops.where(x > 0, 0, grad * x)


def log_sigmoid(x: Value) -> Value:
    return ops.minimum(x, 0) - ops.log1p(ops.exp(-ops.abs(x)))


@decomposes_static(aten.log_sigmoid_forward)
def log_sigmoid_and_notes(x: Value) -> tuple[Value, Value]:
    """On the CPU, ATen keeps the exponential for its backward."""
    notes = ops.exp(-ops.abs(x.widened())).to(x.dtype) if x.device.type == "cpu" else filled(x, 0, (0,))
    return log_sigmoid(x.widened()).to(x.dtype), notes


decomposes_static(aten.log_sigmoid_backward)(
    lambda grad, x, notes: (grad.widened() * sigmoid(-x.widened())).to(x.dtype)
)


def _gelu_tanh(x: Value) -> Value:
    return ops.tanh(x * (GELU_SLOPE + x * x * (GELU_SLOPE * GELU_CUBIC)))


@pointwise(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else ops.erf(x * math.sqrt(0.5))))


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        t = _gelu_tanh(x)
        return grad * 0.5 * (1 + t + x * (1 - t * t) * (GELU_SLOPE + x * x * (3 * GELU_SLOPE * GELU_CUBIC)))
    density = ops.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + ops.erf(x * math.sqrt(0.5))) + x * density)


@pointwise(aten.elu)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.celu)
def celu(x: Value, alpha: Number = 1.0) -> Value:
    fixed = as_float(alpha)
    require(fixed != 0)
    return elu(x, fixed, 1, 1 / fixed)


@pointwise(aten.elu_backward)
def elu_backward(grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    below = x + alpha * scale if is_result else ops.exp(x * input_scale) * (alpha * scale)
    return ops.where(x <= 0, grad * input_scale * below, grad * scale)


@pointwise(aten.softplus)
def softplus(x: Value, beta: float = 1, limit: float = 20) -> Value:
    return ops.where(x * beta > limit, x, ops.log1p(ops.exp(x * beta)) / beta)


@pointwise(aten.softplus_backward)
def softplus_backward(grad: Value, x: Value, beta: float, limit: float) -> Value:
    return ops.where(x * beta > limit, grad, grad * sigmoid(x * beta))


@decomposes(aten.glu, layout=lambda result, arguments: elementwise(result, {"self": _half_of(arguments, result)}))
def glu(x: Value, dim: int = -1) -> Value:
    dim = wrap_dim(dim, x.ndim)
    require(is_float(x) and x.ndim and equal(x.shape[dim] % 2, 0))
    half = x.shape[dim] // 2
    value, gate = (ops.narrow(x.widened(), dim, start, half, 1) for start in (0, half))
    return (value * sigmoid(gate)).to(x.dtype)


@decomposes(aten.glu_backward)
def glu_backward(grad: Value, x: Value, dim: int) -> Value:
    dim = wrap_dim(dim, x.ndim)
    value, gate = (ops.narrow(x.widened(), dim, start, grad.shape[dim], 1) for start in (0, grad.shape[dim]))
    through = grad.widened() * sigmoid(gate)
    return ops.cat([through.to(x.dtype), (through * value * (1 - sigmoid(gate))).to(x.dtype)], dim)


def _half_of(arguments: dict[str, Any], result: TensorMeta) -> TensorMeta:
    return result._replace(strides=arguments["self"].strides)
