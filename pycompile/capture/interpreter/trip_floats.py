"""Floats that change from trip to trip, such as a time. Python computes them beforehand, and the body looks them up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pycompile.capture.guards.queries import is_huge_float
from pycompile.capture.python_types import is_scalar
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, evaluate
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.trips import TripSymbol, Varying

MAX_OPERATIONS = 2_000_000  # in all trips


class Operation(NamedTuple):
    result: SymbolicFloat
    function: Callable[..., object]
    operands: Sequence[object]  # scalars, sizes made of the index, and earlier floats


class TripFloats:
    """The arithmetic of one symbolic trip. The number of trips must be a constant."""

    def __init__(self, index: TripSymbol) -> None:
        self.index = index
        self.operations: list[Operation] = []
        self.following: dict[SymbolicFloat, object] = {}  # the next value of each that is carried
        self.values: dict[SymbolicFloat, float] = {}  # in the first trip, and after `tabulate` in the last

    def _new(self, value: float) -> SymbolicFloat:
        number = SymbolicFloat(Varying(f"{self.index.name}f{len(self.values)}", low=-math.inf).expr)
        self.values[number] = value
        return number

    def carry(self, initial: float) -> object:
        return to_torch(self._new(initial))

    def hand_on(self, placeholder: object, value: object) -> bool:
        """Notes a placeholder's next value, and tells whether that is a float that Python can compute."""
        number, following = from_torch(placeholder), from_torch(value)
        assert isinstance(number, SymbolicFloat)
        self.following[number] = following
        return type(following) is float or (isinstance(following, SymbolicFloat) and following in self.values)

    def _is_known(self, operand: object) -> bool:
        if isinstance(operand, Expr):
            return operand.symbols == {self.index}
        return operand in self.values if isinstance(operand, SymbolicFloat) else is_scalar(operand)

    def compute(self, function: Callable[..., object], values: Sequence[object]) -> object:
        """Notes a pure function's call."""
        operands = [*map(from_torch, values)]
        if not all(map(self._is_known, operands)):
            raise Unsupported("Python computes with its index and with numbers that change between calls")
        result = self._new(self._call(function, operands, self.index.first))
        self.operations.append(Operation(result, function, operands))
        return to_torch(result)

    def _value(self, operand: object, index: int) -> object:
        if isinstance(operand, Expr):
            return evaluate(operand, {self.index: index})
        return self.values[operand] if isinstance(operand, SymbolicFloat) else operand

    def _call(self, function: Callable[..., object], operands: Sequence[object], index: int) -> float:
        try:
            result = function(*[self._value(operand, index) for operand in operands])
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Unsupported(f"one of its trips raises {type(error).__name__}") from None
        if type(result) is not float:
            raise Unsupported("Python makes something other than a float of its index")
        return result

    def tabulate(self, wanted: Sequence[SymbolicFloat]) -> list[list[float]]:
        """Runs the arithmetic of all trips. It gives these floats by the index, with a filler before the first."""
        if not self.values:
            return []
        last = self.index.last
        if not isinstance(last, int) or last * len(self.values) > MAX_OPERATIONS:
            raise Unsupported("its floats take too long to compute")
        tables = [[1.0] * self.index.first for _ in wanted]
        for index in range(self.index.first, last + 1):
            for result, function, operands in self.operations:
                self.values[result] = self._call(function, operands, index)
            for table, number in zip(tables, wanted, strict=True):
                table.append(self.values[number])
            following = {number: self._value(x, index) for number, x in self.following.items()}
            self.values |= {number: x for number, x in following.items() if isinstance(x, float)}
        if any(is_huge_float(x) for table in tables for x in table):  # kernels check no range
            raise Unsupported("one of its floats is huge")
        return tables

    def result_for(self, placeholder: object) -> float:
        number = from_torch(placeholder)
        assert isinstance(number, SymbolicFloat)
        return self.values[number]
