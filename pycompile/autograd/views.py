"""Views in an ATen graph: what each one looks at, and how a new value for it goes back into its parent."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from pycompile.graph import Node, TensorMeta, leaves_of
from pycompile.graph.ir import Argument
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import total
from pycompile.symbolic.scope import equal
from pycompile.tracing import schemas
from pycompile.tracing.schemas import aten


class View(NamedTuple):
    """`op(parent, *args, **kwargs)`, with a single result."""

    parent: Node
    op: OpOverload
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]


def overload_of(call: Node) -> OpOverload:
    """The target of a node that is known to call an operator of the dispatcher."""
    assert isinstance(call.target, OpOverload), f"expected an operator, not {call.target}"
    return call.target


def is_view_call(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schemas.is_view(node.target)


def view_of(node: Node) -> View | None:
    if node.target is operator.getitem and is_view_call(node.operand(0)):
        return _piece(node.operand(0), picked_index(node))
    if not is_view_call(node):
        return None
    op = overload_of(node)
    if op is aten.as_strided.default:  # it sees all of the base, whichever view it is called on
        meta = node.tensor
        return View(base_of(node.operand(0)), op, (meta.shape, meta.strides, meta.offset), {})
    return View(node.operand(0), op, node.args[1:], node.kwargs)


def picked_index(node: Node) -> int:
    """Which of a call's several results a `getitem` node is."""
    index = node.args[1]
    assert isinstance(index, int)
    return index


def _piece(call: Node, index: int) -> View:
    dim = schemas.named_arguments(overload_of(call), call.args, call.kwargs).get("dim", 0)
    if call.target is aten.unbind.int:
        return View(call.operand(0), aten.select.int, (dim, index), {})
    assert isinstance(dim, int)
    pieces = leaves_of(TensorMeta, call.meta)
    start = total(meta.shape[dim] for meta in pieces[:index])
    return View(call.operand(0), aten.slice.Tensor, (dim, start, start + pieces[index].shape[dim]), {})


def chain_of(node: Node) -> list[View]:
    """The views that lead from a node's base to the node."""
    chain = []
    while view := view_of(node):
        chain.append(view)
        node = view.parent
    return chain[::-1]


def base_of(node: Node) -> Node:
    chain = chain_of(node)
    return chain[0].parent if chain else node


# An inverse takes the parent's old value, the view's new value and the view's arguments. It gives the ATen call that
# computes the parent's new value.
AtenCall = tuple[OpOverload, *tuple[Argument, ...]]
Inverse = Callable[..., AtenCall]


def _reshaped(parent: Node, value: Node, *args: Argument, **kwargs: Argument) -> AtenCall:
    return aten.view.default, value, parent.tensor.shape


def _unpermuted(parent: Node, value: Node, dims: list[int]) -> AtenCall:
    return aten.permute.default, value, sorted(range(len(dims)), key=lambda axis: dims[axis] % len(dims))


def _through(op: OpOverload) -> Inverse:
    return lambda parent, value, *args: (op, parent, value, *args)


RESHAPING = (aten.view.default, aten._reshape_alias.default, aten.alias.default, aten.detach.default)
SQUEEZING = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default, aten.expand.default)
INVERSES: dict[OpOverload, Inverse] = {
    **dict.fromkeys((*RESHAPING, *SQUEEZING, aten.lift_fresh.default), _reshaped),
    aten.permute.default: _unpermuted,
    aten.t.default: lambda parent, value: (aten.t.default, value),
    aten.transpose.int: lambda parent, value, *dims: (aten.transpose.int, value, *dims),
    aten.slice.Tensor: _through(aten.slice_scatter.default),
    aten.select.int: _through(aten.select_scatter.default),
    aten.diagonal.default: _through(aten.diagonal_scatter.default),
}


def has_inverse(view: View, result: TensorMeta) -> bool:
    if view.op is aten.expand.default:
        return equal(result.numel, view.parent.tensor.numel)
    return view.op in INVERSES


def write_strided(
    base: torch.Tensor, value: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """The inverse of any view at all, as a function of its base."""
    result = base.new_empty_strided(base.shape, base.stride()).copy_(base)
    result.as_strided(shape, strides, offset).copy_(value)
    return result
