"""Which tensors C++ kernels store. A stored one mostly shrinks to a row in the cache, so little is computed twice."""

from __future__ import annotations

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.lazy import LOAD_COST, Lazy
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.target import Storage

# Costs are in simple vector instructions.
SHARE_THRESHOLD = 5  # a tensor that costs this much is stored, if it has several users
HOIST_THRESHOLD = LOAD_COST + 2  # or this much, if each of its elements is read many times
MAX_LENGTH = 120
MAX_VIEW_LENGTH = 160  # storing a view can take far more memory than storing what it shows


def _is_shared(usage: Usage, node: Node, value: Lazy) -> bool:
    is_reused = node.kind is not Kind.VIEW and usage.uses[node] > 1
    return is_reused and (value.cost >= SHARE_THRESHOLD or usage.ends_up_stored(node))


STORAGE = Storage(
    is_shared=_is_shared,
    is_hoisted=lambda value, readings: value.cost >= HOIST_THRESHOLD,
    is_too_long=lambda node, value: value.length > (MAX_VIEW_LENGTH if node.kind is Kind.VIEW else MAX_LENGTH),
    unrolls=lambda value, count: count * value.length <= MAX_LENGTH,
    most_inlined_pieces=0,
)
