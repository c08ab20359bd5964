"""The operands of the library's attention, which reads any tensor whose rows are contiguous and aligned."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pycompile.graph import Node, TensorMeta, leaves_of
from pycompile.inductor.ir.buffers import BufferKind
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.rules import require_strides
from pycompile.prims.decompositions.helpers import aten
from pycompile.runtime.gpu.copies import call_aligned
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size
from pycompile.symbolic.strides import GPU_VECTOR_LENGTH
from pycompile.tracing.schemas import argument_names

# Where each takes the query, the key and the value.
PROJECTIONS: dict[object, slice] = {
    getattr(aten, f"_scaled_dot_product_{kind}_attention{suffix}").default: slice(first, first + 3)
    for kind in ("flash", "efficient", "cudnn")
    for suffix, first in (("", 0), ("_backward", 1))
}
CUDNN_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
# The backwards whose gradients are laid out like their operands.
PRESERVE_LAYOUTS = (aten._scaled_dot_product_flash_attention_backward.default, CUDNN_BACKWARD)


def operand_of_call(ctx: Lowering, node: Node, x: Lazy, strides: Sequence[Size]) -> Lazy:
    """A slice of a joint projection stays where it is, even if eager's has been made contiguous."""
    users = ctx.usage.users[node]
    is_projection = node not in ctx.usage.outputs and all(_is_projection(node, user) for user in users)
    view = x.in_memory() if is_projection else None
    is_query = view and any(node is user.args[PROJECTIONS[user.target].start] for user in users)
    if view and _has_aligned_rows(view.meta) and (not is_query or _has_order(view.meta, strides)):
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
    views = [x.view for x in leaves_of(Pinned, args[place])]
    needs_check = any(map(_may_be_misaligned, views))
    function = functools.partial(call_aligned, node.target, place) if needs_check else node.target
    if node.target is CUDNN_BACKWARD:
        args = _with_a_plan_of_its_own(ctx, args)
    meta = node.meta
    if node.target in PRESERVE_LAYOUTS:
        meta = tuple(x._replace(strides=layouts.preserved(x.shape, x.strides)) for _, x in views)
    return ctx.call(function, args, kwargs, meta, may_keep=False)


def _with_a_plan_of_its_own(ctx: Lowering, args: tuple[object, ...]) -> tuple[object, ...]:
    """torch 2.11 caches cuDNN's plans without the gradient's strides, and misreads it if an earlier call had others.

    So the gradient always gets one layout, and a dropout of -0.0 keeps our plans apart from eager's, by its bytes.
    """
    gradient, at = args[0], argument_names(CUDNN_BACKWARD).index("dropout_p")
    assert isinstance(gradient, Lazy)
    if args[at] != 0:
        return args
    return Pinned(ctx.in_order(gradient, (0, 2, 1, 3))), *args[1:at], -0.0, *args[at + 1 :]


def _may_be_misaligned(view: Strided) -> bool:
    return view.buffer.kind is BufferKind.INPUT or expr.exact_quotient(view.meta.offset, GPU_VECTOR_LENGTH) is None


def _is_projection(node: Node, user: Node) -> bool:
    place = PROJECTIONS.get(user.target)
    return place is not None and not any(x is node for x in (*user.args[: place.start], *user.args[place.stop :]))


def _has_order(meta: TensorMeta, eager: Sequence[Size]) -> bool:
    """Whether the dimensions are in eager's order. The result follows the query's."""
    kept = [dim for dim, size in enumerate(meta.shape) if size != 1]
    ours, theirs = (layouts.order_of([strides[dim] for dim in kept]) for strides in (meta.strides, eager))
    return ours == theirs


def _has_aligned_rows(meta: TensorMeta) -> bool:
    steps = [step for size, step in zip(meta.shape[:-1], meta.strides, strict=False) if size != 1]
    is_aligned = all(expr.exact_quotient(step, GPU_VECTOR_LENGTH) is not None for step in (meta.offset, *steps))
    return meta.strides[-1] == 1 and 0 not in steps and is_aligned
