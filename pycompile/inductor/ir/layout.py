"""Chooses the order of dimensions in memory, wherever eager's strides do not bind."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.regions import Region
from pycompile.inductor.ir.buffers import BufferKind, Index
from pycompile.inductor.ir.expressions import Op, loads_in
from pycompile.inductor.ir.loops import typical_stride
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, integers_at, sizes_at
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, Symbol

Order = Sequence[int]
Preference = Callable[[Node], bool]

MATRIX_PRODUCTS = (ops.matmul, ops.integer_matmul, ops.biased_matmul, ops.gelu_matmul)


def _order_wanted_by(
    user: Node, node: Node, wanted: Mapping[Node, Order], matrices: Container[Node], prefers_channels_last: Preference
) -> Order | None:
    if user.target is ops.require_strides:
        return layouts.order_of(sizes_at(user, 1))
    if user.target in (ops.convolution, ops.weight_gradient):
        eager_channels_last = user.args[-1]
        channels_last = eager_channels_last or prefers_channels_last(user)
        return layouts.channels_last_order(node.tensor.ndim) if channels_last else range(node.tensor.ndim)
    if user.target is ops.unsqueeze and user in wanted:
        added = integer_at(user, 1)
        return [dim - 1 if dim > added else dim for dim in wanted[user] if dim != added]
    if user.target is ops.permute and user in wanted:
        permutation = integers_at(user, 1)
        return [permutation[dim] for dim in wanted[user]]
    if user.target is ops.reshape and user in wanted and list(wanted[user]) == sorted(wanted[user]):
        return range(node.tensor.ndim)
    if user.target is ops.reshape and user in matrices and user.tensor.ndim < node.tensor.ndim:
        return range(node.tensor.ndim)  # so that the dimensions which it merges have one stride
    return None


def wanted_orders(
    graph: Graph, users: Mapping[Node, list[Node]], prefers_channels_last: Preference
) -> dict[Node, Order]:
    """For each tensor that a consumer needs in a certain order, that order, so that its producer can write it so."""
    wanted: dict[Node, Order] = {}
    matrices: set[Node] = set()  # the operands of matrix products, which take rows or columns first
    of_operands: dict[Region, dict[Node, Order]] = {}
    for node in reversed((*graph.inputs, *graph.nodes)):
        if isinstance(region := node.target, Region):
            if region not in of_operands:
                of_operands[region] = wanted_orders(region.body, region.body.users(), prefers_channels_last)
            for operand, inner in zip(node.operands, region.body.inputs[len(region.symbols) :], strict=True):
                if inner in of_operands[region]:
                    wanted[operand] = of_operands[region][inner]
        if node.target in MATRIX_PRODUCTS or (node.target is ops.permute and node in matrices):
            matrices.update(node.operands)
        orders = (_order_wanted_by(user, node, wanted, matrices, prefers_channels_last) for user in users[node])
        if (order := next((order for order in orders if order is not None), None)) is not None:
            wanted[node] = order
    return wanted


def order_of_reads(value: Op, index: Index) -> list[int]:
    """The order in which the largest buffer that `value` reads lies in memory.

    Intermediates come before inputs of the same size, so that a chosen layout spreads along a residual connection.
    """
    loops = {dim: loop for dim, i in enumerate(index) if isinstance(loop := expr.as_atom(i), Symbol)}
    best_rank = (0, False)
    best_steps: dict[int, float] = {}
    for load in loads_in([value]):
        steps = {dim: step for dim, loop in loops.items() if (step := typical_stride(load.address, loop))}
        reach = expr.hint(expr.product(loops[dim].limit or 1 for dim in steps))
        rank = (reach, load.buffer.kind is not BufferKind.INPUT)
        if rank > best_rank:
            best_rank, best_steps = rank, steps
    ranked = iter(sorted(best_steps, key=lambda dim: -best_steps[dim]))
    return [next(ranked) if dim in best_steps else dim for dim in range(len(index))]


def with_unit_dimensions(shape: Sequence[Size], strides: Sequence[Size | None]) -> tuple[Size, ...]:
    """Fills in strides for the dimensions of size 1, as a contiguous tensor has them."""
    result: list[Size] = []
    following: Size = 1
    for size, step in zip(reversed(shape), reversed(strides), strict=True):
        result.append(following if step is None else step)
        following = result[-1] * size
    return tuple(reversed(result))


def last_offset(meta: TensorMeta) -> Size:
    """Of the last element from the first, in elements."""
    return expr.total((size - 1) * step for size, step in zip(meta.shape, meta.strides, strict=True))


def agree(shape: Sequence[Size], a: Sequence[Size], b: Sequence[Size]) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def dense_counterpart(shape: Sequence[Size], strides: Sequence[Size]) -> tuple[Size, ...]:
    """The strides themselves if they are dense, and otherwise dense ones in the same order."""
    ranked = iter(dim for dim in layouts.order_of(strides) if strides[dim] != 0)
    dense = layouts.dense(shape, [dim if step == 0 else next(ranked) for dim, step in enumerate(strides)])
    return tuple(strides) if 0 in shape or agree(shape, strides, dense) else dense


def is_dense(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Unlike its namesake among eager's rules, it adds no guard."""
    return agree(shape, strides, dense_counterpart(shape, strides))
