"""Conditions on sizes in place of a trace's `ShapeGuard`s, which try each new size in ATen, as a library cannot."""

from __future__ import annotations

from pycompile.exporting.decompositions import STANDALONE
from pycompile.graph import leaves_of
from pycompile.prims.core import Declined
from pycompile.prims.decompose import find_decomposition
from pycompile.prims.registry import tensors_in
from pycompile.symbolic.scope import Scope, same_shape, specialize
from pycompile.tracing.dry_run import ShapeGuard
from pycompile.tracing.shapes import decomposed_results


def replace_shape_guards(scope: Scope) -> None:
    """A decomposition states the sizes that it takes. A call without one keeps the example's."""
    with scope.entered():
        for guard in leaves_of(ShapeGuard, scope.shape_guards):
            if not _follows_from_decomposition(guard):
                for symbol in guard.symbols:
                    specialize(symbol.expr)
    scope.shape_guards = None


def _follows_from_decomposition(guard: ShapeGuard) -> bool:
    op, args, kwargs, _ = guard.run
    entry = find_decomposition(op, tensors_in((args, kwargs)), STANDALONE)
    if not entry or entry.pointwise:
        return False
    try:
        results = decomposed_results(entry, args, kwargs)
    except Declined:
        return False
    pairs = zip(tensors_in(results), tensors_in(guard.results), strict=True)
    return all(same_shape(ours.shape, fitted.shape) for ours, fitted in pairs)
