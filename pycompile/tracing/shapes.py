"""The shapes, dtypes and strides of an ATen operator's results, as eager would give them.

A failure here means that eager would raise, or that the answer depends on data. Either way the call stays out of the
graph and eager has the last word, so these rules need not imitate its messages.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves
from pycompile.graph.ir import DATA_DEPENDENT, hashable
from pycompile.prims import ops
from pycompile.prims.core import Declined, Value, building, map_values
from pycompile.prims.decompose import find_decomposition
from pycompile.prims.registry import Decomposition, Layout, tensors_in
from pycompile.symbolic.expr import Expr, hint
from pycompile.symbolic.real import Real
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.library_shapes import REVEALING, RULES
from pycompile.tracing.rehearsal import rehearse
from pycompile.tracing.schemas import NOTICE_GRAD_MODE, OnCopies, aten, is_view, named_arguments, with_defaults

UNTAGGED_DATA_DEPENDENT = (aten._pack_padded_sequence, aten.linalg_lstsq)
MEMO_LIMIT = 20_000

_static_memo: dict[Any, Any] = {}


def infer(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Tensors are given and returned as `TensorMeta`."""
    arguments = list(leaves((args, kwargs)))
    if (
        op in REVEALING
        or op in NOTICE_GRAD_MODE
        or any(isinstance(leaf, (torch.Tensor, torch.Generator)) for leaf in arguments)
    ):
        return _infer(op, args, kwargs)
    sizes = (n for x in arguments for n in ((*x.shape, *x.strides, x.offset) if isinstance(x, TensorMeta) else (x,)))
    is_static = not any(isinstance(size, (Expr, Real)) for size in sizes) and _underlying(op).namespace == "aten"
    memo = _static_memo if is_static else current_scope().memo
    key = (op, hashable(args), hashable(kwargs), torch.get_default_dtype())
    if key not in memo:
        if len(memo) > MEMO_LIMIT:
            memo.clear()
        memo[key] = _infer(op, args, kwargs)
    return memo[key]


def _underlying(op: Any) -> Any:
    return op.op if isinstance(op, OnCopies) else op


def _infer(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with contextlib.suppress(Declined):
        if (entry := find_decomposition(op, tensors_in((args, kwargs)))) and entry.layout:
            results = _pointwise(op, args, kwargs) if entry.pointwise else _decomposed(entry, args, kwargs)
            return _with_layout(entry.layout, op, results, named_arguments(op, with_defaults(op, args), kwargs))
    with contextlib.suppress(Declined):
        if op in RULES:
            return RULES[op](*args, **kwargs)
    source = _underlying(op)
    masks = [x for x in tensors_in((args[1:], kwargs)) if x.dtype in (torch.bool, torch.uint8)]
    depends = bool(masks) if op is aten.index.Tensor else any(tag in source.tags for tag in DATA_DEPENDENT)
    if depends or source.overloadpacket in UNTAGGED_DATA_DEPENDENT:
        raise Unsupported(
            f"the result of {source} depends on a tensor's values",
            "Keep the value in a tensor, for example with torch.where.",
        )
    if source.namespace == "aten" and torch.Tag.nondeterministic_seeded not in source.tags:  # it must draw nothing
        with contextlib.suppress(RuntimeError, IndexError):  # zeros are not valid for every operator
            return rehearse(op, args, kwargs, on_meta=False)
    return rehearse(op, args, kwargs, on_meta=True)


def _with_layout(layout: Layout, op: Any, results: Any, arguments: dict[str, Any]) -> Any:
    results = map_leaves(lambda meta: meta and layout(meta, arguments), results)
    return results if is_view(op) else map_leaves(lambda meta: meta and meta._replace(offset=0), results)


def _decomposed(entry: Decomposition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def wrap(leaf: Any) -> Any:
        return Value(Node(None, (), {}, leaf)) if isinstance(leaf, TensorMeta) else leaf

    with building(Graph()):
        return map_values(lambda value: value.meta, entry.function(*map_leaves(wrap, args), **map_leaves(wrap, kwargs)))


def _pointwise(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Eager itself says what the dtype is, and whether the call is allowed, on one element of each operand."""

    def shrink(leaf: Any) -> Any:
        if isinstance(leaf, TensorMeta):
            return torch.ones((1,) * leaf.ndim, dtype=leaf.dtype, device=leaf.device)
        return 0.5 if isinstance(leaf, Real) else hint(leaf) if isinstance(leaf, Expr) else leaf

    probe = op(*map_leaves(shrink, args), **map_leaves(shrink, kwargs))
    shape = ops.broadcast_shapes(*[x.shape for x in tensors_in((args, kwargs))])
    return TensorMeta((), probe.dtype, probe.device, ()).like(shape)
