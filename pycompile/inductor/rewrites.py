"""Peephole rewrites of the graph of primitives, which run before lowering. `REWRITES` is their table.

A rule takes the rewriter, the target and a node of the old graph. It gives a replacement of the same shape and dtype,
made by calling primitives, or None. It asks what the target can do, and never which one it is.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from pycompile.graph import Graph, Node, map_nodes, nodes_in
from pycompile.inductor.gelu import argument_of_gelu
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.lowering.contractions import suits_loops
from pycompile.inductor.outer_products import contract_outer_products, factor_squared_norms
from pycompile.inductor.passes.rewriter import Rewriter, replace_nodes
from pycompile.inductor.target import Target, Targets
from pycompile.inductor.tensor_cores import align_operands, skip_rounding_of_gradient
from pycompile.inductor.volumes import (
    fold_depth,
    fold_depth_of_gradient,
    multiply_patches,
    multiply_patches_for_gradient,
)
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, integers_at
from pycompile.prims.core import FLOATS, Prim, Value
from pycompile.prims.decompositions.helpers import along
from pycompile.symbolic.expr import hint
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

Rewrite = Callable[[Rewriter, Target, Node], Value | None]

MIN_GELU_ROWS = 512  # with fewer, a kernel of ours may be faster, and takes any epilogue


def fuse_lone_bias(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Has a matrix product add its bias, if no kernel follows that would add it for free."""
    operands = _product_and_bias(rewriter, node) if ops.biased_matmul in target.rules else None
    if operands is None:
        return None
    usage = rewriter.usage
    users = usage.users[node]
    is_only_converted = len(users) == 1 and users[0].target is ops.convert and node not in usage.outputs
    rounded = users[0] if is_only_converted else node
    loses_precision = rounded.tensor.dtype != operands[0].dtype  # the library rounds to its operands' dtype
    if loses_precision or not usage.ends_up_stored(rounded):
        return None
    return _in_place_of(node, ops.biased_matmul(*operands))


def fuse_gelu(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Has a large matrix product add its bias and apply GELU's tanh form, which is the one that the library has."""
    if ops.gelu_matmul not in target.rules or node.tensor.dtype.itemsize != 2 or node.operand(0).target is not ops.mul:
        return None
    total = argument_of_gelu(rewriter.usage, node) if rewriter.usage.ends_up_stored(node) else None
    if total is None or (operands := _product_and_bias(rewriter, total)) is None:
        return None
    a, b, _ = operands
    is_large = hint(a.shape[0]) >= MIN_GELU_ROWS and b.shape[1] % GPU_VECTOR_LENGTH == 0
    return _in_place_of(node, ops.gelu_matmul(*operands)) if is_large and a.dtype == node.tensor.dtype else None


def _product_and_bias(rewriter: Rewriter, node: Node) -> tuple[Value, Value, Value] | None:
    """Both matrices and the vector, if the sum is that of a product and a bias."""
    first, second = node.operand(0), node.operand(1)
    result, rows = (second, first) if first.target is ops.expand else (first, second)
    product = _product_beneath(rewriter.usage, result)
    if product is None or rewriter.counterpart(product).target is not ops.matmul or rows.target is not ops.expand:
        return None
    if product.tensor.ndim != 2 or suits_loops(product, can_stream=True):
        return None
    a, b = map(Value, rewriter.counterpart(product).operands)
    bias = rows.operand(0)
    if bias.target is ops.convert:
        bias = bias.operand(0)
    if not bias.tensor.shape == b.shape[1:] == node.tensor.shape[-1:] or bias.tensor.dtype != a.dtype:
        return None
    return a, b, rewriter.value(bias)


def _in_place_of(node: Node, matrix: Value) -> Value:
    result = matrix.to(node.tensor.dtype)
    return result if result.shape == node.tensor.shape else ops.reshape(result, node.tensor.shape)


def _product_beneath(usage: Usage, node: Node) -> Node | None:
    """The product that only this node shows, if any: reshaped, or rounded to its operands' dtype."""
    dtypes: set[torch.dtype] = set()
    while len(usage.users[node]) == 1 and node not in usage.outputs:
        if node.target is ops.matmul:
            return node if dtypes <= {node.tensor.dtype, node.operand(0).tensor.dtype} else None
        if node.target not in (ops.reshape, ops.convert):
            break
        dtypes.add(node.tensor.dtype)
        node = node.operand(0)
    return None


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


def scatter_into_addend(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Scatters into the other term of a sum, and not into zeros. The gradient of a tied embedding is such a sum.

    That term must be a gradient or a product. A running total would absorb many small terms that come one by one.
    """
    if node.tensor.dtype not in FLOATS or not target.accumulates(node.tensor.dtype):
        return None
    for scatter, other in ((node.operand(1), node.operand(0)), (node.operand(0), node.operand(1))):
        accumulates = scatter.target is ops.put and scatter.args[3]
        is_product = _without(other, ops.permute, ops.reshape, ops.convert).target is ops.matmul
        if not accumulates or scatter is other or not (node.provenance.backward or is_product):
            continue
        zeros, usage = scatter.operand(0), rewriter.usage
        is_zero = zeros.target is ops.full and zeros.args[1] == 0
        if is_zero and len(usage.users[scatter]) == 1 and scatter not in usage.outputs:
            start = rewriter.value(other) + rewriter.value(zeros)  # which clears the sign of a zero
            return ops.put(start, map_nodes(rewriter.value, scatter.args[1]), rewriter.value(scatter.operand(2)), True)
    return None


def select_among_pieces(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Turns a concatenation of a few equal pieces, as in rotary embeddings, into a choice that its consumers inline.

    Each element then computes all the pieces, at an index that still lets it load whole vectors.
    """
    pieces = [rewriter.value(piece) for piece in nodes_in(node.args[0])]
    dim = integer_at(node, 1)
    if len(pieces) > target.storage.most_inlined_pieces or any(piece.shape != pieces[0].shape for piece in pieces):
        return None
    if 0 in node.tensor.shape or rewriter.usage.ends_up_stored(node):
        return None
    number = along(ops.iota(len(pieces), torch.int32, node.tensor.device), dim, node.tensor.ndim + 1)
    result = ops.unsqueeze(pieces[-1], dim)
    for at, piece in enumerate(pieces[:-1]):
        result = ops.where(ops.eq(number, at), ops.unsqueeze(piece, dim), result)
    return ops.reshape(result, node.tensor.shape)


def mark_variance(rewriter: Rewriter, target: Target, node: Node) -> Value | None:
    """Marks the terms of a variance, which can then be summed in the same pass as the mean.

    That pass turns an infinity into NaN, which is right only for a deviation from the element's own mean.
    """
    if ops.squared_deviation not in target.rules or node.tensor.dtype not in (torch.float32, torch.float64):
        return None
    difference = node.operand(0)
    if difference is not node.operand(1) or difference.target is not ops.sub:
        return None
    x, spread = difference.operand(0), difference.operand(1)
    if spread.target is not ops.expand:
        return None
    mean = _without(spread.operand(0), ops.unsqueeze, ops.reshape, ops.convert)
    if mean.target is not ops.div or mean.operand(1).target is not ops.full:
        return None
    total = _without(mean.operand(0), ops.unsqueeze, ops.reshape)
    if total.target is not ops.sum or _without(total.operand(0), ops.convert) is not _without(x, ops.convert):
        return None
    kept = tuple(1 if dim in integers_at(total, 1) else size for dim, size in enumerate(x.tensor.shape))
    given = spread.operand(0).tensor.shape
    if (1,) * (len(kept) - len(given)) + given != kept:
        return None
    return ops.squared_deviation(rewriter.value(x), rewriter.value(spread))


def _without(node: Node, *prims: Prim) -> Node:
    """What is beneath any number of these primitives."""
    while node.target in prims:
        node = node.operand(0)
    return node


# For each primitive, the rules that are tried on its nodes, in order.
REWRITES: dict[Prim, list[Rewrite]] = {
    ops.add: [fuse_lone_bias, scatter_into_addend],
    ops.cat: [select_among_pieces],
    ops.convert: [fuse_gelu, skip_rounding_of_gradient],
    ops.convolution: [multiply_patches, fold_depth],
    ops.matmul: [contract_outer_products, align_operands],
    ops.mul: [mark_variance],
    ops.put: [widen_accumulating_put],
    ops.sum: [factor_squared_norms],
    ops.weight_gradient: [multiply_patches_for_gradient, fold_depth_of_gradient],
}


def rewrite(graph: Graph, targets: Targets) -> Graph:
    """The pass: gives each node to its rules, and takes the first replacement."""

    def first_match(rewriter: Rewriter, node: Node) -> Value | None:
        for rule in REWRITES.get(node.target, ()) if isinstance(node.target, Prim) else ():
            if (replacement := rule(rewriter, targets[node.tensor.device], node)) is not None:
                return replacement
        return None

    return replace_nodes(graph, first_match)
