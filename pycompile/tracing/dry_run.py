"""Learns an operator's results by running it, for want of a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves_of, map_leaves
from pycompile.graph.ir import Meta, filled_like, map_results
from pycompile.prims.registry import tensors_in
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.scope import specialize
from pycompile.tracing.schemas import OnCopies, is_view


def infer_by_running(
    op: OpOverload | OnCopies,
    args: Sequence[object],
    kwargs: dict[str, object],
    on_meta: bool,
    fix: Callable[[Size], int] = specialize,
) -> Meta:
    """Runs the operator on zeros, which is exact, or on the meta device. `fix` makes sizes concrete."""
    tensors = tensors_in((args, kwargs))
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    assert isinstance(device, torch.device)

    def example(leaf: object) -> object:
        if isinstance(leaf, torch.Generator):
            return None if on_meta else torch.Generator(leaf.device)
        if not isinstance(leaf, TensorMeta):
            return fix(leaf) if isinstance(leaf, Expr) else leaf
        return filled_like(leaf._replace(device=torch.device("meta")) if on_meta else leaf, 0, fix)

    def describe(result: object) -> Meta:
        if result is None or (type(result) is int and fix is not specialize):
            return result
        if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_quantized:
            raise Unsupported(f"{op} returns something other than dense tensors")
        if result.is_conj() or result.is_neg():
            raise Unsupported(f"{op} returns a lazily conjugated or negated tensor")
        offset: Size = 0
        if not isinstance(op, OnCopies) and is_view(op):
            viewed = tensors[0]
            offset = int(result.storage_offset()) + viewed.offset * viewed.dtype.itemsize // result.itemsize
        elif "unsafe" not in str(op) and result.untyped_storage()._cdata in storages:
            # The unsafe views hide their aliasing by design, where nothing can notice it.
            raise Unsupported(f"{op} returns its argument, though its schema promises a new tensor")
        return TensorMeta(
            tuple(result.shape), result.dtype, device if on_meta else result.device, result.stride(), offset
        )

    options = map_leaves(example, kwargs) | ({"device": "meta"} if on_meta and "device" in kwargs else {})
    examples = map_leaves(example, args)
    storages = [] if on_meta else [x.untyped_storage()._cdata for x in leaves_of(torch.Tensor, examples)]
    return map_results(describe, op(*examples, **options))
