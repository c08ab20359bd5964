"""The graphs that serve all of a model's dynamic sizes.

A symbolic size is at least 2, since 1 changes what broadcasting and `squeeze` mean. Where `compile` would compile again
on meeting a 1, or a size so small that it leaves a loop no trips or a slice one element, an export does so beforehand.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence

from pycompile.capture.interpreter.counted import MIN_SYMBOLIC_TRIPS
from pycompile.errors import Unsupported
from pycompile.exporting.capturing import WholeGraph, capture_whole
from pycompile.exporting.examples import Example, Shapes
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

LEADING_DIMS = 2  # a batch and a length, which may be small even if they are not marked
MAX_SMALL = 3  # sizes that may be small. Each at least doubles the number of graphs.


class Group(NamedTuple):
    """Symbols that are made small together."""

    symbols: list[Symbol]
    sizes: range


def capture_variants(example: Example, dynamic: bool | None) -> list[WholeGraph]:
    """The most general comes first."""
    given = capture_whole(example, example.shapes, dynamic)

    def attempt(shapes: Shapes) -> WholeGraph | None:
        """None if the model does not take these sizes, or gives other kinds of results for them."""
        try:
            with warnings.catch_warnings(action="ignore"):  # of sizes that the user never gave
                whole = capture_whole(example, shapes, dynamic)
        except Unsupported:
            return None
        return whole if _kinds_of_results(whole) == _kinds_of_results(given) else None

    found = [given]
    shapes = example.shapes
    for least in 2, MIN_SYMBOLIC_TRIPS:
        wider = _widened(example, shapes, found[0], dynamic, least)
        if wider != shapes and (wide := attempt(wider)):
            old_and_new = zip(itertools.chain(*shapes), itertools.chain(*solved_shapes(wide)), strict=True)
            if all(old == new or not isinstance(new, int) for old, new in old_and_new):
                shapes, found = wider, [wide, *found]
    for shapes in _with_small_sizes(example, found[0]):
        if not any(serves(whole, shapes) for whole in found) and (whole := attempt(shapes)):
            found.append(dataclasses.replace(whole, is_optional=True))
    _warn_of_fixed_sizes(example, found[0])
    _warn_of_dropped_state(found)
    return found


def _kinds_of_results(whole: WholeGraph) -> list[object]:
    return [(name, meta.dtype) for name, meta in whole.outputs]


def solved_shapes(whole: WholeGraph) -> list[list[Size]]:
    return [[whole.trace.scope.simplify(size) for size in shape] for shape in whole.shapes]


def serves(whole: WholeGraph, shapes: Shapes) -> bool:
    values = dict(zip(itertools.chain(*whole.sizes), itertools.chain(*shapes), strict=True))
    try:
        return all(x._replace(size=expr.substitute(x.size, values)).is_known() for x in whole.conditions())
    except ZeroDivisionError:
        return False


def _widened(example: Example, shapes: Shapes, whole: WholeGraph, dynamic: bool | None, least: int) -> Shapes:
    """With `least` in place of each smaller size that the graph has fixed, though it is meant to change.

    Those are the marked ones, and the batch under `dynamic=True`.
    """
    return tuple(
        tuple(
            max(size, least) if isinstance(solved[dim], int) and (dim in x.marked or (dynamic and dim == 0)) else size
            for dim, size in enumerate(shape)
        )
        for x, shape, solved in zip(example.inputs, shapes, solved_shapes(whole), strict=True)
    )


def _with_small_sizes(example: Example, general: WholeGraph) -> Iterator[Shapes]:
    """Each combination of small sizes, those with the fewest first."""
    shapes = solved_shapes(general)
    groups = _groups(example, general)
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(groups, count):
            for numbers in itertools.product(*[group.sizes for group in chosen]):
                values = {x: number for group, number in zip(chosen, numbers, strict=True) for x in group.symbols}
                sizes = [[expr.hint(expr.substitute(size, values)) for size in shape] for shape in shapes]
                if min(itertools.chain(*sizes)) >= 0:
                    yield tuple(map(tuple, sizes))


def _groups(example: Example, general: WholeGraph) -> list[Group]:
    """One for each symbol. If those are too many, sizes that the example has alike go together, as a mask's do."""
    shapes = solved_shapes(general)
    places: dict[Symbol, list[tuple[int, int]]] = {}  # its dimensions, each with its size in the example
    for dim, position in sorted((dim, position) for position, shape in enumerate(shapes) for dim in range(len(shape))):
        atom = expr.as_atom(shapes[position][dim])
        may_be_small = dim < LEADING_DIMS or dim in example.inputs[position].marked
        if isinstance(atom, Symbol) and atom in general.values and may_be_small:
            places.setdefault(atom, []).append((dim, example.shapes[position][dim]))
    groups: list[Group] = []
    for symbol, own in places.items():
        alike = [group for group in groups if any(set(own) & set(places[x]) for x in group.symbols)]
        if alike and len(places) > MAX_SMALL:
            alike[0].symbols.append(symbol)
        else:
            dim, size = own[0]
            groups.append(Group([symbol], range(min(1, size), MIN_SYMBOLIC_TRIPS if dim < LEADING_DIMS else 2)))
    return groups[:MAX_SMALL]


def _warn_of_fixed_sizes(example: Example, general: WholeGraph) -> None:
    for x, shape in zip(example.inputs, solved_shapes(general), strict=True):
        for dim in sorted(dim for dim in x.marked if isinstance(shape[dim], int)):
            message = f"{x.name}.size({dim}) is marked dynamic, but the exported model needs it to be {shape[dim]}"
            warnings.warn(message, stacklevel=5)


def _warn_of_dropped_state(graphs: Sequence[WholeGraph]) -> None:
    """A counter or a hidden state cannot be told from a cache, which is harmless, so this is no refusal."""
    if names := dict.fromkeys(source.name for whole in graphs for source in whole.trace.heap.outdated()):
        message = f"the call changes {', '.join(names)}, but each call of the exported model starts as the example did"
        warnings.warn(message, stacklevel=5)
