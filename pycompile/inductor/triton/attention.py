"""The operands of the library's attention, which reads any tensor whose rows are contiguous and aligned."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pycompile.graph import Node
from pycompile.inductor.ir.buffers import BufferKind
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.rules import require_strides
from pycompile.prims.alignment import ROW_MULTIPLE
from pycompile.prims.decompositions.helpers import aten
from pycompile.runtime.gpu.copies import call_aligned
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size

# Where each takes the query, the key and the value.
PROJECTIONS: dict[object, slice] = {
    getattr(aten, f"_scaled_dot_product_{kind}_attention{suffix}").default: slice(first, first + 3)
    for kind in ("flash", "efficient", "cudnn")
    for suffix, first in (("", 0), ("_backward", 1))
}


def operand_of_call(ctx: Lowering, node: Node, x: Lazy, strides: Sequence[Size]) -> Lazy:
    """A slice of a joint projection stays where it is, even if eager's has been made contiguous."""
    users = ctx.usage.users[node]
    is_projection = node not in ctx.usage.outputs and all(_is_projection(node, user) for user in users)
    view = x.in_memory() if is_projection else None
    if view and _suits_attention(view, strides):
        steps = [
            eager if size == 1 else step
            for size, step, eager in zip(x.meta.shape, view.meta.strides, strides, strict=True)
        ]
        return Pinned(Strided(view.buffer, view.meta._replace(strides=tuple(steps))))
    return require_strides(ctx, node, x, strides)


def attention(ctx: Lowering, node: Node, *args: object, **kwargs: object) -> object:
    """The call. Only at run time can it be known whether a slice of an input is aligned."""
    assert node.target is not None
    place = PROJECTIONS[node.target]
    slices = [
        x.view.buffer
        for x, operand in zip(args[place], node.args[place], strict=True)
        if isinstance(x, Pinned) and isinstance(operand, Node) and x.view.meta.strides != operand.tensor.strides
    ]
    needs_check = any(buffer.kind is BufferKind.INPUT for buffer in slices)
    function = functools.partial(call_aligned, node.target, place) if needs_check else node.target
    return ctx.call(function, args, kwargs, node.meta, may_keep=False)


def _is_projection(node: Node, user: Node) -> bool:
    place = PROJECTIONS.get(user.target)
    return place is not None and not any(x is node for x in (*user.args[: place.start], *user.args[place.stop :]))


def _suits_attention(view: Strided, eager: Sequence[Size]) -> bool:
    """The dimensions must be in eager's order, which the results follow."""
    meta = view.meta
    kept = [dim for dim, size in enumerate(meta.shape) if size != 1]
    ours, theirs = (layouts.order_of([strides[dim] for dim in kept]) for strides in (meta.strides, eager))
    steps = [meta.offset, *[meta.strides[dim] for dim in kept[:-1]]]
    is_aligned = all(expr.exact_quotient(step, ROW_MULTIPLE) is not None for step in steps)
    return list(ours) == list(theirs) and meta.strides[-1] == 1 and 0 not in steps[1:] and is_aligned
