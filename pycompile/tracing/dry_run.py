"""Learns an operator's results by running it, for want of a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves, map_leaves
from pycompile.graph.ir import filled_like
from pycompile.prims.registry import tensors_in
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.scope import specialize
from pycompile.tracing.schemas import OnCopies, is_view


def infer_by_running(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    on_meta: bool,
    fix: Callable[[Size], int] = specialize,
) -> Any:
    """Runs the operator on zeros, which is exact, or on the meta device. `fix` makes sizes concrete."""
    device = kwargs.get("device") or next((x.device for x in tensors_in((args, kwargs))), torch.device("cpu"))

    def example(leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return None if on_meta else torch.Generator(leaf.device)
        if not isinstance(leaf, TensorMeta):
            return fix(leaf) if isinstance(leaf, Expr) else leaf
        return filled_like(leaf._replace(device=torch.device("meta")) if on_meta else leaf, 0, fix)

    def describe(result: Any) -> Any:
        if result is None or (type(result) is int and fix is not specialize):
            return result
        if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_quantized:
            raise Unsupported(f"{op} returns something other than dense tensors")
        if result.is_conj() or result.is_neg():
            raise Unsupported(f"{op} returns a lazily conjugated or negated tensor")
        offset = 0
        if not isinstance(op, OnCopies) and is_view(op):
            offset = result.storage_offset() + args[0].offset * args[0].dtype.itemsize // result.itemsize
        elif "unsafe" not in str(op) and result.untyped_storage()._cdata in storages:
            # The unsafe views hide their aliasing by design, where nothing can notice it.
            raise Unsupported(f"{op} returns its argument, though its schema promises a new tensor")
        return TensorMeta(
            tuple(result.shape), result.dtype, device if on_meta else result.device, result.stride(), offset
        )

    options = map_leaves(example, kwargs) | ({"device": "meta"} if on_meta and "device" in kwargs else {})
    examples = map_leaves(example, args)
    storages = [x.untyped_storage()._cdata for x in leaves(examples) if isinstance(x, torch.Tensor) and not on_meta]
    return map_leaves(describe, op(*examples, **options))
