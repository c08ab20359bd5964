"""Which tensors Triton kernels store. A GPU runs about ten instructions while it moves a byte, so it goes by bytes."""

from __future__ import annotations

from collections import Counter

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Load, Op, walk
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import points
from pycompile.inductor.ir.usage import Usage, is_widening
from pycompile.inductor.target import Storage
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import hint

INSTRUCTIONS_PER_BYTE = 10
COSTS = {ops.div.name: 12, ops.sqrt.name: 12}  # where a GPU's differ from a CPU's: it rounds these in software
# Instructions that are not worth a launch, however often an element is read: with loads among them, and without.
HOIST_THRESHOLD = 10
INDEX_HOIST_THRESHOLD = 30
REARRANGEMENTS = (ops.reshape, ops.permute, ops.unsqueeze)
MAX_LENGTH = 300  # distinct operations
MAX_DEPTH = 120
MAX_VIEW_DEPTH = 160  # storing a view can take far more memory than storing what it shows


def _ops(value: Lazy) -> list[Op]:
    return [] if 0 in value.meta.shape else walk([value.any_element()])


def _instructions(value: Lazy) -> int:
    """For one element. Unlike `Lazy.cost`, it counts a common subexpression once."""
    return sum(COSTS.get(op.name, op.cost) for op in _ops(value) if op.symbols)


def elements_read(value: Lazy) -> dict[Buffer, int]:
    elements: Counter[Buffer] = Counter()
    for load in (op for op in _ops(value) if isinstance(op, Load)):
        elements[load.buffer] += hint(points(axis for axis in expr.symbols(load.address) if axis.limit is not None))
    return {x: min(count, hint(x.meta.numel)) for x, count in elements.items()}


def _bytes_read(value: Lazy) -> int:
    return sum(count * x.meta.dtype.itemsize for x, count in elements_read(value).items())


def _is_stored_as_a_view(usage: Usage, node: Node) -> bool:
    """Whether its only user rearranges it. That view is stored instead, in the shape that the readers share."""
    users = usage.users[node]
    return node not in usage.outputs and len(users) == 1 and users[0].target in REARRANGEMENTS


def _is_repeated(value: Lazy) -> bool:
    axes = [symbol for op in _ops(value)[-1:] for symbol in op.symbols if symbol.limit is not None]
    return points(axes) != value.meta.numel


def _is_shared(usage: Usage, node: Node, value: Lazy) -> bool:
    """Each reader computes the tensor anew, unless the first stores it and the others load it."""
    readers = usage.readers[node]
    passes = sum(readers.shares.values())
    if passes <= 1 or _is_stored_as_a_view(usage, node) or (node.kind is Kind.VIEW and _is_repeated(value)):
        return False
    if readers.needs_memory or is_widening(node):
        return readers.needs_memory
    count = hint(value.meta.numel)
    computing = max(_bytes_read(value), count * _instructions(value) / INSTRUCTIONS_PER_BYTE)
    return (passes - 1) * computing > passes * count * value.meta.dtype.itemsize


def _is_hoisted(value: Lazy, readings: float) -> bool:
    instructions = _instructions(value)
    saved = (readings - 1) * instructions / INSTRUCTIONS_PER_BYTE
    return (
        instructions > (HOIST_THRESHOLD if _bytes_read(value) else INDEX_HOIST_THRESHOLD)
        and saved > 2 * value.meta.dtype.itemsize
    )


def _is_too_long(node: Node, value: Lazy) -> bool:
    if value.depth > (MAX_VIEW_DEPTH if node.kind is Kind.VIEW else MAX_DEPTH):
        return True
    return node.kind is not Kind.VIEW and value.length > MAX_LENGTH and len(_ops(value)) > MAX_LENGTH


STORAGE = Storage(
    is_shared=_is_shared,
    is_hoisted=_is_hoisted,
    is_too_long=_is_too_long,
    unrolls=lambda value, count: count * len(_ops(value)) <= MAX_LENGTH,
    most_inlined_pieces=3,
)
