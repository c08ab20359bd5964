"""Small tensors that are made of Python's numbers. Their values are known while tracing, so Python may use them."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.graph import TensorMeta, leaves, map_leaves
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.tracing.standin import StandIn

MAX_ELEMENTS = 16


def is_small(meta: TensorMeta) -> bool:
    return isinstance(meta.numel, int) and meta.numel <= MAX_ELEMENTS and meta.device.type == "cpu"


def known_value(tensor: StandIn) -> torch.Tensor | None:
    return None if tensor._memory.writes else tensor._constant


def folded(op: OpOverload, args: Any, kwargs: Any, meta: TensorMeta) -> torch.Tensor | None:
    for leaf in leaves((args, kwargs)):
        if isinstance(leaf, (Expr, SymbolicFloat)) or (isinstance(leaf, StandIn) and known_value(leaf) is None):
            return None
    is_repeatable = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
    if not is_small(meta) or not is_repeatable or "empty" in op.name():
        return None
    args, kwargs = map_leaves(lambda leaf: leaf._constant if isinstance(leaf, StandIn) else leaf, (args, kwargs))
    return op(*args, **kwargs)
