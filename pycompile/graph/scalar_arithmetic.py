"""Has Python compute the integers that a block's body keeps in tensors only to slice or to branch by them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable

import torch

from pycompile.graph.ir import Graph, Node, TensorMeta, nodes_in
from pycompile.graph.operators import Kind, Operator
from pycompile.symbolic.expr import Expr

FUNCTIONS = {
    getattr(torch.Tensor, f"__{name}__"): getattr(operator, name) for name in "add sub mul eq ne lt le gt ge".split()
}
REFLECTED = {getattr(torch.Tensor, f"__r{name}__"): getattr(operator, name) for name in ("add", "sub", "mul")}
ITEMS = (torch.Tensor.item, torch._C.TensorBase.item)


@dataclasses.dataclass(eq=False, repr=False)
class OnIntegers(Operator):
    """A function of integers, or of tensors that hold one. It wraps around as int64 does."""

    function: Callable[..., int]
    kind = Kind.FUNCTION

    def __post_init__(self) -> None:
        self.name = f"int64.{self.function.__name__}"

    def __call__(self, *numbers: int | torch.Tensor) -> int:
        return (self.function(*map(int, numbers)) + 2**63) % 2**64 - 2**63


def _is_integer(argument: object) -> bool:
    if not isinstance(argument, Node):
        return isinstance(argument, Expr) or (type(argument) is int and abs(argument) < 2**63)
    meta = argument.meta
    return isinstance(meta, TensorMeta) and (meta.shape, meta.dtype, meta.device.type) == ((), torch.int64, "cpu")


def use_integers(body: Graph, needs_tensors: Callable[[Node], list[Node]]) -> set[Node]:
    """Rewrites the body in place, and gives the nodes that must be tensors.

    `needs_tensors` gives those among the operands of a call that is left as it is.
    """
    tensors = set(nodes_in(body.outputs))
    for node in reversed(body.nodes):
        function = int if node.target in ITEMS else FUNCTIONS.get(node.target) or REFLECTED.get(node.target)
        if function and node not in tensors and not node.kwargs and all(map(_is_integer, node.args)):
            node.args = node.args[::-1] if node.target in REFLECTED else node.args
            node.target = OnIntegers(function)
        else:
            tensors.update(needs_tensors(node))
    return tensors
