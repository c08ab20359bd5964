"""Decisions about a loop's index hold for all its trips, or are refused."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pycompile.errors import Unsupported
from pycompile.symbolic.expr import floordiv, symbols
from pycompile.symbolic.scope import Condition, Scope
from pycompile.symbolic.trips import TripSymbol

RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
small = st.integers(-12, 12)


@given(st.integers(3, 9), small, small, st.integers(-2, 2), st.sampled_from(list(RELATIONS)))
def test_a_decision_holds_in_every_trip(length, slope, offset, weight, relation):
    scope = Scope()
    n = scope.new_symbol(length, low=2).expr
    index = TripSymbol("t", 1, n - 1).expr
    answers = {RELATIONS[relation](slope * t + offset + weight * length, 0) for t in range(1, length)}
    condition = Condition(index * slope + offset + n * weight, relation)
    if len(answers) > 1:
        with pytest.raises(Unsupported):
            scope.decide(condition)
    elif relation == ">=":
        assert {scope.decide(condition)} == answers
    assert all(type(symbol) is not TripSymbol for x in scope.conditions for symbol in symbols(x.size))


def test_loops_of_different_lengths_share_no_cached_expression():
    for length in (5, 6):
        n = Scope().new_symbol(length, low=2).expr
        [index] = symbols(floordiv(TripSymbol("t", 1, n).expr, 2))
        assert index.last == n
