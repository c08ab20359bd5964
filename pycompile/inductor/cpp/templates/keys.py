"""Finds the keys and values of attention where they lie, before eager's layout and before their heads are repeated."""

from __future__ import annotations

from pycompile.graph import Node
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import new_axes
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import reshaped, viewed
from pycompile.prims import ops


def keys_and_values(ctx: Lowering, key: Node, value: Node) -> tuple[Lazy, Lazy]:
    """The operands for a template, which takes any strides and grouped heads. The copies for ATen are then dead."""
    operands = _unpinned(ctx, key), _unpinned(ctx, value)
    heads = key.tensor.shape[1]
    divisors = [n for n in range(heads, 1, -1) if heads % n == 0] if isinstance(heads, int) else []
    for repeats in divisors:
        if (keys := _distinct(operands[0], repeats)) and (values := _distinct(operands[1], repeats)):
            return keys, values
    return operands


def _unpinned(ctx: Lowering, node: Node) -> Lazy:
    """A write in place may have dropped the value from before `require_strides`."""
    earlier = ctx.values.get(node.operand(0)) if node.target is ops.require_strides else None
    return earlier if isinstance(earlier, Lazy) else ctx.tensor(node)


def _distinct(x: Lazy, repeats: int) -> Lazy | None:
    """The first of each run of so many heads, if all the heads of a run are the same."""
    batches, heads, *rest = x.meta.shape
    runs = reshaped(x, (batches, heads // repeats, repeats, *rest))
    index = new_axes(runs.meta.shape, "i")[1]
    if runs.at(index) is not runs.at(ops.replaced(index, 2, 0)):
        return None
    return reshaped(viewed(runs, ops.narrow, 2, 0, 1, 1), (batches, heads // repeats, *rest))
