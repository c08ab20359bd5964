"""Loop peeling: finds the interior of a nest, where padding and the borders of slices need no masks and no clamping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.expressions import Elementwise, IndexValue, Load, Op, lookups_in, rewritten
from pycompile.inductor.ir.loops import Nest, extent, stride_along
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol, hint

MARGIN = 4  # a condition is assumed if it fails only in the first and last of so many parts of each loop


class Interior(NamedTuple):
    """A stretch of the innermost loop: from the last of `starts` to the first of `stops`, if no premise is below 0."""

    starts: list[Size]
    stops: list[Size]
    premises: list[Size]  # they depend only on outer loops
    values: list[Op]  # that the nest's stores have there


def interior_of(nest: Nest) -> Interior | None:
    """None if there is nothing to gain. The example's sizes choose what is assumed, and the kernel then tests it."""
    if not any(map(_has_border, nest.ops())):
        return None
    if any(op.may_fail for op in nest.ops()):  # a check would be dropped with its branch
        return None
    loop = nest.loops[-1]
    assumed = _Assumptions(loop)
    values = rewritten([store.value for store in nest.stores], assumed.simplified)
    interior = Interior([], [], [], values)
    for gap, slope in assumed.slopes.items():
        rest = gap - slope * loop.expr
        if slope > 0:
            interior.starts.append(-(rest // slope))
        elif slope < 0:
            interior.stops.append(rest // -slope + 1)
        else:
            interior.premises.append(gap)
    return interior if interior.starts or interior.stops else None


def _compared_sizes(op: Op) -> Sequence[Size]:
    """The two sides of a comparison of positions, and otherwise none."""
    if not isinstance(op, Elementwise) or op.prim not in simplify.INDEX_COMPARISONS:
        return ()
    sizes = [size for x in op.inputs if (size := simplify.as_size(x)) is not None]
    return sizes if len(sizes) == len(op.inputs) else ()


def _has_border(op: Op) -> bool:
    if isinstance(op, Load):
        return any(isinstance(x, Apply) and x.function in ("min", "max") for x in expr.atoms_in(op.address))
    return bool(_compared_sizes(op))


def _middle(symbol: Symbol) -> Size:
    """The values that a loop takes away from its ends, in the example."""
    if symbol.limit is None:
        return symbol.hint
    length = hint(extent(symbol))
    return Symbol(symbol.name, low=length // MARGIN, high=length - 1 - length // MARGIN).expr


class _Assumptions:
    """Simplifies expressions, and collects the sizes that it has taken not to be negative."""

    def __init__(self, loop: Symbol) -> None:
        self.loop = loop
        self.slopes: dict[Size, int] = {}  # of each along the loop

    def holds(self, gap: Size) -> bool:
        """Whether `gap >= 0` in the interior, which is made smaller if need be."""
        if expr.known_le(0, gap):
            return True
        slope = stride_along(gap, self.loop)
        if not isinstance(slope, int) or lookups_in(gap) or not expr.fits(gap):
            return False
        if expr.bounds(expr.substitute(gap, {symbol: _middle(symbol) for symbol in expr.symbols(gap)}))[0] < 0:
            return False
        self.slopes[gap] = slope
        return True

    def unclamped(self, atom: Atom) -> Size:
        if not isinstance(atom, Apply) or not expr.is_index(atom):
            return atom.expr
        left, right = (expr.map_atoms(side, self.unclamped) for side in (atom.left, atom.right))
        if atom.function in ("min", "max"):
            for lower, higher in ((left, right), (right, left)):
                if self.holds(higher - lower):
                    return lower if atom.function == "min" else higher
        return expr.FUNCTIONS[atom.function](left, right)

    def outcome(self, comparison: Elementwise, left: Size, right: Size) -> bool | None:
        if comparison.prim in (ops.eq, ops.ne):
            differs = self.holds(right - left - 1) or self.holds(left - right - 1)
            return comparison.prim is ops.ne if differs else None
        gap = right - left - (comparison.prim is ops.lt)
        return True if self.holds(gap) else False if self.holds(-gap - 1) else None

    def simplified(self, op: Op) -> Op | None:
        if isinstance(op, Load):
            return Load.of(op.buffer, expr.map_atoms(op.address, self.unclamped))
        if isinstance(op, IndexValue):
            return simplify.index(expr.map_atoms(op.size, self.unclamped), op.dtype)
        if not isinstance(op, Elementwise):
            return None
        if (sides := _compared_sizes(op)) and (outcome := self.outcome(op, *sides)) is not None:
            return simplify.constant(outcome, op.dtype)
        fold = simplify.FOLDS.get(op.prim)
        return fold(op.dtype, *op.inputs) if fold else None
