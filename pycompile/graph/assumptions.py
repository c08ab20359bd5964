"""Sizes and branches that depend on data: where a graph learns sizes, and how it checks what it has assumed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import torch

from pycompile.errors import AssumptionFailed
from pycompile.graph.ir import Graph, TensorMeta, is_sequence
from pycompile.graph.operators import Kind, Operator
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, Size, Symbol, as_atom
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


def check_truth(condition: torch.Tensor, truth: bool) -> torch.Tensor:
    """Raises unless a tensor of one element has this truth value, by a lookup that is otherwise out of range.

    That is made on the CPU: on a GPU it would be an assertion, after which eager could not raise the program's error.
    """
    is_wrong = condition.detach().reshape(1).bool().ne(truth)
    return torch.zeros(1, dtype=torch.bool, device="cpu").gather(0, is_wrong.long().cpu())


def add_checks(graph: Graph) -> None:
    """Adds a check of each condition that has been assumed since the last call."""
    for condition in current_scope().take_assumptions():
        graph.add(check_size, condition, None, None)


class Revealed(NamedTuple):
    """Where in a result a symbol's value is found."""

    symbol: Symbol
    place: tuple[int, ...]  # among several results
    dim: int | None  # None if the result is the number itself


def symbols_in(meta: object) -> Iterator[Revealed]:
    """The symbols that a result with this metadata reveals."""
    if is_sequence(meta):
        for position, item in enumerate(meta):
            yield from (Revealed(symbol, (position, *place), dim) for symbol, place, dim in symbols_in(item))
    for dim, size in enumerate(meta.shape) if isinstance(meta, TensorMeta) else [(None, getattr(meta, "bits", meta))]:
        if isinstance(size, Expr) and isinstance(symbol := as_atom(size), Symbol):
            yield Revealed(symbol, (), dim)


def read_symbol(place: tuple[int, ...], dim: int | None, value: object) -> Size:
    """The value of a symbol, from the result that reveals it. `place` and `dim` are as `symbols_in` gives them."""
    for position in place:
        value = cast("Sequence[object]", value)[position]
    if dim is not None:
        value = cast(torch.Tensor, value).shape[dim]  # or a proxy, if a backend traces this
    number = from_torch(value)
    if isinstance(number, SymbolicFloat):
        return number.bits
    return to_bits(number) if isinstance(number, float) else cast(Size, number)
