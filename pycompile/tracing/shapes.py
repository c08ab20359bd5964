"""The shapes, dtypes and strides of an ATen operator's results, as eager would give them.

A failure here means that eager would raise, or that the answer depends on data. Either way the call stays out of the
graph and eager has the last word, so these rules need not imitate its messages.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves
from pycompile.graph.failures import refuses_zeros, validates_values
from pycompile.graph.ir import DATA_DEPENDENT, Meta, hashable, map_tensors
from pycompile.prims.core import Declined, Value, building, map_values
from pycompile.prims.decompose import find_decomposition
from pycompile.prims.registry import Decomposition, Layout, tensors_in
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import current_scope, size_oblivious
from pycompile.tracing.extrapolation import infer_symbolically
from pycompile.tracing.library_shapes import REVEALING, RULES
from pycompile.tracing.pointwise import infer_pointwise
from pycompile.tracing.schemas import (
    NOTICE_GRAD_MODE,
    OnCopies,
    argument_names,
    aten,
    is_view,
    named_arguments,
    underlying,
    with_defaults,
)

UNTAGGED_DATA_DEPENDENT = (aten._pack_padded_sequence, aten.linalg_lstsq)
# Tensors that hold sizes, by their names in the schemas. Zeros in their place tell nothing, and may crash a kernel.
SIZE_ARGUMENTS = frozenset("batch_sizes input_lengths target_lengths nested_size cpu_nested_shape_example".split())
MEMO_LIMIT = 20_000

_static_memo: dict[Hashable, object] = {}


def infer(op: OpOverload | OnCopies, args: Sequence[object], kwargs: dict[str, object]) -> Meta:
    """The metadata of a call's results, memoized. Tensors are given and returned as `TensorMeta`."""
    key = (op, hashable(args), hashable(kwargs), torch.get_default_dtype(), _refuses_nondeterminism())
    if (known := _static_memo.get(key)) is not None:
        return cast(Meta, known)
    arguments = list(leaves((args, kwargs)))
    if (
        op in REVEALING
        or op in NOTICE_GRAD_MODE
        or any(isinstance(leaf, (torch.Tensor, torch.Generator)) for leaf in arguments)
    ):
        return _infer(op, args, kwargs)
    sizes = (n for x in arguments for n in ((*x.shape, *x.strides, x.offset) if isinstance(x, TensorMeta) else (x,)))
    is_static = (
        not any(isinstance(size, (Expr, SymbolicFloat)) for size in sizes) and underlying(op).namespace == "aten"
    )
    memo = _static_memo if is_static else current_scope().memo
    if key not in memo:
        if len(memo) > MEMO_LIMIT:
            memo.clear()
        memo[key] = _infer(op, args, kwargs)
    return cast(Meta, memo[key])  # a scope knows nothing of tensors


def _refuses_nondeterminism() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _infer(op: OpOverload | OnCopies, args: Sequence[object], kwargs: dict[str, object]) -> Meta:
    entry = find_decomposition(op, tensors_in((args, kwargs)))
    with contextlib.suppress(Declined):
        if entry and entry.layout and isinstance(op, OpOverload):
            results = infer_pointwise(op, args, kwargs) if entry.pointwise else decomposed_results(entry, args, kwargs)
            return _with_layout(entry.layout, op, results, named_arguments(op, with_defaults(op, args), kwargs))
    with contextlib.suppress(Declined):
        if op in RULES:
            return RULES[op](*args, **kwargs)
    source = underlying(op)
    masks = [x for x in tensors_in((args[1:], kwargs)) if x.dtype in (torch.bool, torch.uint8)]
    depends = bool(masks) if op is aten.index.Tensor else any(tag in source.tags for tag in DATA_DEPENDENT)
    if depends or source.overloadpacket in UNTAGGED_DATA_DEPENDENT or _takes_sizes(source, args, kwargs):
        raise Unsupported(
            f"the result of {source} depends on a tensor's values",
            "Keep the value in a tensor, for example with torch.where.",
        )
    if source.namespace == "aten" and op is source and not source._schema.returns:
        return None  # a check, which is always made for real
    suggest = functools.partial(_suggested, entry, args, kwargs)
    options = None if _may_trap(source, args, kwargs) else _undrawing(source, args, kwargs)
    if source.namespace == "aten" and options is not None:
        try:
            return infer_symbolically(op, args, options, False, suggest)
        except (RuntimeError, IndexError):
            # The zeros may be to blame. But a meta kernel checks little, so only a call that is sure to be made for
            # real, and to raise then if it must, can go by one.
            if entry or not validates_values(source):
                raise
    return infer_symbolically(op, args, kwargs, True, suggest)


def _suggested(entry: Decomposition | None, args: Sequence[object], kwargs: dict[str, object]) -> Meta:
    with contextlib.suppress(Declined):
        if entry and not entry.pointwise:
            return decomposed_results(entry, args, kwargs)
    return None


def _may_trap(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether zeros could trip an assertion on a GPU. That raises nothing here, and ends all later work there."""
    return refuses_zeros(op) and any(x.device.type != "cpu" for x in tensors_in((args, kwargs)))


def _undrawing(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, object] | None:
    """Keyword arguments with which the call draws nothing from the program's generators, if there are any."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return kwargs
    devices = {x.device.type for x in tensors_in((args, kwargs))} | {getattr(kwargs.get("device"), "type", "cpu")}
    takes_generator = "generator" in argument_names(op)[len(args) :]
    return kwargs | {"generator": torch.Generator()} if takes_generator and devices == {"cpu"} else None


def _takes_sizes(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    arguments = named_arguments(op, args, kwargs)
    return op.namespace == "aten" and any(isinstance(arguments.get(name), TensorMeta) for name in SIZE_ARGUMENTS)


def _with_layout(layout: Layout, op: OpOverload, results: Meta, arguments: dict[str, object]) -> Meta:
    with size_oblivious():
        results = map_tensors(lambda meta: layout(meta, arguments), results)
    return results if is_view(op) else map_tensors(lambda meta: meta._replace(offset=0), results)


def decomposed_results(entry: Decomposition, args: Sequence[object], kwargs: dict[str, object]) -> Meta:
    def wrap(leaf: object) -> object:
        return Value(Node(None, (), {}, leaf)) if isinstance(leaf, TensorMeta) else leaf

    with building(Graph()):
        return map_values(lambda value: value.meta, entry.function(*map_leaves(wrap, args), **map_leaves(wrap, kwargs)))
