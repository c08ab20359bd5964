"""Which tensors C++ kernels store. A stored one mostly shrinks to a row in the cache, so little is computed twice."""

from __future__ import annotations

import torch

from pycompile.graph import Node
from pycompile.graph.operators import Kind
from pycompile.inductor.ir.lazy import LOAD_COST, Lazy
from pycompile.inductor.ir.usage import Usage, is_widening
from pycompile.inductor.lowering.rules import MAX_UNROLLED
from pycompile.inductor.target import Storage
from pycompile.prims import ops
from pycompile.symbolic.expr import Size, hint

# Costs are in simple vector instructions.
SHARE_THRESHOLD = 5  # a tensor that costs this much is stored, if it has several users
HOIST_THRESHOLD = LOAD_COST + 2  # or this much, if each of its elements is read many times
MAX_LENGTH = 120
MAX_VIEW_LENGTH = 160  # storing a view can take far more memory than storing what it shows


def _has_shared_widening(usage: Usage, node: Node) -> bool:
    """Whether the tensor, or a view of it, is widened for several users."""
    return any(
        _has_shared_widening(usage, user) if user.kind is Kind.VIEW else is_widening(user) and usage.uses[user] > 1
        for user in usage.users[node]
    )


def _is_product(node: Node) -> bool:
    """Whether the node shows the sums of a product, with or without a bias."""
    if node.target is ops.add and node.operand(1).target is ops.expand:
        node = node.operand(0)
    while node.target in (ops.reshape, ops.permute):
        node = node.operand(0)
    return node.kind is Kind.PRODUCT


def _is_kept_narrow(usage: Usage, node: Node, value: Lazy) -> bool:
    """Whether 16-bit floats are stored, so that float32 is not: neither their widening nor a product's sums.

    If only the product's epilogue reads them, they never leave its registers.
    """
    if node.kind is Kind.VIEW or node.tensor.dtype not in (torch.bfloat16, torch.float16):
        return False
    if node.target is ops.convert and _is_product(node.operand(0)):
        forms = [node, *filter(is_widening, usage.users[node])]
        if not any(map(usage.ends_up_stored, forms)):  # or its reader stores it, in the layout that it needs
            return True
    return value.cost + ops.convert.cost >= SHARE_THRESHOLD and _has_shared_widening(usage, node)


def _window_size(usage: Usage, node: Node) -> Size:
    """The number of elements in each of the windows that slide over a tensor, in all dimensions."""
    windows = next((user for user in usage.users[node] if user.target is ops.windows), None)
    return windows.tensor.shape[-1] * _window_size(usage, windows) if windows else 1


def _is_shared(usage: Usage, node: Node, value: Lazy) -> bool:
    if _is_kept_narrow(usage, node, value):
        return True
    if node.target is ops.pad and hint(_window_size(usage, node)) > MAX_UNROLLED:  # no peeling reaches such a loop
        return True
    is_reused = node.kind is not Kind.VIEW and usage.uses[node] > 1
    return is_reused and (value.cost >= SHARE_THRESHOLD or usage.ends_up_stored(node))


STORAGE = Storage(
    is_shared=_is_shared,
    is_hoisted=lambda value, readings: value.cost >= HOIST_THRESHOLD,
    is_too_long=lambda node, value: value.length > (MAX_VIEW_LENGTH if node.kind is Kind.VIEW else MAX_LENGTH),
    unrolls=lambda value, count: count * value.length <= MAX_LENGTH,
    most_inlined_pieces=0,
)
