"""Decisions about symbolic sizes.

Each follows the example inputs and is recorded, to become a guard. Where a size depends on data there is no example
and no guard: a shape rule then goes by a guess, and the graph checks that assumption when it runs.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from pycompile.errors import Unsupported
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import (
    DataSymbol,
    Expr,
    Size,
    Symbol,
    as_atom,
    hint,
    known_le,
    split,
    substitute,
    symbols,
)
from pycompile.symbolic.program import overflows
from pycompile.symbolic.trips import holds_in_all_trips, trip_in

RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
UPPER_BOUNDS = (2**31 - 1, 2**63 - 1)  # of symbols: each takes the first that holds its example


class Condition(NamedTuple):
    """`size <relation> 0`."""

    size: Size
    relation: str

    def negated(self) -> Condition:
        if self.relation == ">=":
            return Condition(-self.size - 1, ">=")
        return Condition(self.size, "!=" if self.relation == "==" else "==")

    def is_known(self) -> bool:
        if self.relation == ">=":
            return known_le(0, self.size)
        return self.size == 0 if self.relation == "==" else known_le(1, self.size) or known_le(self.size, -1)

    def __repr__(self) -> str:
        return f"{self.size} {self.relation} 0"


class Scope:
    """The symbols of one compilation, and what has been assumed of them."""

    def __init__(self, trusts_data: bool = True) -> None:
        self.trusts_data = trusts_data  # whether sizes that depend on data may enter the graph
        self.symbols: list[Symbol] = []
        self.conditions: dict[Condition, None] = {}
        self.solved: dict[Symbol, Size] = {}
        self.is_size_oblivious = False  # see `size_oblivious`
        self.data_symbols: list[DataSymbol] = []
        self.assumptions: dict[Condition, bool] = {}  # about data symbols, and whether a graph checks each yet
        # Further guards, for shapes that were extrapolated. None if only the conditions will be guarded.
        self.shape_guards: list[Callable[..., bool]] | None = None
        self.memo: dict[Hashable, object] = {}  # results that hold only under this scope's conditions

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"memo": {}, "shape_guards": None}

    @contextlib.contextmanager
    def entered(self) -> Iterator[Scope]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def new_symbol(self, example: int, low: float) -> Symbol:
        """A symbol for an input. The caller guards `low`.

        One with a lower bound gets an upper bound too, from which lowering proves that arithmetic cannot wrap.
        """
        high = math.inf if low == -math.inf else next((n for n in UPPER_BOUNDS if example <= n), math.inf)
        symbol = Symbol(f"s{len(self.symbols)}", low=low, high=high, hint=example)
        self.symbols.append(symbol)
        if high < UPPER_BOUNDS[-1]:
            self.conditions[Condition(int(high) - symbol.expr, ">=")] = None
        return symbol

    def with_example(self, values: Mapping[Symbol | None, int]) -> Scope:
        """A copy whose symbols have these values as their hints. It simplifies this one's symbols to its own."""
        scope = Scope(self.trusts_data)
        renamed: dict[Symbol, Size] = {}
        for old in self.symbols:
            low, high = old.bounds
            scope.symbols.append(Symbol(old.name, low=low, high=high, hint=values.get(old, old.hint)))
            renamed[old] = scope.symbols[-1].expr
        scope.solved = renamed | {old: substitute(size, renamed) for old, size in self.solved.items()}
        scope.conditions = {Condition(scope.simplify(x.size), x.relation): None for x in self.conditions}
        return scope

    def new_data_symbol(self, guess: int, low: float) -> Expr:
        self.data_symbols.append(DataSymbol(f"u{len(self.data_symbols)}", low=low, hint=guess))
        return self.data_symbols[-1].expr

    def assume(self, condition: Condition) -> None:
        if not condition.is_known():
            self.assumptions.setdefault(condition, False)

    def take_assumptions(self) -> list[Condition]:
        if not self.assumptions:
            return []
        new = [condition for condition, is_checked in self.assumptions.items() if not is_checked]
        self.assumptions.update(dict.fromkeys(new, True))
        return new

    def simplify(self, size: Size) -> Size:
        return substitute(size, self.solved)

    def decide(self, condition: Condition) -> bool:
        if (outcome := self.memo.get(condition)) is None:
            outcome = self._decide(condition)
            if all(type(symbol) is Symbol for symbol in symbols(condition.size)):  # which only guards can hold
                self.memo[condition] = outcome
        return bool(outcome)

    def _decide(self, condition: Condition) -> bool:
        condition = Condition(self.simplify(condition.size), condition.relation)
        if (trip := trip_in(condition.size)) and not (condition.is_known() or condition.negated().is_known()):
            return holds_in_all_trips(*condition, trip, lambda size: self.decide(Condition(size, ">=")))
        outcome = bool(RELATIONS[condition.relation](hint(condition.size), 0))
        assumed = condition if outcome else condition.negated()
        if depends_on_data(condition.size):
            mirrored = condition if condition.relation == ">=" else condition._replace(size=-condition.size)
            for form in (condition, mirrored):
                if form.negated() in self.assumptions or form in self.assumptions:
                    return form in self.assumptions
            if self.is_size_oblivious and _holds_from_two(assumed):
                return outcome
            self.assume(assumed)
        elif assumed not in self.conditions and not assumed.is_known():
            self._guard(assumed)
        return outcome

    def _guard(self, condition: Condition) -> None:
        """Records a condition to guard. One that overflows 64 bits on the example specializes its symbols instead."""
        guards = [condition]
        if overflows(condition.size):
            guards = [Condition(symbol.expr - symbol.hint, "==") for symbol in sorted(symbols(condition.size))]
        for guard in guards:
            self.conditions[guard] = None
            if guard.relation == "==":
                self._solve(guard.size)

    def _solve(self, zero: Size) -> None:
        """Eliminates the newest symbol that `zero == 0` determines."""
        for symbol in sorted(symbols(zero), key=self.symbols.index, reverse=True):
            parts = split(zero, lambda atom: symbol in atom.symbols)  # noqa: B023
            slope, rest = parts.get((symbol,)), parts.get((), 0)
            if not isinstance(slope, int) or not parts.keys() <= {(), (symbol,)}:
                continue
            value = -rest // slope
            if value * slope == -rest and (isinstance(value, int) or as_atom(value) or known_le(0, value)):
                self.solved = {old: substitute(size, {symbol: value}) for old, size in self.solved.items()}
                self.solved[symbol] = value
                return


_current: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope")


def current_scope() -> Scope:
    return _current.get()


def depends_on_data(size: object) -> bool:
    return isinstance(size, Expr) and any(isinstance(symbol, DataSymbol) for symbol in size.symbols)


def can_be_guarded(size: Size) -> bool:
    """Whether it has one value in a call, which is known at the start."""
    return not depends_on_data(size) and not trip_in(size)


def _holds_from_two(condition: Condition) -> bool:
    sizes = (symbol for symbol in symbols(condition.size) if isinstance(symbol, DataSymbol) and symbol.bounds[0] == 0)
    return condition._replace(size=substitute(condition.size, {symbol: symbol.expr + 2 for symbol in sizes})).is_known()


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """For choosing strides. Those of a size of 0 or 1 do not matter, so one that depends on data is taken for more."""
    scope = _current.get(None) or Scope()
    before, scope.is_size_oblivious = scope.is_size_oblivious, True
    try:
        yield
    finally:
        scope.is_size_oblivious = before


def expect(condition: Condition) -> bool:
    """`decide` for what a valid call must meet. If it depends on data it is assumed, whatever the guess."""
    if depends_on_data(condition.size) and not condition.negated().is_known():
        current_scope().assume(condition)
    return decide(condition)


def decide(condition: Condition) -> bool:
    if isinstance(condition.size, int):
        return bool(RELATIONS[condition.relation](condition.size, 0))
    return current_scope().decide(condition)


def equal(a: Size, b: Size) -> bool:
    return a == b or decide(Condition(a - b, "=="))


def at_most(a: Size, b: Size) -> bool:
    return decide(Condition(b - a, ">="))


def less(a: Size, b: Size) -> bool:
    return at_most(a + 1, b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def specialize(size: Size) -> int:
    """The size's present value, which the compiled code then depends on."""
    if depends_on_data(size):
        raise Unsupported("Python needs a number that depends on a tensor's values", "Keep it in a tensor.")
    if isinstance(size, Expr):
        equal(size, hint(size))
    return hint(size)
