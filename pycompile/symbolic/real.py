"""Floats that change from call to call.

One travels as an integer symbol that holds its bits, so graphs, guards and plans need no second kind of symbol.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable

from pycompile.records import Record
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.scope import specialize


def to_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def from_bits(bits: Size) -> float | SymbolicFloat:
    return SymbolicFloat(bits) if isinstance(bits, Expr) else struct.unpack("d", struct.pack("q", bits))[0]


def _specializing(
    function: Callable[[float, float], float], swap: bool = False
) -> Callable[[SymbolicFloat, object], float]:
    def apply(self: SymbolicFloat, other: object) -> float:
        if isinstance(other, SymbolicFloat):
            other = float(other)
        if not isinstance(other, (int, float)):
            return NotImplemented
        return function(other, float(self)) if swap else function(float(self), other)

    return apply


class SymbolicFloat(Record):
    """A float that changes between calls. Kernels take it as an operand; arithmetic at compile time specializes it."""

    bits: Expr

    def __float__(self) -> float:
        return float(from_bits(specialize(self.bits)))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __neg__(self) -> float:
        return -float(self)

    def __repr__(self) -> str:
        return f"as_float({self.bits})"

    __add__, __sub__, __mul__, __truediv__ = map(
        _specializing, (operator.add, operator.sub, operator.mul, operator.truediv)
    )
    __radd__ = __add__
    __rmul__ = __mul__
    __rsub__, __rtruediv__ = _specializing(operator.sub, True), _specializing(operator.truediv, True)
    __lt__, __le__, __gt__, __ge__ = map(_specializing, (operator.lt, operator.le, operator.gt, operator.ge))
