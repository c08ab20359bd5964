"""Proves what a mask hides, from the primitives that compute it.

One element is written as a scalar expression of its position. That is simplified for the positions on each side of the
diagonal, by the ranges of symbols alone, so what is found holds at every size and for all data.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from pycompile.graph import Node, map_nodes
from pycompile.graph.attention import HIDING_BIAS
from pycompile.graph.operators import Kind
from pycompile.graph.regions import Region
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, Index
from pycompile.inductor.ir.expressions import Constant, Elementwise, IndexValue, Op, rewritten, substituted
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import new_axes
from pycompile.inductor.lowering.rules import padded, reshaped, taken, viewed
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, prim_of
from pycompile.prims.core import DTYPES, Prim
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

# Past these limits an element counts as unknown, which bounds the time and the stack that a mask can take.
MAX_DEPTH = 80
MAX_ELEMENTS = 400


class Pattern(enum.Enum):
    """The keys that a query attends to."""

    ALL = enum.auto()
    CAUSAL = enum.auto()  # exactly those up to its own position
    WITHIN_CAUSAL = enum.auto()  # none after its own
    ONE_ROW = enum.auto()  # the same as every other query, as with padding


class Elements:
    """The elements of a graph's tensors as scalar expressions. What no rule knows is a load."""

    def __init__(self, given: Mapping[Node, Callable[[], Lazy]] | None = None) -> None:
        self.given = given or {}  # the inputs of a region
        self.depth = self.count = 0
        self.of = functools.cache(self._of)
        self.inside = functools.cache(self._inside)

    def _inside(self, call: Node) -> Elements | None:
        """Those of a region's body in one call, if that has the body's own sizes."""
        region = call.target
        if not isinstance(region, Region) or region.renaming(call.args):
            return None
        pairs = zip(region.body.inputs[len(region.symbols) :], call.operands, strict=True)
        return Elements({inner: functools.partial(self.of, operand) for inner, operand in pairs})

    def _of(self, node: Node) -> Lazy:
        if node in self.given:
            return self.given[node]()
        meta = node.tensor.like(node.tensor.shape)
        unknown = Lazy.of(Buffer(meta))

        def element(index: Index) -> Op:
            if self.depth >= MAX_DEPTH or self.count >= MAX_ELEMENTS or 0 in meta.shape or meta.dtype not in DTYPES:
                return unknown.at(index)
            self.depth += 1
            self.count += 1
            known = self._element(node, index)
            self.depth -= 1
            if not self.depth:
                self.count = 0
            return known or unknown.at(index)

        return Lazy(meta, element)

    def _element(self, node: Node, index: Index) -> Op | None:
        if node.target is operator.getitem and (inner := self.inside(node.operand(0))):
            body = cast(Region, node.operand(0).target).body
            return inner.of(body.output_nodes[integer_at(node, 1)]).at(index)
        if not isinstance(node.target, Prim) or not (rule := RULES.get(node.target) or RULES.get(node.kind)):
            return None
        return rule(node, index, *map_nodes(self.of, node.args))


def _applied(prim: Prim, dtype: torch.dtype, *args: Op | Size | torch.dtype) -> Op:
    """`simplify.apply`, with the further folds that a mask needs."""
    operands = [arg for arg in args if isinstance(arg, Op)]
    constants = [op for op in operands if isinstance(op, Constant)]
    if prim is ops.bitwise_or and dtype == torch.bool and constants:
        return constants[0] if constants[0].value else operands[operands[0] is constants[0]]
    if prim in (ops.eq, ops.ne) and operands[0] is operands[1] and not operands[0].dtype.is_floating_point:
        return simplify.constant(prim is ops.eq, dtype)
    if len(constants) == len(operands) and prim is not ops.convert and not prim.may_fail(dtype):
        result = prim.impl(*[torch.tensor(op.value, dtype=op.dtype, device="cpu") for op in constants])
        return simplify.constant(cast(torch.Tensor, result).item(), dtype)
    return simplify.apply(prim, dtype, *args)


def _elementwise(node: Node, index: Index, *args: Lazy | Size | torch.dtype) -> Op:
    return _applied(prim_of(node), node.tensor.dtype, *[x.at(index) if isinstance(x, Lazy) else x for x in args])


def _concatenated(node: Node, index: Index, pieces: Sequence[Lazy], dim: int) -> Op | None:
    """Known if the position is surely in one piece, or if one's formula also gives the single elements beside it."""
    position = index[dim]
    starts = [expr.total(piece.meta.shape[dim] for piece in pieces[:at]) for at in range(len(pieces))]
    possible = [
        (piece, start)
        for piece, start in zip(pieces, starts, strict=True)
        if not (expr.known_le(position + 1, start) or expr.known_le(start + piece.meta.shape[dim], position))
    ]
    if not possible:
        return None
    (main, first), *others = sorted(possible, key=lambda pair: pair[0].meta.shape[dim] == 1)
    element = main.at(ops.replaced(index, dim, position - first))
    for piece, start in others:
        if piece.meta.shape[dim] != 1 or (formula := simplify.as_size(element)) is None:
            return None
        single = simplify.as_size(piece.at(ops.replaced(index, dim, 0)))
        if single is None or expr.exact_quotient(formula - single, position - start) is None:
            return None
    return element


def _running_sum(node: Node, index: Index, x: Lazy, dim: int) -> Op | None:
    term = x.at(new_axes(x.meta.shape, "term")[1])
    if not isinstance(term, Constant) or term.dtype.is_floating_point:
        return None
    return simplify.apply(ops.mul, term.dtype, term, simplify.constant(index[dim] + 1, term.dtype))


# Each takes the node, an index and the node's arguments, and gives the element there or None.
RULES: dict[object, Callable[..., Op | None]] = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.VIEW: lambda node, index, x, *args: viewed(x, prim_of(node), *args).at(index),
    ops.reshape: lambda node, index, x, shape: reshaped(x, shape).at(index),
    ops.require_strides: lambda node, index, x, strides: x.at(index),
    ops.unalias: lambda node, index, x: x.at(index),
    ops.full: lambda node, index, shape, value, dtype, device: simplify.constant(value, dtype),
    ops.iota: lambda node, index, length, dtype, device: simplify.index(index[0], dtype),
    ops.pad: lambda node, index, x, *args: None if 0 in x.meta.shape else padded(x, *args).at(index),
    ops.take: lambda node, index, *args: taken(*args).at(index),
    ops.cat: _concatenated,
    ops.cumsum: _running_sum,
}


def _value_if(element: Op, axis: Symbol, position: Size) -> float:
    """The element wherever the axis has that position, if it is one number there. Otherwise NaN."""

    def simplified(op: Op) -> Op | None:
        if isinstance(op, IndexValue):
            return simplify.index(op.size, op.dtype)
        if isinstance(op, Elementwise) and op.prim is not ops.bounds_check:
            return _applied(op.prim, op.dtype, *op.inputs)
        return None

    [result] = rewritten(substituted([element], {axis: position}), simplified)
    return result.value if isinstance(result, Constant) else math.nan


def pattern_of(elements: Elements, bias: Node, scores: Sequence[Size]) -> Pattern | None:
    """What is sure of a bias that is added to scores of that shape."""
    meta = bias.tensor
    if 0 in scores:
        return None
    axes, index = new_axes(scores, "score")
    element = elements.of(bias).at([0 if n == 1 else i for n, i in zip(meta.shape, index[-meta.ndim :], strict=True)])
    if isinstance(element, Constant):
        return Pattern.ALL if element.value == 0 else None
    if meta.ndim > 1 and meta.shape[-2] != 1 and element.symbols.isdisjoint(expr.symbols(index[-2])):
        return Pattern.ONE_ROW
    # With unequal lengths the libraries disagree on where the diagonal lies.
    return _triangle(element, *axes[-2:]) if scores[-2] == scores[-1] != 1 else None


@functools.lru_cache(maxsize=1)  # a model's layers share their mask
def _triangle(element: Op, query: Symbol, key: Symbol) -> Pattern | None:
    distance = Symbol("distance", limit=key.limit).expr
    above = _value_if(element, key, query.expr + 1 + distance)
    if not above <= HIDING_BIAS:
        return None
    if _value_if(element, query, key.expr + distance) == 0:
        return Pattern.CAUSAL
    # A finite bias hides a key only from a row that has a visible one.
    return Pattern.WITHIN_CAUSAL if above == -math.inf or _value_if(element, query, key.expr) == 0 else None
