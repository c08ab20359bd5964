"""Sizes that depend on data: where a graph learns them, and how it checks what it has assumed of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pycompile.errors import AssumptionFailed
from pycompile.graph.ir import Graph, TensorMeta, is_sequence
from pycompile.graph.operators import Kind, Operator
from pycompile.symbolic.expr import Expr, Symbol, as_atom
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.real import SymbolicFloat, to_bits
from pycompile.symbolic.scope import Condition, current_scope, decide


class SizeCheck(Operator):
    """Raises unless a size has a relation to zero. While tracing, it assumes that once more."""

    name = "check_size"
    kind = Kind.CHECK
    has_effect = True

    def __call__(self, size: int | torch.SymInt, relation: str) -> None:
        condition = Condition(from_torch(size), relation)
        if isinstance(condition.size, Expr):
            current_scope().assume(condition)
        elif not decide(condition):
            raise AssumptionFailed(f"a size that depends on data does not satisfy {condition}")

    def __reduce__(self) -> str:
        return self.name


check_size = SizeCheck()


def add_checks(graph: Graph) -> None:
    """Adds a check of each condition that has been assumed since the last call."""
    for condition in current_scope().take_assumptions():
        graph.add(check_size, condition, None, None)


def symbols_in(meta: Any) -> Iterator[tuple[Symbol, tuple[int, ...], int | None]]:
    """The symbols that such a value reveals, each with its place among several results and its dimension."""
    if is_sequence(meta):
        for position, item in enumerate(meta):
            yield from ((symbol, (position, *place), dim) for symbol, place, dim in symbols_in(item))
    for dim, size in enumerate(meta.shape) if isinstance(meta, TensorMeta) else [(None, getattr(meta, "bits", meta))]:
        if isinstance(size, Expr) and isinstance(symbol := as_atom(size), Symbol):
            yield symbol, (), dim


def read_symbol(place: tuple[int, ...], dim: int | None, value: Any) -> Any:
    """The value of a symbol, from the result that reveals it. `place` and `dim` are as `symbols_in` gives them."""
    for position in place:
        value = value[position]
    value = from_torch(value if dim is None else value.shape[dim])
    if isinstance(value, SymbolicFloat):
        return value.bits
    return to_bits(value) if isinstance(value, float) else value
