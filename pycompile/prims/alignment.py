"""Operands that a library refuses unless each of their rows starts at an aligned address."""

from __future__ import annotations

from pycompile.graph import Node, TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value
from pycompile.prims.decompositions.helpers import aten
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import ceildiv
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

# The positions of attention's masks. Eager pads their rows, and so leaves gaps that `require_strides` would close.
ALIGNED_OPERANDS: dict[object, int] = {
    aten._scaled_dot_product_efficient_attention.default: 3,
    aten._scaled_dot_product_efficient_attention_backward.default: 4,
}


def with_aligned_rows(x: Value, eager: TensorMeta) -> Value:
    """The tensor in memory, with padded rows. What is repeated in eager is stored once."""
    repeated = [dim for dim, step in enumerate(eager.strides[:-1]) if step == 0]
    for dim in repeated:
        x = ops.narrow(x, dim, 0, 1, 1)
    width = x.shape[-1]
    if (padding := ceildiv(width, GPU_VECTOR_LENGTH) * GPU_VECTOR_LENGTH - width) != 0:
        x = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)], 0)
    strides = layouts.dense(x.shape)
    steps = [0 if dim in repeated else step for dim, step in enumerate(strides)]
    return ops.as_strided(ops.require_strides(x, strides), eager.shape, steps, 0)


def before_alignment(op: object, mask: Node) -> Node:
    """What has the elements of the operator's mask at the same positions, and broadcasts to it."""
    return mask.operand(0) if op in ALIGNED_OPERANDS else mask
