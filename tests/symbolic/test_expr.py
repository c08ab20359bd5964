import itertools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pycompile.symbolic import expr, strides
from pycompile.symbolic.expr import Symbol
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.program import overflows
from pycompile.symbolic.scope import Condition, Scope, less, specialize
from pycompile.symbolic.trips import TripSymbol, trip_in

N = Symbol("n", low=2, hint=5)
I, J = Symbol("i", limit=6), Symbol("j", limit=N.expr)  # noqa: E741
EXACT = {operator.add: operator.add, operator.sub: operator.sub, operator.mul: operator.mul}
EXACT |= {expr.minimum: min, expr.maximum: max}
leaves = st.sampled_from([N, I, J]) | st.integers(-4, 12)
divisors = st.sampled_from([N, 1, 2, 3, 4, 6, 12, -2])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(list(EXACT)), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, divisors)
    ),
    max_leaves=8,
)


def fold(tree, values=None):
    if isinstance(tree, tuple):
        function, left, right = tree
        return (EXACT.get(function, function) if values else function)(fold(left, values), fold(right, values))
    return tree if isinstance(tree, int) else values[tree] if values else tree.expr


@settings(max_examples=600)
@given(trees)
def test_simplification_and_bounds_agree_with_python(tree):
    size = fold(tree)
    low, high = expr.bounds(size)
    for n, i in itertools.product((2, 3, 7), (0, 1, 5)):
        for j in (0, n - 1):
            values = {N: n, I: i, J: j}
            exact = fold(tree, values)
            assert expr.evaluate(size, values) == expr.evaluate(expr.recombine(size), values) == exact
            assert low <= exact <= high
            assert exact >= 0 or not expr.known_le(0, size)


def test_index_arithmetic_of_a_reshape_cancels():
    flat = I.expr * N.expr + J.expr
    assert (flat // N.expr, flat % N.expr) == (I.expr, J.expr)
    row = Symbol("row", limit=24).expr
    assert expr.recombine(row // 12 * 12 + row // 4 % 3 * 4 + row % 4) == row


def test_decisions_on_symints_become_conditions():
    with Scope().entered() as scope:
        a, b = (to_torch(scope.new_symbol(6, low=2).expr) for _ in range(2))
        ranges = dict(scope.conditions)
        assert a + 1 > 2 and a < 2**40 and scope.conditions == ranges
        assert a == b and a * 2 > 10
        assert scope.simplify(from_torch(a - b)) == 0
        assert Condition(from_torch(a * 2 - 11), ">=") in scope.conditions


def test_bounds_are_exact_beyond_the_integers_of_a_float():
    assert expr.bounds(I.expr + 2**62 + 1) == (2**62 + 1, 2**62 + 6)
    assert not expr.known_le(2**60 + 1, expr.maximum(N.expr, 2**60))
    assert expr.fits(I.expr + 2**63 - 6) and not expr.fits(I.expr + 2**63 - 5)
    assert not expr.fits(I.expr * (2**62 + 1) % 7)


@pytest.mark.parametrize(
    ("example", "question"),
    [
        (2**40, lambda n: less(n * n, 2**70)),
        (2**30, lambda n: less(5, n * n * n % 7)),
        (-5, lambda n: less(n, 2**64)),
        (2**63 - 1, lambda n: less(-5, n * 2 - n // 3)),
        (-(2**63), specialize),
    ],
)
def test_guards_can_be_computed_for_their_own_example(example, question):
    with Scope().entered() as scope:
        symbol = scope.new_symbol(example, low=2 if example > 0 else -math.inf)
        assert question(symbol.expr) == question(example)
        assert not any(overflows(size) for size, _ in scope.conditions)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 2), (2, 1, 3, 3)])
def test_stride_rules_are_eagers(shape, order):
    x = torch.empty([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(4)])
    for other in (x, torch.empty(shape), torch.empty(shape[-1:]), torch.empty(shape[1], 1, 1)):
        operands = [(tuple(t.shape), t.stride()) for t in (x, other)]
        assert strides.elementwise(shape, operands) == (x + other).stride()
    gapped = x[..., ::2]
    assert strides.preserved(gapped.shape, gapped.stride()) == gapped.clone().stride()
    for new_shape in ((x.numel(),), (shape[0] * shape[1], 1, shape[2] * shape[3])):
        viewed = strides.viewed(shape, x.stride(), new_shape)
        if viewed is None:
            with pytest.raises(RuntimeError):
                x.view(new_shape)
        else:
            assert viewed == x.view(new_shape).stride()


def test_a_loop_index_is_not_a_size_with_the_same_bounds():
    index, size = Symbol("j", limit=2), Symbol("j", high=2)
    assert index != size
    assert [symbol.limit for x in (index, size) for symbol in (x.expr * 3 + 1).symbols] == [2, None]


def test_trips_that_end_at_different_sizes_are_not_confused():
    ends = [Symbol(name, low=2, high=100).expr for name in "ab"]
    assert [trip_in(TripSymbol("t", 0, end).expr * 2 + 1).last for end in ends] == ends
