"""Scaled dot-product attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.cpp.templates import microkernels
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.epilogue import FIRST_ROW, FIRST_UNIT, ROW_STEP, ROWS, STRIDE, UNITS
from pycompile.inductor.cpp.templates.keys import keys_and_values
from pycompile.inductor.cpp.templates.structs import (
    DECODING_PADDING,
    FLOAT_DTYPES,
    MAX_CALLBACK_ARGUMENTS,
    MAX_DECODING_PARTS,
    MAX_DECODING_QUERIES,
    MAX_DECODING_ROWS,
    MAX_HEAD_WIDTH,
    Attention,
    DecodingAttention,
    FlexAttention,
    Heads,
    address_of,
    flattened,
    type_of,
)
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Load, rewritten
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import TILE, Address, Kernel, Nest, Store, Strided, Template
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, viewed
from pycompile.prims import ops
from pycompile.prims.registry import tensors_in
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, Symbol, hint

WRITTEN_ONCE = ("result", "query_gradient")  # and so in their own dtype, where the template's other results are float32


def _fits(query: Lazy, keys: Size) -> bool:
    width = query.meta.shape[3]
    is_plain = query.meta.dtype in FLOAT_DTYPES and 0 not in (*query.meta.shape, keys)
    return is_plain and isinstance(width, int) and width <= MAX_HEAD_WIDTH


def _untyped_heads(view: Strided) -> Heads:
    """A view's place and strides. Dimensions of size 1 get stride 0, which is what broadcasts a mask."""
    steps = [0 if size == 1 else step for size, step in zip(view.meta.shape, view.meta.strides, strict=True)]
    return Heads(data=address_of(view), batch_stride=steps[0], head_stride=steps[1], stride=steps[2])


def _heads(view: Strided) -> Heads:
    return replace(_untyped_heads(view), type=type_of(view))


def _read(ctx: Lowering, x: Lazy) -> Heads:
    return _heads(ctx.with_unit_stride(x, [3], range(4)) if x.meta.ndim == 4 else ctx.strided(x))


def _written(buffer: Buffer) -> Heads:
    return _heads(Strided(buffer, buffer.meta))


def _buffer_for(field: str, meta: TensorMeta) -> Buffer:
    """A buffer with contiguous features, for the result that goes to that field of `Attention`."""
    if field not in WRITTEN_ONCE:
        meta = meta._replace(dtype=torch.float32)
    return Buffer(meta if meta.ndim < 4 or meta.strides[3] == 1 else meta.like(meta.shape))


def _microkernel(ctx: Lowering, query: Lazy) -> int:
    isa = ctx.target_for(query.meta).isa
    return microkernels.table(isa).index(microkernels.for_floats(isa, query.meta.dtype))


class _Pass(NamedTuple):
    """The forward or the backward of attention."""

    function: str
    written: tuple[str, ...]  # the field of `Attention` for each of the operator's results
    gemms: int  # for each block of scores


FORWARD = _Pass("attention", written=("result", "log_sums"), gemms=2)
BACKWARD = _Pass("attention_backward", written=("query_gradient", "key_gradient", "value_gradient"), gemms=5)


class _Sizes(TypedDict):
    """The fields of `Attention` that the shapes of the query and the key give."""

    batches: Size
    heads: Size
    key_heads: Size
    queries: Size
    keys: Size
    width: Size


def _sizes(query: Lazy, key: Lazy) -> _Sizes:
    batches, heads, queries, width = query.meta.shape
    _, key_heads, keys, _ = key.meta.shape
    return _Sizes(batches=batches, heads=heads, key_heads=key_heads, queries=queries, keys=keys, width=width)


def _work(direction: _Pass, query: Lazy, keys: Size) -> Size:
    return query.meta.numel * (keys + 16) * direction.gemms


class _Options(NamedTuple):
    """The arguments of ATen's attention after its tensors."""

    dropout_p: float
    is_causal: bool
    attn_mask: Lazy | None
    scale: float | None


def _choices(ctx: Lowering, node: Node, direction: _Pass, inputs: Mapping[str, Lazy], options: _Options) -> Choices:
    """The template for one pass. `inputs` go by their fields in `Attention`."""
    dropout_p, is_causal, attn_mask, scale = options
    query, key = inputs["query"], inputs["key"]
    sizes = _sizes(query, key)
    keys = sizes["keys"]
    if dropout_p or not _fits(query, keys) or not query.meta.dtype == key.meta.dtype == inputs["value"].meta.dtype:
        return {}
    if key.meta.shape[0] != sizes["batches"] or sizes["heads"] % sizes["key_heads"] != 0:
        return {}
    decodes = direction is FORWARD and hint(sizes["queries"]) <= MAX_DECODING_QUERIES

    def build() -> list[Lazy]:
        read = dict(inputs)
        if attn_mask:
            read["mask"] = viewed(attn_mask, ops.expand, (*(1, 1, *attn_mask.meta.shape)[-4:-1], keys))
        metas = tensors_in(node.meta)
        results = list(map(_buffer_for, direction.written, metas))
        tensors = {name: _read(ctx, x) for name, x in read.items()}
        tensors.update(zip(direction.written, map(_written, results), strict=True))
        job = Attention(
            **sizes,
            microkernel=_microkernel(ctx, query),
            causal=bool(is_causal),
            scale=1 / math.sqrt(hint(sizes["width"])) if scale is None else float(scale),
            **tensors,
        )
        step = Template(direction.function, (flattened(job),), tuple(results), _work(direction, query, keys))
        ctx.program.steps.append(_for_decoding(step, job) if decodes else step)
        return [converted(Lazy.of(buffer), meta.dtype) for buffer, meta in zip(results, metas, strict=True)]

    return {"flash": TemplateChoice(build, is_memory_bound=decodes)}


def _for_decoding(step: Template, job: Attention) -> Template:
    """The forward on the template for a few queries."""
    floats = MAX_DECODING_PARTS * MAX_DECODING_ROWS * (job.width + DECODING_PADDING)
    parts = Buffer(step.results[0].meta.like([floats], torch.float32))
    launch = flattened(DecodingAttention(**vars(job), parts=Address(parts)))
    return step._replace(function="decoding_attention", launches=(launch,), results=(*step.results, parts))


def choices(
    ctx: Lowering,
    node: Node,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> Choices:
    """The templates that can compute attention."""
    if _fits(query, key.meta.shape[2]):
        key, value = keys_and_values(ctx, node.operand(1), node.operand(2))
    inputs = {"query": query, "key": key, "value": value}
    return _choices(ctx, node, FORWARD, inputs, _Options(dropout_p, is_causal, attn_mask, scale))


def gradient_choices(
    ctx: Lowering,
    node: Node,
    grad: Lazy,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    result: Lazy,
    log_sums: Lazy,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Lazy | None = None,
    scale: float | None = None,
) -> Choices:
    """The templates that can compute the gradients of attention."""
    inputs = {
        "query": query,
        "key": key,
        "value": value,
        "result": result,
        "log_sums": log_sums,
        "result_gradient": grad,
    }
    return _choices(ctx, node, BACKWARD, inputs, _Options(dropout_p, is_causal, attn_mask, scale))


def flex_choices(
    ctx: Lowering, node: Node, scores: Lazy, products: Lazy, query: Lazy, key: Lazy, value: Lazy, visible: Lazy
) -> Choices:
    """The templates that can compute flex attention, whose `scores` are an elementwise function of `products`."""
    sizes = _sizes(query, key)
    if not _fits(query, sizes["keys"]) or value.meta.shape[3] != sizes["width"]:
        return {}
    kernel = _score_kernel(scores, products)
    if kernel is None:
        return {}

    def build() -> Lazy:
        result = Buffer(node.tensor.like(node.tensor.shape))
        log_sums = Buffer(node.tensor.like(node.tensor.shape[:3], torch.float32))
        job = FlexAttention(
            **sizes,
            microkernel=_microkernel(ctx, query),
            scale=1.0,
            visible=_untyped_heads(ctx.in_order(visible, range(4))),
            query=_read(ctx, query),
            key=_read(ctx, key),
            value=_read(ctx, value),
            result=_written(result),
            log_sums=_written(log_sums),
        )
        work = _work(FORWARD, query, sizes["keys"])
        step = Template("flex_attention", (flattened(job),), (result, log_sums), work, prologue=kernel)
        ctx.program.steps.append(step)
        return Lazy.of(result)

    return {"flash": TemplateChoice(build)}


def _score_kernel(scores: Lazy, products: Lazy) -> Kernel | None:
    """The callback that turns a tile of products into scores. It has a row for each key and a column for each query."""
    key, query = Symbol("j0", limit=ROWS), Symbol("j1", limit=UNITS)
    heads = scores.meta.shape[1]
    plane = ROW_STEP  # a tile of scores has no row step, so the template passes batch * heads + head there
    places = (plane // heads, plane % heads, FIRST_UNIT + query.expr, FIRST_ROW + key.expr)
    index = [0 if size == 1 else place for size, place in zip(scores.meta.shape, places, strict=True)]
    product = products.at(index)
    address = key.expr * STRIDE + query.expr
    [value] = rewritten([scores.at(index)], lambda op: Load(op.dtype, TILE, address) if op is product else None)
    nest = Nest((key, query), 0, (Store(TILE, address, value),), 1, tuple(scores.origins))
    return Kernel(None, (nest,), None) if len(nest.reads()) + len(value.symbols) < MAX_CALLBACK_ARGUMENTS // 2 else None
