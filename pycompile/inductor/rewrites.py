"""Peephole rewrites of the graph of primitives, which run before lowering. `REWRITES` is their table.

A rule takes the rewriter, the target and a node of the old graph. It gives a replacement of the same shape and dtype,
made by calling primitives, or None. It asks what the target can do, and never which one it is.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from pycompile.graph import Graph, Node, map_nodes
from pycompile.inductor.lowering.contractions import suits_loops
from pycompile.inductor.passes.rewriter import Rewriter, replace_nodes
from pycompile.inductor.target import Target, Targets
from pycompile.prims import ops
from pycompile.prims.core import FLOATS, Prim, Value
from pycompile.symbolic.expr import hint

Rewrite = Callable[[Rewriter, Target, Node], Value | None]

ALIGNMENT = 8  # 16-bit elements. Tensor cores are several times faster on rows of whole 16 bytes.
PAD_THRESHOLD = 256  # rows, columns and depth


def pad_unaligned_matmul(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Pads the depth and the columns of a large product of 16-bit matrices with zeros, to whole aligned rows."""
    if ops.padded_matmul not in target.rules or node.tensor.ndim != 2:
        return None
    a, b = map(rewriter.value, node.operands)
    rows = a.shape[0]
    depth, columns = b.shape
    if a.dtype.itemsize != 2 or not isinstance(depth, int) or not isinstance(columns, int):
        return None
    deeper = -depth % ALIGNMENT
    wider = -columns % ALIGNMENT
    if not (deeper or wider) or min(hint(rows), depth, columns) < PAD_THRESHOLD:
        return None
    if deeper:
        a = ops.pad(a, ((0, 0), (0, deeper)), 0)
    return ops.padded_matmul(a, ops.pad(b, ((0, deeper), (0, wider)), 0), columns)


def fuse_lone_bias(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Has a matrix product add its bias, if no kernel follows that would add it for free."""
    if ops.biased_matmul not in target.rules or node.tensor.ndim != 2:
        return None
    first, second = node.operands
    product, rows = (first, second) if first.target is ops.matmul else (second, first)
    if rewriter.counterpart(product).target is not ops.matmul or rows.target is not ops.expand:
        return None
    usage = rewriter.usage
    if usage.users[product] != [node] or product in usage.outputs or suits_loops(product, can_stream=True):
        return None
    a, b = map(rewriter.value, product.operands)
    bias = rows.operand(0)
    if bias.target is ops.convert:
        bias = bias.operand(0)
    if bias.tensor.shape != node.tensor.shape[1:] or bias.tensor.dtype != a.dtype:
        return None
    rounded = next((user for user in usage.users[node] if user.target is ops.convert), node)
    loses_precision = rounded is node and a.dtype != node.tensor.dtype  # the library rounds to its operands' dtype
    if loses_precision or not usage.ends_up_stored(rounded):
        return None
    return ops.biased_matmul(a, b, rewriter.value(bias))


def widen_accumulating_put(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Accumulates in 32 bits, where the target cannot add to narrower elements."""
    accumulates = node.args[3]
    if not accumulates or target.accumulates(node.tensor.dtype):
        return None
    x = rewriter.value(node.operand(0))
    picks = map_nodes(rewriter.value, node.args[1])
    values = rewriter.value(node.operand(2))
    wide = torch.float32 if x.dtype in FLOATS else torch.int32
    return ops.put(x.to(wide), picks, values.to(wide), True).to(x.dtype)


# For each primitive, the rules that are tried on its nodes, in order.
REWRITES: dict[Prim, list[Rewrite]] = {
    ops.add: [fuse_lone_bias],
    ops.matmul: [pad_unaligned_matmul],
    ops.put: [widen_accumulating_put],
}


def rewrite(graph: Graph, targets: Targets) -> Graph:
    """The pass: gives each node to its rules, and takes the first replacement."""

    def first_match(rewriter: Rewriter, node: Node) -> Value | None:
        for rule in REWRITES.get(node.target, ()) if isinstance(node.target, Prim) else ():
            if (replacement := rule(rewriter, targets[node.tensor.device], node)) is not None:
                return replacement
        return None

    return replace_nodes(graph, first_match)
