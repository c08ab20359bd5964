"""Loop peeling: finds the interiors of a nest, where padding and slices need no masks and no clamping."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.expressions import Elementwise, IndexValue, Load, Op, lookups_in, rewritten
from pycompile.inductor.ir.loops import Nest, extent, stride_along
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol, hint

MARGIN = 4  # a condition is assumed if it fails only in the first and last of so many parts of each outer loop
PROBES = (4, 0, 7, 2, 6)  # where interiors are looked for, in eighths of the innermost loop
MAX_INTERIORS = 3  # each adds a copy of the loop's body
MIN_INTERIOR = 8  # steps


class Interior(NamedTuple):
    """A stretch of the innermost loop: from the last of `starts` to the first of `stops`, if no premise is below 0."""

    starts: list[Size]
    stops: list[Size]
    premises: list[Size]  # they depend only on outer loops
    values: list[Op]  # that the nest's stores have there


def interiors_of(nest: Nest) -> list[Interior]:
    """In order. The example's sizes choose what is assumed in each, and the kernel then tests it."""
    if not any(map(_has_border, nest.ops())):
        return []
    if any(op.may_fail for op in nest.ops()):  # a check would be dropped with its branch
        return []
    length = hint(extent(nest.loops[-1]))
    found: list[tuple[range, Interior]] = []
    for eighths in PROBES:
        step = length * eighths // 8
        covered = sum(len(steps) for steps, _ in found)
        if len(found) == MAX_INTERIORS or length - covered < MIN_INTERIOR or any(step in steps for steps, _ in found):
            continue
        interior = _interior_around(nest, step)
        if not (interior.starts or interior.stops):
            return []
        steps = range(max([0, *map(_typical, interior.starts)]), min([length, *map(_typical, interior.stops)]))
        if len(steps) >= MIN_INTERIOR:
            found.append((steps, interior))
    return [interior for _, interior in sorted(found, key=lambda pair: pair[0].start)]


class Clamped(NamedTuple):
    """A position, `fixed + moving`, of which the second part follows a loop between fixed bounds."""

    fixed: Size
    moving: Size
    start: Size  # what `moving` would be without the bounds
    step: Size


def as_clamped(position: Size, loop: Symbol) -> Clamped | None:
    parts = expr.split(position, lambda atom: loop in atom.symbols)
    fixed = parts.pop((), 0)
    match list(parts.items()):
        case [((Apply(function="min" | "max") as atom,), 1)]:
            sides = [side for side in (atom.left, atom.right) if loop in expr.symbols(side)]
            inner = as_clamped(sides[0], loop) if len(sides) == 1 else None
            return inner and Clamped(fixed, atom.expr, inner.fixed + inner.start, inner.step)
        case [((atom,), step)] if atom == loop:
            return Clamped(fixed, position - fixed, position - fixed, step)
    return None


def _typical(size: Size) -> int:
    """Its value in the example, halfway through each loop."""
    return hint(expr.substitute(size, {x: hint(extent(x)) // 2 for x in expr.symbols(size) if x.limit is not None}))


def _interior_around(nest: Nest, step: int) -> Interior:
    loop = nest.loops[-1]
    assumed = _Assumptions(loop, step)
    interior = Interior([], [], [], rewritten([store.value for store in nest.stores], assumed.simplified))
    for gap, slope in assumed.slopes.items():
        rest = gap - slope * loop.expr
        if slope > 0:
            interior.starts.append(-(rest // slope))
        elif slope < 0:
            interior.stops.append(rest // -slope + 1)
        else:
            interior.premises.append(gap)
    return interior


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

    def __init__(self, loop: Symbol, step: int) -> None:
        self.loop = loop
        self.step = step  # of the loop, which the interior is to hold
        self.slopes: dict[Size, int] = {}  # of each along the loop

    def holds(self, gap: Size) -> bool:
        """Whether `gap >= 0` in the interior, which is made smaller if need be."""
        if expr.known_le(0, gap):
            return True
        slope = stride_along(gap, self.loop)
        if not isinstance(slope, int) or lookups_in(gap) or not expr.fits(gap):
            return False
        example = {symbol: _middle(symbol) for symbol in expr.symbols(gap)}
        if sum(symbol.limit is not None for symbol in example) == 1 and slope:  # and so not the edge of a triangle
            example[self.loop] = self.step
        if expr.bounds(expr.substitute(gap, example))[0] < 0:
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
