"""Lowers products, convolutions and attention for C++, each by a template or by ATen."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pycompile.graph import Node
from pycompile.inductor.cpp.templates import attention, convolution, direct, double, matmul
from pycompile.inductor.cpp.templates.choices import Choices, is_library_faster
from pycompile.inductor.cpp.templates.planar import Shapes
from pycompile.inductor.ir.expressions import Load
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import new_axes, stride_along
from pycompile.inductor.lowering import contractions
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.passes.tiling import MIN_VECTOR_LOOP
from pycompile.inductor.target import Rule
from pycompile.prims import ops
from pycompile.prims.decompositions.helpers import aten
from pycompile.symbolic.expr import hint


def _template_or_library(
    templates: Callable[..., Choices],
    library: Rule,
    ctx: Lowering,
    node: Node,
    first: Lazy,
    *args: object,
    spare: Choices | None = None,
    avoids_library: bool = False,
    **kwargs: object,
) -> object:
    found = templates(ctx, node, first, *args, **kwargs)
    call: Choices = {"library": lambda: library(ctx, node, first, *args, **kwargs)}
    if avoids_library:
        return contractions.choose(ctx, node, found | (spare or {}) | call)
    prefers_library = is_library_faster(ctx.target_for(first.meta).isa, first.meta.dtype, found)
    return contractions.choose(ctx, node, (call | found if prefers_library else found | call) | (spare or {}))


def _convolution(
    planar: Callable[..., Choices],
    channels_last: Callable[..., Choices],
    library: Rule,
    ctx: Lowering,
    node: Node,
    first: Lazy,
    *args: object,
) -> object:
    """The templates for the layout that does not suit the shapes come last, for autotuning to try."""
    shapes = Shapes.of(node)
    is_planar = shapes.is_planar or (shapes.is_thin and natural_order(first)[-1] != 1)
    suited, others = (planar, channels_last) if is_planar else (channels_last, planar)
    spare = others(ctx, node, first, *args)
    # With AMX, oneDNN leaves the gradients of the taps that meet only padding unwritten.
    is_unsafe = shapes.is_narrow and shapes.dtype.itemsize == 2
    return _template_or_library(suited, library, ctx, node, first, *args, spare=spare, avoids_library=is_unsafe)


def _as_it_is(ctx: Lowering, node: Node, *args: object, **kwargs: object) -> object:
    assert node.target is not None
    return ctx.call(node.target, args, kwargs, node.meta)


def _is_scattered(x: Lazy) -> bool:
    """Many matrices in memory, whose rows or columns have no stride, as with the patches of an image."""
    if min(map(hint, x.meta.shape[-2:])) < MIN_VECTOR_LOOP or hint(x.meta.numel) < contractions.SMALL_MATRIX:
        return False
    loops, index = new_axes(x.meta.shape, "i")
    element = x.at(index)
    return isinstance(element, Load) and any(stride_along(element.address, loop) is None for loop in loops[-2:])


def _quantized_or(otherwise: Rule, ctx: Lowering, node: Node, *args: object) -> object:
    """Lowers a product by the template for quantized operands, if that takes it."""
    if ctx.holds_bytes:
        from pycompile.inductor.cpp.templates import quantized  # late, to shorten the cold start of other graphs

        if result := quantized.RULES[node.target](ctx, node, *args):
            return result
    return otherwise(ctx, node, *args)


def matrix_product(ctx: Lowering, node: Node, a: Lazy, b: Lazy) -> object:
    if contractions.suits_loops(node, matmul.suits_gemv(a, b), lambda: _is_scattered(a) or _is_scattered(b)):
        return contractions.as_loops(ctx, node)
    templates = double.choices if a.meta.dtype == torch.float64 else matmul.choices
    return _template_or_library(templates, contractions.matmul_by_library, ctx, node, a, b)


# For each kind of attention, its templates and the call of ATen that can stand in for them.
ATTENTIONS: dict[object, tuple[Callable[..., Choices], Rule]] = {
    ops.flex_attention: (attention.flex_choices, contractions.flex_attention_by_library),
    aten._scaled_dot_product_flash_attention_for_cpu.default: (attention.choices, _as_it_is),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (attention.gradient_choices, _as_it_is),
}
RULES: dict[object, Rule] = {
    ops.matmul: matrix_product,
    ops.integer_matmul: contractions.integer_matmul,
    ops.convolution: functools.partial(
        _convolution, direct.choices, convolution.choices, contractions.convolution_by_library
    ),
    ops.weight_gradient: functools.partial(
        _convolution, direct.gradient_choices, convolution.gradient_choices, contractions.weight_gradient_by_library
    ),
    **{operator: functools.partial(_template_or_library, *choices) for operator, choices in ATTENTIONS.items()},
}
RULES |= {
    prim: functools.partial(_quantized_or, RULES[prim]) for prim in (ops.matmul, ops.integer_matmul, ops.convolution)
}
