"""Size expressions as straight-line code over integer registers, which the extension runs for guards and plans."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from pycompile.errors import Unsupported
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol, checked_constant, fits, symbols, terms

FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


class SizeProgram:
    """Straight-line code that computes sizes, each common subexpression once."""

    def __init__(self) -> None:
        self.initial: list[int] = []
        self.pending: list[tuple[str, int, int, int]] = []  # function, result, left, right
        self.known: dict[object, int] = {}  # the register of each symbol, size and operation

    def new_register(self, value: int = 0) -> int:
        self.initial.append(checked_constant(value))
        return len(self.initial) - 1

    def bind(self, symbol: Symbol) -> int:
        """The register that the caller must fill with the symbol's value."""
        self.known[symbol] = self.new_register()
        return self.known[symbol]

    def is_bound(self, symbol: Symbol) -> bool:
        return symbol in self.known

    def apply(self, function: str, left: int, right: int) -> int:
        key = (function, left, right)
        if key not in self.known:
            self.known[key] = self.new_register()
            self.pending.append((function, self.known[key], left, right))
        return self.known[key]

    def register(self, size: Size) -> int:
        if size not in self.known:
            self.known[size] = self.new_register(size) if isinstance(size, int) else self._polynomial(size)
        return self.known[size]

    def take_pending(self) -> list[tuple[str, int, int, int]]:
        pending = self.pending
        self.pending = []
        return pending

    def _polynomial(self, size: Size) -> int:
        parts = list(terms(size).items())
        if parts[0] == ((), 2**63):  # from a comparison with the least integer, which is also the bits of -0.0
            parts = [*parts[1:], ((), 2**62), ((), 2**62)]
        products = [
            functools.reduce(functools.partial(self.apply, "mul"), map(self._atom, atoms), self.register(c))
            for atoms, c in parts
        ]
        return functools.reduce(functools.partial(self.apply, "add"), products)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Apply):
            return self.apply(atom.function, self.register(atom.left), self.register(atom.right))
        return self.known[atom]


def overflows(size: Size) -> bool:
    """Whether the extension fails to compute the size on the example, because a step passes 64 bits."""
    if fits(size):
        return False
    program = SizeProgram()
    registers = program.initial
    try:
        for symbol in symbols(size):
            registers[program.bind(symbol)] = checked_constant(symbol.hint)
        program.register(size)
        for function, result, left, right in program.pending:
            registers[result] = checked_constant(FUNCTIONS[function](registers[left], registers[right]))
    except (Unsupported, ZeroDivisionError):
        return True
    return False
