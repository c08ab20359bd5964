"""Finds the inputs of which a graph writes only parts, so that those writes can be made in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from pycompile.autograd.views import INVERSES, base_of, chain_of, has_inverse, overload_of
from pycompile.graph import Graph, Node, TensorMeta, nodes_in
from pycompile.prims.core import DTYPES
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing import schemas
from pycompile.tracing.schemas import aten

# They write only where their indices say.
SCATTERS = (
    aten._index_put_impl_,
    aten.index_put_,
    aten.index_copy_,
    aten.index_add_,
    aten.index_fill_,
    aten.scatter_,
    aten.scatter_add_,
    aten.scatter_reduce_,
)


def partly_written_inputs(graph: Graph) -> frozenset[Node]:
    """The inputs of an ATen graph that are written, and not known to be mostly written.

    Where half of an input or more changes, one fused pass over all of it is faster than a write with its undo log.
    """
    touched: defaultdict[Node, Size] = defaultdict(int)
    for call, target in _writes(graph):
        base = base_of(target)
        if base.target is None and not copies_onto_itself(call):
            touched[base] += _elements_written(call, target) if _can_be_in_place(call, target) else base.tensor.numel
    return frozenset(base for base, count in touched.items() if not expr.known_le(base.tensor.numel, 2 * count))


def copies_onto_itself(call: Node) -> bool:
    """Whether the call is the assignment that ends `x[i] += y`, which changes nothing."""
    if call.target is not aten.copy_.default:
        return False
    target = call.operand(0)
    source = call.args[1]
    if not isinstance(source, Node) or base_of(target) is not base_of(source) or target.meta != source.meta:
        return False
    return all(view.op in INVERSES for view in chain_of(source))  # others may negate or conjugate


def _writes(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each mutating call, with each tensor that it writes to."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and (names := schemas.written_names(node.target, node.args)):
            arguments = schemas.named_arguments(node.target, node.args, node.kwargs)
            for target in nodes_in([arguments.get(name) for name in names]):
                yield node, target


def _can_be_in_place(call: Node, target: Node) -> bool:
    """The undo log is allocated before the graph runs, so its size must not depend on data."""
    views = chain_of(target)
    results = [*[view.parent for view in views], target][1:]
    sizes = [size for x in call.operands if isinstance(x.meta, TensorMeta) for size in x.meta.shape]
    return (
        target.tensor.dtype in DTYPES
        and all(has_inverse(view, result.tensor) for view, result in zip(views, results, strict=True))
        and not any(map(depends_on_data, sizes))
    )


def _elements_written(call: Node, target: Node) -> Size:
    """For a scatter, a lower bound: the size of its indices or of its values."""
    if not _becomes_put(call):
        return target.tensor.numel
    return max((x.meta.numel for x in call.operands[1:] if isinstance(x.meta, TensorMeta)), key=expr.hint)


def _becomes_put(call: Node) -> bool:
    arguments = schemas.named_arguments(overload_of(call), call.args, call.kwargs)
    has_mask = any(x.tensor.dtype in (torch.bool, torch.uint8) for x in nodes_in(arguments.get("indices")))
    return overload_of(call).overloadpacket in SCATTERS and not has_mask and arguments.get("reduce", "sum") == "sum"
