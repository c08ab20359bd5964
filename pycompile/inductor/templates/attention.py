"""Scaled dot-product attention and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.lazy import Lazy
from pycompile.inductor.loops import Buffer, Strided, Template
from pycompile.inductor.lowering import Lowering, converted, viewed
from pycompile.inductor.templates.arguments import ELEMENT_TYPES, Ways, flattened, located
from pycompile.prims import ops
from pycompile.symbolic.real import to_bits

WIDEST_HEAD = 512
ABSENT = (0, 0, 0, 0, 0)


def _heads(view: Strided) -> tuple[Any, ...]:
    """Dimensions of size 1 get stride 0, which is what broadcasts a mask."""
    meta = view.meta
    return *located(view), *[0 if size == 1 else step for size, step in zip(meta.shape[:3], meta.strides, strict=False)]


def _read(self: Lowering, x: Lazy | None) -> tuple[Any, ...]:
    if x is None:
        return ABSENT
    return _heads(self.with_unit_stride(x, [3], range(4)) if x.meta.ndim == 4 else self.strided(x))


def _ways(
    self: Lowering, node: Node, inputs: Sequence[Lazy], saved: Sequence[Lazy], options: Sequence[Any], **named: Any
) -> Ways:
    """`inputs` are the query, key and value. For gradients, `saved` are the result, its log sums and its gradient."""
    (query, key, _), mask, scale = inputs, named.get("attn_mask"), named.get("scale")
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.meta.shape, key.meta.shape
    dropout, causal = (*options, 0, False)[:2]
    is_plain = query.meta.dtype in ELEMENT_TYPES and not dropout and 0 not in (*query.meta.shape, keys)
    if not is_plain or not isinstance(width, int) or width > WIDEST_HEAD:
        return {}
    if key.meta.shape[0] != batches or heads % key_heads != 0:
        return {}

    def build() -> list[Lazy]:
        wide = mask and viewed(mask, ops.expand, (*(1, 1, *mask.meta.shape)[-4:-1], keys))
        results = [Buffer(_with_contiguous_features(meta)) for meta in node.meta]
        written = [_heads(Strided(buffer, buffer.meta)) for buffer in results]
        arguments = flattened(
            (batches, heads, key_heads, queries, keys, width, bool(causal)),
            to_bits(1 / math.sqrt(width) if scale is None else float(scale)),
            [_read(self, x) for x in (*inputs, wide, *saved)],
            written,
        )
        work = query.meta.numel * (keys + 16) * (5 if saved else 2)
        self.program.steps.append(
            Template("attention_gradient" if saved else "attention", (arguments,), (*results,), work)
        )
        return [converted(Lazy.of(buffer), meta.dtype) for buffer, meta in zip(results, node.meta, strict=True)]

    return {"tiles": build}


def _with_contiguous_features(meta: TensorMeta) -> TensorMeta:
    meta = meta._replace(dtype=torch.float32)
    return meta if meta.ndim < 4 or meta.strides[3] == 1 else meta.like(meta.shape)


def ways(self: Lowering, node: Node, *args: Any, **named: Any) -> Ways:
    return _ways(self, node, args[:3], (), args[3:], **named)


def gradient_ways(self: Lowering, node: Node, grad: Lazy, *args: Any, **named: Any) -> Ways:
    return _ways(self, node, args[:3], (*args[3:5], grad), args[5:], **named)
