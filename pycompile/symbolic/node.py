"""The node behind `torch.SymInt` and `torch.SymBool`, through which torch's own code computes with our sizes.

The method names are the ones that torch calls, from Python and from C++.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import overload

import torch

from pycompile.symbolic import expr, strides
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import Condition, current_scope, decide, depends_on_data, equal, specialize

# Methods with a fixed answer. torch asks a dozen times for each tensor, and these need no Python frame.
YES, NO = True.__bool__, False.__bool__
PLAIN = frozenset({int, float, bool, str, type(None)})


class _Node:
    """What torch asks of every symbolic node."""

    is_int = is_bool = is_float = is_nested_int = NO

    def is_constant(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return True

    def has_hint(self) -> bool:
        return True

    def clone(self) -> _Node:
        return self

    def wrap_int(self, value: int) -> IntNode:
        return IntNode(value)

    def wrap_float(self, value: float) -> FloatNode:
        return FloatNode(value)

    def wrap_bool(self, value: bool) -> BoolNode:
        return BoolNode(lambda: value, known=value)

    def _graph_repr(self) -> builtins.str:
        return repr(self)

    str = _graph_repr


def _arithmetic(function: Callable[[Size, Size], Size]) -> Callable[[IntNode, IntNode], IntNode]:
    return lambda self, other: IntNode(function(self.size, other.size))


def _division(function: Callable[[Size, Size], Size]) -> Callable[[IntNode, IntNode], IntNode]:
    def divide(self: IntNode, other: IntNode) -> IntNode:
        if equal(other.size, 0):
            raise ZeroDivisionError("integer division or modulo by zero")
        return IntNode(function(self.size, other.size))

    return divide


def _comparison(relation: str, sign: int, margin: int) -> Callable[[IntNode, IntNode], BoolNode]:
    def compare(self: IntNode, other: IntNode) -> BoolNode:
        condition = Condition((self.size - other.size) * sign - margin, relation)
        known = None
        if condition.is_known():
            known = True
        elif condition.negated().is_known():
            known = False
        return BoolNode(lambda: decide(condition), known, condition if depends_on_data(condition.size) else None)

    return compare


def _layout_test(test: Callable[[Sequence[Size], Sequence[Size]], bool]) -> Callable[..., BoolNode]:
    def node(self: IntNode, sizes: Sequence[IntNode], steps: Sequence[IntNode]) -> BoolNode:
        return BoolNode(lambda: test([n.size for n in sizes], [n.size for n in steps]))

    return node


class IntNode(_Node):
    """The node of a `torch.SymInt`."""

    is_int = YES

    def __init__(self, size: Size) -> None:
        self.size = size

    def __repr__(self) -> str:
        return str(self.size)

    def is_constant(self) -> bool:
        return isinstance(self.size, int)

    def maybe_as_int(self) -> int | None:
        return self.size if isinstance(self.size, int) else None

    def guard_int(self, *where: object) -> int:
        return specialize(self.size)

    int_ = guard_int

    def neg(self) -> IntNode:
        return IntNode(-self.size)

    def sym_float(self) -> FloatNode:
        return FloatNode(float(self.guard_int()))

    def int_truediv(self, other: IntNode) -> FloatNode:
        return FloatNode(self.guard_int() / other.guard_int())

    def pow_by_natural(self, other: IntNode) -> IntNode:
        return IntNode(expr.product([self.size] * other.guard_int()))

    add, sub, mul = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    sym_min, sym_max = map(_arithmetic, (expr.minimum, expr.maximum))
    floordiv, int_floordiv, mod = map(_division, (expr.floordiv, expr.floordiv, expr.mod))
    eq, ne = _comparison("==", 1, 0), _comparison("!=", 1, 0)
    ge, gt, le, lt = (_comparison(">=", sign, margin) for sign in (1, -1) for margin in (0, 1))
    is_contiguous = _layout_test(strides.is_contiguous)
    is_non_overlapping_and_dense = _layout_test(strides.is_dense)
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _layout_test(strides.is_channels_last)
    is_channels_last_strides_2d = is_channels_last_strides_3d = _layout_test(strides.resembles_channels_last)


class BoolNode(_Node):
    """The node of a `torch.SymBool`. It costs a guard only once something asks for its value."""

    is_bool = YES

    def __init__(self, answer: Callable[[], bool], known: bool | None = None, on_data: Condition | None = None) -> None:
        self.answer = answer
        self.known = known
        self.on_data = on_data if known is None else None

    def is_constant(self) -> bool:
        return self.known is not None

    @property
    def size(self) -> int:
        """As an operand of an integer's arithmetic, where torch 2.11 leaves it a truth value."""
        return int(self.answer())

    def maybe_as_bool(self) -> bool | None:
        return self.known

    def guard_bool(self, *where: object) -> bool:
        return self.answer()

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *where: object) -> bool:
        if self.on_data:
            current_scope().assume(self.on_data)
        return self.answer()

    def guard_or_false(self, *where: object) -> bool:
        return False if self.on_data else self.answer()

    def guard_or_true(self, *where: object) -> bool:
        return True if self.on_data else self.answer()

    def statically_known_true(self, *where: object) -> bool:
        return self.known is True

    def sym_not(self) -> BoolNode:
        return BoolNode(
            lambda: not self.answer(),
            None if self.known is None else not self.known,
            self.on_data and self.on_data.negated(),
        )

    def sym_and(self, other: BoolNode) -> BoolNode:
        if self.known is False or other.known is True:
            return self
        return other if self.known or other.known is False else BoolNode(lambda: self.answer() and other.answer())

    def sym_or(self, other: BoolNode) -> BoolNode:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    and_ = sym_and
    or_ = sym_or

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self.answer() else otherwise


def _on_floats(function: Callable[..., float]) -> Callable[[FloatNode, FloatNode], _Node]:
    def apply(self: FloatNode, other: FloatNode) -> _Node:
        # A `SymbolicFloat` is never 0 or 1, so that comparison needs no value.
        is_short_cut = function in (operator.eq, operator.ne) and other.number in (0, 1)
        result = function(self.number, other.number) if is_short_cut else function(self.value, other.value)
        return self.wrap_bool(result) if isinstance(result, bool) else FloatNode(result)

    return apply


class FloatNode(_Node):
    """The node of a `torch.SymFloat`. Arithmetic by torch's own code specializes it, and any size that took part."""

    is_float = YES

    def __init__(self, number: float | SymbolicFloat) -> None:
        self.number = number

    def __repr__(self) -> str:
        return repr(self.number)

    @property
    def value(self) -> float:
        return float(self.number)

    def guard_float(self, *where: object) -> float:
        return self.value

    def neg(self) -> FloatNode:
        return FloatNode(-self.value)

    def sym_float(self) -> FloatNode:
        return self

    def floor(self) -> IntNode:
        return IntNode(math.floor(self.value))

    def ceil(self) -> IntNode:
        return IntNode(math.ceil(self.value))

    def trunc(self) -> IntNode:
        return IntNode(math.trunc(self.value))

    add, sub, mul = map(_on_floats, (operator.add, operator.sub, operator.mul))
    sym_min = _on_floats(min)
    sym_max = _on_floats(max)
    truediv = float_truediv = _on_floats(operator.truediv)
    pow = float_pow = _on_floats(operator.pow)
    eq, ne, ge, gt, le, lt = (_on_floats(getattr(operator, name)) for name in ("eq", "ne", "ge", "gt", "le", "lt"))


@overload
def to_torch(size: Size) -> int | torch.SymInt: ...
@overload
def to_torch(size: object) -> object: ...
def to_torch(size: object) -> object:
    """torch's counterpart of one of our symbolic numbers, and anything else unchanged."""
    if isinstance(size, SymbolicFloat):
        return torch.SymFloat(FloatNode(size))  # type: ignore[arg-type]
    return torch.SymInt(IntNode(size)) if isinstance(size, Expr) else size  # type: ignore[arg-type]


@overload
def from_torch(value: Size | torch.SymInt) -> Size: ...
@overload
def from_torch(value: object) -> object: ...
def from_torch(value: object) -> object:
    """Our counterpart of one of torch's symbolic numbers, and anything else unchanged."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, torch.SymInt):
        node: object = value.node
        return node.size if isinstance(node, IntNode) else int(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    return value.node.number if isinstance(value, torch.SymFloat) else value  # type: ignore[attr-defined]
