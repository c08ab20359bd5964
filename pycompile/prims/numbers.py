"""Python numbers as arguments of operators. Eager refuses many that do not fit a dtype, symbolic or not."""

from __future__ import annotations

import math

import torch

from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import at_most, less, specialize
from pycompile.symbolic.trips import trip_in

Number = bool | int | float | complex | Expr | SymbolicFloat
MANTISSA_BITS, EXPONENTS, EXPONENT_BIAS = 52, 2048, 1023  # of a float64


def as_float(number: Number) -> float:
    """Its present value, which the compiled code then depends on."""
    assert not isinstance(number, complex)
    return float(specialize(number) if isinstance(number, Expr) else number)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def _is_below(number: SymbolicFloat, limit: float) -> bool:
    """In magnitude, going by the exponent alone. A number within a factor of two of the limit may be refused."""
    if trip_in(number.bits):  # capture has seen all its values
        return limit >= torch.finfo(torch.float16).max
    biased_exponent = number.bits // 2**MANTISSA_BITS % EXPONENTS
    return less(biased_exponent, math.frexp(limit)[1] - 1 + EXPONENT_BIAS)


def fits(number: Number, dtype: torch.dtype) -> bool:
    """True only if the dtype's range holds the number."""
    if isinstance(number, complex):
        return dtype.is_complex and fits(number.real, dtype) and fits(number.imag, dtype)
    if dtype in (torch.bool, torch.float64, torch.complex128):
        return True
    low, high = limits(dtype)
    if isinstance(number, SymbolicFloat):
        return low < 0 and _is_below(number, high)
    if isinstance(number, Expr):
        return high >= 2**63 - 1 or (at_most(int(low), number) and at_most(number, int(high)))
    return low <= number <= high or (dtype.is_floating_point and not math.isfinite(number))
