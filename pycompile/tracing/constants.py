"""Small tensors that are made of Python's numbers. Their values are known while tracing, so Python may use them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._ops import OpOverload

from pycompile.graph import TensorMeta, leaves, leaves_of, map_leaves
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.tracing.schemas import is_view, named_arguments, written_names
from pycompile.tracing.standin import StandIn

MAX_ELEMENTS = 16


def is_small(meta: TensorMeta) -> bool:
    return isinstance(meta.numel, int) and meta.numel <= MAX_ELEMENTS and meta.device.type == "cpu"


def known_value(tensor: StandIn) -> torch.Tensor | None:
    return None if tensor._memory.writes else tensor._constant


def _value_of(leaf: object) -> object:
    return leaf._constant if isinstance(leaf, StandIn) else leaf


def folded(
    op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object], results: Sequence[StandIn]
) -> Sequence[torch.Tensor]:
    """The values of all the results, or of none."""
    for leaf in leaves((args, kwargs)):
        if isinstance(leaf, (Expr, SymbolicFloat)) or (isinstance(leaf, StandIn) and known_value(leaf) is None):
            return ()
    is_repeatable = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
    if not (results and all(is_small(x._meta) for x in results)) or not is_repeatable or "empty" in op.name():
        return ()
    args, kwargs = map_leaves(_value_of, (args, kwargs))
    values = leaves_of(torch.Tensor, op(*args, **kwargs))
    return values if len(values) == len(results) else ()  # a backward may give gradients that were not asked for


def bound_for_gpu(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[int, torch.Tensor]:
    """The values, by the id of their stand-ins, of the known operands that a call only reads and takes to a GPU."""
    tensors = leaves_of(StandIn, args)
    known = {id(x): value for x in tensors if (value := known_value(x)) is not None and value.is_contiguous()}
    if not known or op.namespace != "aten" or is_view(op):
        return {}
    devices = [kwargs.get("device"), *[x._meta.device for x in tensors]]
    if all(getattr(device, "type", None) != "cuda" for device in devices):
        return {}
    arguments = named_arguments(op, args, kwargs)
    written = {id(x) for name in written_names(op, args) for x in leaves(arguments.get(name))}
    return {key: value for key, value in known.items() if key not in written}
