"""The graphs that serve all of a model's dynamic sizes.

A symbolic size is at least 2, since 1 changes what broadcasting and `squeeze` mean. Where `compile` would compile again
on meeting a 1, an export has to do so beforehand.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator

from pycompile.errors import Unsupported
from pycompile.exporting.capturing import WholeGraph, capture_whole
from pycompile.exporting.examples import Example, Shapes
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

LEADING_DIMS = 2  # a batch and a length, which may be 1 even if they are not marked
MAX_ONES = 3  # sizes that may be 1. Each doubles the number of graphs.


def capture_variants(example: Example, dynamic: bool | None) -> list[WholeGraph]:
    """The most general comes first."""
    given = capture_whole(example, example.shapes, dynamic)

    def attempt(shapes: Shapes) -> WholeGraph | None:
        """None if the model does not take these sizes, or gives other kinds of results for them."""
        try:
            whole = capture_whole(example, shapes, dynamic)
        except Unsupported:
            return None
        return whole if [x.dtype for _, x in whole.outputs] == [x.dtype for _, x in given.outputs] else None

    found = {example.shapes: given}
    general = given
    if (shapes := _widened(example, dynamic)) not in found and (wide := attempt(shapes)):
        old_and_new = zip(itertools.chain(*example.shapes), itertools.chain(*solved_shapes(wide)), strict=True)
        if all(old == new or not isinstance(new, int) for old, new in old_and_new):
            general = wide
            found = {shapes: wide, **found}
    for shapes in _with_ones(example, general):
        if shapes not in found and (whole := attempt(shapes)):
            found[shapes] = whole
    _warn_of_fixed_sizes(example, general)
    return list(found.values())


def solved_shapes(whole: WholeGraph) -> list[list[Size]]:
    return [[whole.trace.scope.simplify(size) for size in shape] for shape in whole.shapes]


def _widened(example: Example, dynamic: bool | None) -> Shapes:
    """With 2 in place of each 1 that is meant to change: a marked one, or a batch under `dynamic=True`."""
    return tuple(
        tuple(
            2 if size == 1 and (dim in x.marked or (dynamic and dim == 0)) else size for dim, size in enumerate(shape)
        )
        for x, shape in zip(example.inputs, example.shapes, strict=True)
    )


def _with_ones(example: Example, general: WholeGraph) -> Iterator[Shapes]:
    shapes = solved_shapes(general)
    places = sorted((dim, position) for position, shape in enumerate(shapes) for dim in range(len(shape)))
    atoms = [
        expr.as_atom(shapes[position][dim])
        for dim, position in places
        if dim < LEADING_DIMS or dim in example.inputs[position].marked
    ]
    symbols = [atom for atom in dict.fromkeys(atoms) if isinstance(atom, Symbol)][:MAX_ONES]
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            sizes = [[expr.hint(expr.substitute(size, dict.fromkeys(ones, 1))) for size in shape] for shape in shapes]
            if min(itertools.chain(*sizes)) >= 0:
                yield tuple(map(tuple, sizes))


def _warn_of_fixed_sizes(example: Example, general: WholeGraph) -> None:
    for x, shape in zip(example.inputs, solved_shapes(general), strict=True):
        for dim in sorted(dim for dim in x.marked if isinstance(shape[dim], int)):
            message = f"{x.name}.size({dim}) is marked dynamic, but the exported model needs it to be {shape[dim]}"
            warnings.warn(message, stacklevel=5)
