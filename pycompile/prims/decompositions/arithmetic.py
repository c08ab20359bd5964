"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.prims import ops
from pycompile.prims.core import Value, map_values, require
from pycompile.prims.decompositions.helpers import as_tensor, aten, fill_value, filled, is_float, isnan, rsqrt
from pycompile.prims.numbers import Number
from pycompile.prims.registry import as_truth, compared, contiguous, decomposes_static, pointwise, preserving, promoted
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat, to_bits
from pycompile.symbolic.scope import equal, specialize

for prim in (
    *ops.RARE_FUNCTIONS,
    *(ops.mul, ops.neg, ops.abs, ops.fmod, ops.maximum, ops.minimum, ops.atan2, ops.hypot, ops.copysign),
    *(ops.sqrt, ops.exp, ops.log, ops.tanh, ops.erf, ops.expm1, ops.log1p, ops.sin, ops.cos),
    *(ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not),
    *(ops.bitwise_left_shift, ops.bitwise_right_shift),
):
    pointwise(getattr(aten, prim.name))(prim)
for prim in (ops.floor, ops.ceil, ops.trunc, ops.round):
    pointwise(getattr(aten, prim.name).default)(lambda x, prim=prim: prim(x) if is_float(x) else x)
for prim in (ops.eq, ops.ne, ops.lt, ops.le):
    pointwise(getattr(aten, prim.name), convert=compared)(prim)

pointwise(aten.gt, convert=compared)(lambda a, b: ops.lt(b, a))
pointwise(aten.ge, convert=compared)(lambda a, b: ops.le(b, a))
pointwise(aten.isnan, convert=compared)(isnan)
pointwise(aten.isinf, convert=compared)(lambda x: ops.eq(ops.abs(x), math.inf) if is_float(x) else isnan(x))
pointwise(aten.isposinf, convert=compared)(lambda x: ops.eq(x, math.inf) if is_float(x) else isnan(x))
pointwise(aten.isneginf, convert=compared)(lambda x: ops.eq(x, -math.inf) if is_float(x) else isnan(x))
pointwise(aten.signbit, convert=compared)(lambda x: (ops.copysign(1, x) if is_float(x) else x) < 0)
pointwise(aten.logical_and, convert=as_truth)(ops.bitwise_and)
pointwise(aten.logical_or, convert=as_truth)(ops.bitwise_or)
pointwise(aten.logical_xor, convert=as_truth)(ops.bitwise_xor)
pointwise(aten.logical_not, convert=as_truth)(ops.bitwise_not)
pointwise(aten.__lshift__)(ops.bitwise_left_shift)
pointwise(aten.__rshift__)(ops.bitwise_right_shift)
pointwise(aten.reciprocal)(lambda x: 1 / x)
pointwise(aten.rsqrt)(rsqrt)
pointwise(aten.frac)(lambda x: x - ops.trunc(x))
pointwise(aten.deg2rad)(lambda x: x * (math.pi / 180))
pointwise(aten.rad2deg)(lambda x: x * (180 / math.pi))
pointwise(aten.addcmul)(lambda x, a, b, value=1: x + scaled(a, value) * b)
pointwise(aten.addcdiv)(lambda x, a, b, value=1: x + scaled(a, value) / b)
pointwise(aten.fmax)(lambda a, b: ops.where(isnan(b) | (a > b), a, ops.where(isnan(a), b, ops.maximum(a, b))))
pointwise(aten.fmin)(lambda a, b: ops.where(isnan(b) | (a < b), a, ops.where(isnan(a), b, ops.minimum(a, b))))


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@pointwise(aten.add)
def add(a: Value, b: Any, alpha: Any = 1) -> Value:
    return ops.add(a, scaled(b, alpha))


@pointwise(aten.sub)
def sub(a: Any, b: Any, alpha: Any = 1) -> Value:
    return ops.sub(a, scaled(b, alpha))


@pointwise(aten.rsub)
def rsub(a: Value, b: Any, alpha: Any = 1) -> Value:
    return sub(b, a, alpha)


def _tensors(a: Any, b: Any) -> tuple[Value, Value]:
    return as_tensor(a, b), as_tensor(b, a)


def _has_wrong_sign(rest: Value, divisor: Value) -> Value:
    return ops.ne(rest, 0) & ((rest < 0) ^ (divisor < 0))


@pointwise(aten.floor_divide)
def floor_divide(a: Any, b: Any) -> Value:
    a, b = _tensors(a, b)
    rest = ops.fmod(a, b)
    borrow = _has_wrong_sign(rest, b).to(a.dtype)
    if not is_float(a):
        return ops.quotient(a, b) - borrow
    # Flooring `a / b` would be wrong where the quotient rounds up to a whole number.
    near = (a - rest) / b - borrow
    whole = ops.floor(near)
    whole = ops.where(near - whole > 0.5, whole + 1, whole)
    return ops.where(ops.eq(b, 0), a / b, ops.where(ops.eq(near, 0), ops.copysign(0, a / b), whole))


@pointwise(aten.remainder)
def remainder(a: Any, b: Any) -> Value:
    a, b = _tensors(a, b)
    rest = ops.fmod(a, b)
    return ops.where(_has_wrong_sign(rest, b), rest + b, rest)


def _for_division(dtype: torch.dtype, args: Sequence[Any]) -> Any:
    """Eager rounds a 16-bit quotient before it truncates it, which only its own kernel reproduces."""
    require(dtype not in (torch.float16, torch.bfloat16))
    return promoted(dtype, args)


@pointwise(aten.div.Tensor, aten.div.Scalar)
def divide(a: Value | Number, b: Value | Number) -> Value:
    """On a GPU, eager multiplies by the reciprocal of a number. That is faster, and may round another way."""
    if isinstance(a, Value) and a.device.type == "cuda" and isinstance(b, (int, float)) and b != 0:
        return a * (1 / b)
    return ops.div(a, b)


@pointwise(aten.div.Tensor_mode, aten.div.Scalar_mode, convert=_for_division)
def divide_and_round(a: Value, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return ops.trunc(a / b) if is_float(a) else ops.quotient(a, b)
    return floor_divide(a, b) if rounding_mode else a / b


@pointwise(aten.pow.Scalar, layout=contiguous)
@pointwise(aten.pow)
def power(base: Any, exponent: Any) -> Value:
    if isinstance(exponent, Expr):
        exponent = specialize(exponent)
    if isinstance(exponent, Value):
        return ops.pow(base, exponent)
    if isinstance(exponent, SymbolicFloat) and equal(exponent.bits % 2**62, to_bits(0.5)):  # of either sign
        exponent = float(exponent)  # eager then takes a root, which differs from `pow` at -inf and -0
    if exponent in (0, 1, 2, 3, 4):
        result = base if exponent else filled(base, 1)
        for _ in range(int(exponent) - 1):
            result = result * base
        return result
    if exponent in (-1, -2):
        return 1 / power(base, -exponent)
    return ops.sqrt(base) if exponent == 0.5 else rsqrt(base) if exponent == -0.5 else ops.pow(base, exponent)


@pointwise(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(aten.clamp, aten.clamp_min)
def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


pointwise(aten.clamp_max)(ops.minimum)


@pointwise(aten.lerp)
def lerp(start: Value, end: Value, weight: Any) -> Value:
    if isinstance(weight, (int, float)):
        return start + weight * (end - start) if abs(weight) < 0.5 else end + (weight - 1) * (end - start)
    weight = as_tensor(weight, start)
    near_start = ops.abs(weight) < 0.5
    return ops.where(near_start, start, end) + ops.where(near_start, weight, weight - 1) * (end - start)


@pointwise(aten.xlogy)
def xlogy(x: Any, y: Any) -> Value:
    x, y = _tensors(x, y)
    return ops.where(ops.eq(x, 0) & ~isnan(y), 0, x * ops.log(y))


pointwise(aten.heaviside)(lambda x, at_zero: ops.where(ops.eq(x, 0), at_zero, (x > 0).to(x.dtype)))
pointwise(aten.angle)(lambda x: ops.where(isnan(x), x, (x < 0).to(x.dtype) * math.pi))
pointwise(aten.sinc)(lambda x: ops.where(ops.eq(x, 0), 1, ops.sin(x * math.pi) / (x * math.pi)))
pointwise(aten.special_entr)(lambda x: ops.where(x < 0, -math.inf, -xlogy(x, x) + 0.0))


@pointwise(aten.special_xlog1py)
def xlog1py(x: Any, y: Any) -> Value:
    x, y = _tensors(x, y)
    return ops.where(ops.eq(x, 0) & ~isnan(y), 0, x * ops.log1p(y))


def _log_of_sum(log_base: float, a: Value, b: Value) -> Value:
    smaller = ops.log1p(ops.exp(ops.abs(a - b) * -log_base))
    return ops.where(ops.eq(a, b) & ops.eq(ops.abs(a), math.inf), a, ops.maximum(a, b) + scaled(smaller, 1 / log_base))


pointwise(aten.logaddexp)(lambda a, b: _log_of_sum(1, a, b))
pointwise(aten.logaddexp2)(lambda a, b: _log_of_sum(math.log(2), a, b))


@decomposes_static(aten.ldexp.Tensor)
def ldexp(x: Value, exponent: Value) -> Value:
    require(is_float(x) and x.dtype == exponent.dtype)
    return x * ops.pow(2, exponent)


@pointwise(aten.logit)
def logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None or eps < 0 else ops.where(x < eps, eps, ops.where(x > 1 - eps, 1 - eps, x))
    return ops.log(x / (1 - x))


@pointwise(aten.logit_backward)
def logit_backward(grad: Value, x: Value, eps: float | None = None) -> Value:
    margin, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return ops.where((x < margin) | (x > 1 - margin), outside, grad / (x * (1 - x)))


@pointwise(aten.round.decimals)
def round_to(x: Value, decimals: int) -> Value:
    require(is_float(x) and abs(decimals) <= sys.float_info.max_10_exp)
    scale = 10.0 ** abs(decimals)
    return ops.round(x * scale) / scale if decimals >= 0 else ops.round(x / scale) * scale


@pointwise(aten.nan_to_num, convert=lambda dtype, args: args, layout=preserving)
def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not is_float(x):
        return x
    largest = torch.finfo(x.dtype).max
    finite = ops.where(ops.eq(x, -math.inf), -largest if neginf is None else neginf, x)
    finite = ops.where(ops.eq(x, math.inf), largest if posinf is None else posinf, finite)
    return ops.where(isnan(x), nan or 0, finite)


def _condition_and_branches(dtype: torch.dtype, args: Sequence[Value | Number]) -> Sequence[object]:
    return [*as_truth(dtype, args[:1]), *map_values(lambda x: x.to(dtype), args[1:])]


@pointwise(aten.where.self, convert=_condition_and_branches)
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@pointwise(aten.masked_fill, convert=lambda dtype, args: args, layout=contiguous)
def masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return ops.where(mask, fill_value(value, x), x)
