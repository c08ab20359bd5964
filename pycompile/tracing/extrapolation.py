"""Symbolic shapes for an operator that has no rule: formulas are fitted to dry runs at sizes near the example's.

A formula is only a guess. So it comes with a `ShapeGuard`, which tries each new size before compiled code runs at it.

ATen's inner kernels trust their callers, and crash on sizes that do not fit. So a probe is only ever a call that eager
would make if the program had inputs of other sizes: all that the calls before it check must hold there too.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch._ops import OpOverload

from pycompile.graph import TensorMeta, leaves_of
from pycompile.graph.ir import Meta, map_tensors
from pycompile.prims.core import Declined
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size, Symbol, evaluate, hint, product, symbols, total
from pycompile.symbolic.scope import RELATIONS, current_scope, depends_on_data
from pycompile.tracing.dry_run import REFUSALS, DryRun, Point, ShapeGuard, agree, infer_by_running, map_sizes
from pycompile.tracing.schemas import OnCopies, is_view, underlying

PROBE_COUNT = 4  # each symbol takes as many consecutive values, which tells how a division by up to that rounds
STEPS = (1, 2, 3, 4, 8, 9, 16)  # tried in turn, for sizes that must be multiples of something
MAX_DIVISOR = 64


def infer_symbolically(
    op: OpOverload | OnCopies,
    args: Sequence[object],
    kwargs: dict[str, object],
    on_meta: bool,
    suggest: Callable[[], Meta],
) -> Meta:
    """Like `infer_by_running`, but it fixes the sizes only if no formula fits.

    `suggest` gives likely results, such as a decomposition's. It is called only once eager has accepted the call.
    """
    numbers = [(*x.shape, *x.strides, x.offset) for x in leaves_of(TensorMeta, (args, kwargs))]
    given = leaves_of(Expr, (args, kwargs, numbers))
    may_probe = given and not any(map(depends_on_data, given)) and not _is_unchecked(op)
    if may_probe and (scope := current_scope()).shape_guards is not None:
        run = DryRun(op, *map_sizes(scope.simplify, (tuple(args), kwargs)), on_meta)
        if used := sorted({symbol for size in given for symbol in symbols(scope.simplify(size))}):
            try:
                guard = _Extrapolation(run, used, suggest).guard()
            except Declined:
                return infer_by_running(op, args, kwargs, on_meta)
            scope.shape_guards.append(guard)
            return guard.results
    return infer_by_running(op, args, kwargs, on_meta)


def _is_unchecked(op: OpOverload | OnCopies) -> bool:
    """Whether it is the kernel of a backward, which relies on its forward's checks, and autograd is not the caller."""
    return "backward" in underlying(op).name() and torch._C._current_graph_task_id() < 0


def _sizes_of(run: DryRun) -> list[Expr]:
    shapes = [x.shape for x in leaves_of(TensorMeta, (run.args, run.kwargs))]
    return list(dict.fromkeys(leaves_of(Expr, (shapes, run.args, run.kwargs))))


def _linked_guards(used: Iterable[Symbol]) -> list[ShapeGuard]:
    """Those so far that share a symbol with these, or with another such guard, in the order of their calls."""
    guards, reached = leaves_of(ShapeGuard, current_scope().shape_guards), set(used)
    while new := {x for guard in guards if not reached.isdisjoint(guard.symbols) for x in guard.symbols} - reached:
        reached |= new
    return [guard for guard in guards if not reached.isdisjoint(guard.symbols)]


def _keeps_order(run: DryRun, point: Point) -> bool:
    """Whether the sizes of a call's tensors compare as in the example, in case the call does not check that."""
    tensors = leaves_of(TensorMeta, (run.args, run.kwargs))
    pairs = sorted({(hint(size), evaluate(size, point)) for x in tensors for size in x.shape if len(tensors) > 1})
    return all(a < b and new_a < new_b for (a, new_a), (b, new_b) in itertools.pairwise(pairs))


class _Extrapolation:
    """The results of one call at several points, the example first."""

    def __init__(self, run: DryRun, used: Sequence[Symbol], suggest: Callable[[], Meta]) -> None:
        self.run = run
        self.symbols = used
        self.tensors = leaves_of(TensorMeta, (run.args, run.kwargs))
        self.sizes = _sizes_of(run)
        self.earlier = _linked_guards(used)  # a probe runs their calls too, so their symbols move with these
        self.runs = [*[guard.run for guard in self.earlier], run]
        self.example = {symbol: symbol.hint for symbol in current_scope().symbols}
        self.points: list[Point] = [self.example]
        self.results = [run.at(self.example)]
        self.suggested = leaves_of(TensorMeta, map_sizes(current_scope().simplify, suggest()))
        self.is_view = isinstance(run.op, OpOverload) and is_view(run.op)

    def guard(self) -> ShapeGuard:
        self._explore()
        columns = zip(*[leaves_of(TensorMeta, result) for result in self.results], strict=False)
        fitted = map_tensors(lambda _: self._tensor(next(columns)), self.results[0])
        if not all(map(agree, itertools.repeat(fitted), self.results, self.points)):
            raise Declined
        return ShapeGuard(self.run, fitted, self.symbols, self.points)

    def _explore(self) -> None:
        """Changes all symbols at once. If the call refuses that, it first finds out which may change, and how."""
        values = sorted({symbol.hint for run in self.runs for size in _sizes_of(run) for symbol in size.symbols})
        points = self._scattered(dict.fromkeys(values, 1))
        if not self._probe(next(points, self.example)):
            allowed = (((x, n) for n in STEPS if x % n == 0 and self._probe(self._moved({x: x + n}))) for x in values)
            points = self._scattered(dict(pair for pairs in allowed for pair in itertools.islice(pairs, 1)))
        for point in points:
            self._probe(point)

    def _scattered(self, steps: dict[int, int]) -> Iterator[Point]:
        """Points at which each of these ascending values has grown by a multiple of its step, and still ascends."""
        counts = [random.Random(value).sample(range(1, PROBE_COUNT + 1), PROBE_COUNT) for value in steps]
        for row in zip(*counts, strict=True):
            moved: dict[int, int] = {}
            for (value, step), count in zip(steps.items(), row, strict=True):
                last = max(moved.values(), default=value)
                moved[value] = value + step * (count + max(last - value, 0) // step)
            yield self._moved(moved)

    def _moved(self, values: dict[int, int]) -> Point:
        moving = [*self.symbols, *[symbol for guard in self.earlier for symbol in guard.symbols]]
        point = self.example | {symbol: values.get(symbol.hint, symbol.hint) for symbol in moving}
        return point | {x: evaluate(size, point) for x, size in current_scope().solved.items() if x in point}

    def _is_safe(self, point: Point) -> bool:
        """Whether the program could come to this call at these sizes. Each test makes it safe to run the next."""
        return (
            all(RELATIONS[x.relation](evaluate(x.size, point), 0) for x in current_scope().conditions)
            and all(_keeps_order(run, point) for run in self.runs)
            and all(guard(*[point[symbol] for symbol in guard.symbols]) for guard in self.earlier)
        )

    def _probe(self, point: Point) -> bool:
        """Runs the call at a point, and says whether that worked."""
        if not self._is_safe(point):
            return False
        try:
            self.results.append(self.run.at(point))
        except REFUSALS:
            return False
        self.points.append(point)
        return True

    def _tensor(self, seen: Sequence[TensorMeta]) -> TensorMeta:
        first = seen[0]
        if any(x.ndim != first.ndim for x in seen):
            raise Declined
        alike = [x for x in (*self.suggested, *self.tensors) if x.ndim == first.ndim]  # the likeliest of equal sizes
        others = [*[size for x in self.suggested for size in x.shape], *self.sizes]
        shape = tuple(
            self._formula([x.shape[dim] for x in seen], [*[x.shape[dim] for x in alike], *others])
            for dim in range(first.ndim)
        )
        if not self.is_view and all(layouts.is_dense(x.shape, x.strides) for x in seen):
            return first.like(shape, order=layouts.order_of(seen[-1].strides))
        given = [*[step for x in self.tensors for step in (*x.strides, x.offset)], *self.sizes]
        *strides, offset = (self._formula(n, given) for n in zip(*[(*x.strides, x.offset) for x in seen], strict=True))
        return first._replace(shape=shape, strides=tuple(strides), offset=offset)

    def _formula(self, seen: Sequence[Size], candidates: Sequence[Size]) -> Size:
        """The simplest `(slope * term + rest) // divisor` that takes these values at the points."""
        values = [hint(size) for size in seen]
        given = [size for size in dict.fromkeys(candidates) if isinstance(size, Expr)]
        for size in given:
            if values == [evaluate(size, point) for point in self.points]:
                return size
        if len(set(values)) == 1:
            return values[0]
        terms = {term: [evaluate(term, point) for point in self.points] for term in self._terms(given)}
        stated = leaves_of(int, (self.run.args, self.run.kwargs))
        for divisor in sorted({1, 2, *[n**power for n in stated for power in (1, 2) if 1 < n**power <= MAX_DIVISOR]}):
            for term, arguments in terms.items():
                if line := _line(arguments, values, divisor):
                    return (line[0] * term + line[1]) // divisor
        raise Declined

    def _terms(self, given: Sequence[Expr]) -> Iterator[Size]:
        yield from given
        for a, b in itertools.combinations_with_replacement(given, 2):
            yield from (a * b, a + b, a - b)
        yield from (size * (size + sign) for size in given for sign in (-1, 1))  # twice the elements of a triangle
        shapes = [x.shape for x in self.tensors]
        for shape in shapes:
            yield from (product(shape[start:end]) for start, end in itertools.combinations(range(len(shape) + 1), 2))
        yield from (total(sizes) for sizes in zip(*shapes, strict=False))


def _line(arguments: Sequence[int], values: Sequence[int], divisor: int) -> tuple[int, int] | None:
    """A slope and a rest for which `(slope * argument + rest) // divisor` gives each value."""
    (low, at_low), *_, (high, at_high) = sorted(zip(arguments, values, strict=True))
    if low == high:
        return None
    slope = round((at_high - at_low) / (high - low)) if divisor == 1 else 1
    rests = [value * divisor - slope * argument for argument, value in zip(arguments, values, strict=True)]
    return (slope, max(rests)) if slope and max(rests) - min(rests) < divisor else None
