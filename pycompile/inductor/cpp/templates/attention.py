"""Scaled dot-product attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.cpp.templates.abi import ELEMENT_TYPES, MAX_CALLBACK_ARGUMENTS, Choices, flattened, located
from pycompile.inductor.cpp.templates.epilogue import FIRST_ROW, FIRST_UNIT, ROW_STEP, ROWS, STRIDE, UNITS
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import TILE, Address, Buffer, Kernel, Nest, Op, Store, Strided, Template, rewritten
from pycompile.inductor.lowering.context import Lowering
from pycompile.inductor.lowering.rules import converted, viewed
from pycompile.prims import ops
from pycompile.symbolic.expr import Size, Symbol, hint
from pycompile.symbolic.real import to_bits

MAX_HEAD_WIDTH = 512
ABSENT = (0, 0, 0, 0, 0)


def _steps(view: Strided) -> list[Size]:
    """Dimensions of size 1 get stride 0, which is what broadcasts a mask."""
    return [0 if size == 1 else step for size, step in zip(view.meta.shape[:3], view.meta.strides, strict=False)]


def _fits(query: Lazy, keys: Size) -> bool:
    width = query.meta.shape[3]
    is_plain = query.meta.dtype in ELEMENT_TYPES and 0 not in (*query.meta.shape, keys)
    return is_plain and isinstance(width, int) and width <= MAX_HEAD_WIDTH


def _heads(view: Strided) -> tuple[Any, ...]:
    return *located(view), *_steps(view)


def _read(self: Lowering, x: Lazy | None) -> tuple[Any, ...]:
    if x is None:
        return ABSENT
    return _heads(self.with_unit_stride(x, [3], range(4)) if x.meta.ndim == 4 else self.strided(x))


def _ways(
    self: Lowering, node: Node, inputs: Sequence[Lazy], saved: Sequence[Lazy], options: Sequence[Any], **named: Any
) -> Choices:
    """`inputs` are the query, key and value. For gradients, `saved` are the result, its log sums and its gradient."""
    (query, key, _), mask, scale = inputs, named.get("attn_mask"), named.get("scale")
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.meta.shape, key.meta.shape
    dropout, causal = (*options, 0, False)[:2]
    if dropout or not _fits(query, keys) or key.meta.shape[0] != batches or heads % key_heads != 0:
        return {}

    def build() -> list[Lazy]:
        wide = mask and viewed(mask, ops.expand, (*(1, 1, *mask.meta.shape)[-4:-1], keys))
        results = [Buffer(_with_contiguous_features(meta)) for meta in node.meta]
        written = [_heads(Strided(buffer, buffer.meta)) for buffer in results]
        arguments = flattened(
            (batches, heads, key_heads, queries, keys, width, bool(causal)),
            to_bits(1 / math.sqrt(hint(width)) if scale is None else float(scale)),
            [_read(self, x) for x in (*inputs, wide, *saved)],
            written,
        )
        work = query.meta.numel * (keys + 16) * (5 if saved else 2)
        self.program.steps.append(
            Template("attention_backward" if saved else "attention", (arguments,), (*results,), work)
        )
        return [converted(Lazy.of(buffer), meta.dtype) for buffer, meta in zip(results, node.meta, strict=True)]

    return {"flash": build}


def _with_contiguous_features(meta: TensorMeta) -> TensorMeta:
    meta = meta._replace(dtype=torch.float32)
    return meta if meta.ndim < 4 or meta.strides[3] == 1 else meta.like(meta.shape)


def ways(self: Lowering, node: Node, *args: Any, **named: Any) -> Choices:
    return _ways(self, node, args[:3], (), args[3:], **named)


def gradient_ways(self: Lowering, node: Node, grad: Lazy, *args: Any, **named: Any) -> Choices:
    return _ways(self, node, args[:3], (*args[3:5], grad), args[5:], **named)


def flexible_ways(
    self: Lowering, node: Node, scores: Lazy, products: Lazy, query: Lazy, key: Lazy, value: Lazy, visible: Lazy
) -> Choices:
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.meta.shape, key.meta.shape
    if not _fits(query, keys) or value.meta.shape[3] != width or not (kernel := _score_kernel(scores, products)):
        return {}

    def build() -> Lazy:
        results = [Buffer(node.meta.like(shape, torch.float32)) for shape in (node.meta.shape, node.meta.shape[:3])]
        blocks = self.in_order(visible, range(4))
        arguments = flattened(
            (batches, heads, key_heads, queries, keys, width, False, to_bits(1.0)),
            [_read(self, x) for x in (query, key, value, None)],
            [_heads(Strided(buffer, buffer.meta)) for buffer in results],
            [ABSENT] * 4,
            (Address(blocks.buffer, blocks.meta.offset), 0, *_steps(blocks)),
        )
        work = query.meta.numel * (keys + 16) * 2
        self.program.steps.append(Template("flex_attention", (arguments,), (*results,), work, prologue=kernel))
        return converted(Lazy.of(results[0]), node.meta.dtype)

    return {"flash": build}


def _score_kernel(scores: Lazy, products: Lazy) -> Kernel | None:
    """Turns a tile of products, which has a row for each key and a column for each query, into scores."""
    key, query, heads = Symbol("j0", limit=ROWS), Symbol("j1", limit=UNITS), scores.meta.shape[1]
    plane = ROW_STEP  # which a tile of scores has no other use for
    index = (plane // heads, plane % heads, FIRST_UNIT + query.expr, FIRST_ROW + key.expr)
    index = tuple(0 if size == 1 else place for size, place in zip(scores.meta.shape, index, strict=True))  # type: ignore[assignment]
    product, address = products.at(index), key.expr * STRIDE + query.expr
    [value] = rewritten([scores.at(index)], lambda op: Op("load", op.dtype, TILE, address) if op is product else None)
    nest = Nest((key, query), 0, (Store(TILE, address, value),), 1, tuple(scores.origins))
    return Kernel(None, (nest,), None) if len(nest.reads()) + len(value.symbols) < MAX_CALLBACK_ARGUMENTS // 2 else None
