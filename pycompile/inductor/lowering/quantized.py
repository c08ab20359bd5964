"""Recognises the operands of products that are integers times scales, however the program spells them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import cast

import torch

from pycompile.graph import Node, nodes_in
from pycompile.graph.operators import Kind
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Index
from pycompile.inductor.ir.expressions import Constant, Load, Op, inputs_of
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, padded, reshaped, taken, viewed
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, prim_of, sizes_at
from pycompile.prims.core import Prim
from pycompile.records import NamedTuple
from pycompile.symbolic import expr

MAX_DEPTH = 24  # of the nodes between the integers and the product
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)


class Quantized(NamedTuple):
    """A tensor that is `(integers - zero_points) * scales`, but for rounding. All three have its shape."""

    integers: Lazy  # int8. For nibbles it is only good for `in_memory`, and its addresses count half bytes.
    are_nibbles: bool = False  # from 0 to 15, two to a byte and the first in the low half
    zero_points: Lazy | None = None
    scales: Lazy | None = None

    def through(self, view: Callable[[Lazy], Lazy]) -> Quantized:
        zero_points, scales = (x and view(x) for x in (self.zero_points, self.scales))
        return Quantized(view(self.integers), self.are_nibbles, zero_points, scales)


def find_quantized(ctx: Lowering, node: Node) -> Quantized | None:
    """The node's value as integers times scales, if it is that."""
    return _find(ctx, RULES, node, MAX_DEPTH, may_scale=True)


def find_quantized_image(ctx: Lowering, node: Node) -> Quantized | None:
    """Also looks through padding. That takes a copy of the integers, which a convolution repays by rereading it."""
    return _find(ctx, RULES | PADDING_RULES, node, MAX_DEPTH, may_scale=True)


def _find(ctx: Lowering, rules: Mapping[object, Rule], node: Node, depth: int, may_scale: bool) -> Quantized | None:
    if node not in ctx.values:  # a write in place has made it stale
        return None
    rule = rules.get(node.target) or rules.get(node.kind)
    find = functools.partial(_find, ctx, rules, depth=depth - 1)
    found = rule(ctx, node, find, may_scale) if rule and depth else None
    # Where the integers are computed, the rules have looked in vain for nibbles.
    if node.tensor.dtype == torch.int8 and not (found and (found.are_nibbles or node.kind is Kind.VIEW)):
        return Quantized(ctx.tensor(node))
    return found


Find = Callable[..., Quantized | None]  # takes an operand, and `may_scale`
Rule = Callable[[Lowering, Node, Find, bool], Quantized | None]


def _view(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    found = find(node.operand(0), may_scale=may_scale)
    if node.target is ops.reshape:
        return found and found.through(lambda x: reshaped(x, node.tensor.shape))
    return found and found.through(lambda x: viewed(x, prim_of(node), *node.args[1:]))


def _convert(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    old, new = node.operand(0).tensor.dtype, node.tensor.dtype
    if new in FLOATS or (new in (torch.int8, *WIDE_INTEGERS) and not old.is_floating_point):
        found = find(node.operand(0), may_scale=may_scale)
        return found if found and (new in FLOATS or new.itemsize >= old.itemsize) else None
    return None


def _scaled(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    if not may_scale or node.tensor.dtype not in FLOATS or not all(x in ctx.values for x in node.operands):
        return None
    for position in (0, 1):
        if found := find(node.operand(position), may_scale=False):
            return found._replace(scales=ctx.tensor(node.operand(1 - position)))
    return None


def _shifted(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    found = find(node.operand(0), may_scale=False)
    if not found or found.zero_points or node.operand(1) not in ctx.values:
        return None
    zero_points, dtype = ctx.tensor(node.operand(1)), node.tensor.dtype
    point = _unwidened(zero_points.any_element())
    is_small = isinstance(point, Constant) and abs(point.value) <= 16
    if dtype in WIDE_INTEGERS:
        may_wrap = not is_small and point.dtype.itemsize > 1
    else:
        may_wrap = dtype not in FLOATS and not (dtype == torch.int8 and found.are_nibbles and is_small)
    return None if may_wrap else found._replace(zero_points=zero_points)


def _masked(op: Op, prim: Prim, number: int) -> Op | None:
    """The `x` of `prim(x, number)`."""
    inputs = inputs_of(op, prim)
    return inputs[0] if inputs and inputs[1] is simplify.constant(number, op.dtype) else None


def _nibbles(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    """The halves of bytes, side by side: `stack((x & 15, x >> 4), -1)`."""
    pieces, dim = list(nodes_in(node.args[0])), integer_at(node, 1)
    if node.tensor.dtype != torch.uint8 or len(pieces) != 2 or not all(x in ctx.values for x in pieces):
        return None
    if any(piece.tensor.shape[dim] != 1 for piece in pieces):
        return None
    low, high = map(ctx.tensor, pieces)
    byte = _masked(low.any_element(), ops.bitwise_and, 15)
    shifted = _masked(high.any_element(), ops.bitwise_and, 15) or high.any_element()
    if not isinstance(byte, Load) or _masked(shifted, ops.bitwise_right_shift, 4) is not byte:
        return None

    def nibble(index: Index) -> Op:
        load = _masked(low.at(ops.replaced(index, dim, 0)), ops.bitwise_and, 15)
        assert isinstance(load, Load)
        return Load.of(load.buffer, expr.recombine(2 * load.address + index[dim]))

    return Quantized(Lazy(node.tensor, nibble), are_nibbles=True)


def _zero_padded(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    found = find(node.operand(0), may_scale=may_scale)
    if not found or found.are_nibbles or node.args[2] != 0:
        return None
    amounts = sizes_at(node, 1)
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))
    return found.through(lambda x: padded(x, margins, 0))


def _gathered(ctx: Lowering, node: Node, find: Find, may_scale: bool) -> Quantized | None:
    """Padding by reflection or replication is a gather."""
    found = find(node.operand(0), may_scale=may_scale)
    if not found or found.are_nibbles or not all(x in ctx.values for x in node.operands):
        return None
    picks = [ctx.tensor(x) if isinstance(x, Node) else x for x in cast("list[Node | int]", node.args[2])]
    return found.through(lambda x: taken(x, node.tensor.shape, picks))


RULES: dict[object, Rule] = {
    Kind.VIEW: _view,
    ops.convert: _convert,
    ops.mul: _scaled,
    ops.sub: _shifted,
    ops.cat: _nibbles,
}
PADDING_RULES: dict[object, Rule] = {ops.pad: _zero_padded, ops.take: _gathered}


def _unwidened(op: Op) -> Op:
    """The value before conversions that cannot have changed it."""
    while source := inputs_of(op, ops.convert):
        old, new = source[0].dtype, op.dtype
        holds_bytes = old in (torch.int8, torch.uint8) and new in (*FLOATS, *WIDE_INTEGERS)
        if not holds_bytes and (old, new) not in simplify.LOSSLESS:
            break
        op = source[0]
    return op


def narrowest(x: Lazy, dtypes: tuple[torch.dtype, ...]) -> Lazy:
    """The numbers in the dtype that they were widened from, if that is one of these, and otherwise in float32."""
    dtype = _unwidened(x.any_element()).dtype
    if dtype not in dtypes:
        return converted(x, torch.float32)
    return Lazy(x.meta._replace(dtype=dtype), lambda index: _unwidened(x.at(index)), [x])
