"""Writes a graph of torch calls as a Python function that runs on its own."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import torch

from pycompile.graph.ir import Graph, Node, TensorMeta, map_leaves
from pycompile.graph.modes import AUTOCAST_DEVICES
from pycompile.graph.operators import Target
from pycompile.symbolic.expr import Expr, hint
from pycompile.symbolic.real import SymbolicFloat, from_bits

IMPORTS = "import operator\nfrom math import inf, nan\n\nimport torch\nfrom torch import device\n"
HOMES = {
    **{"torch.": torch, "torch.Tensor.": torch.Tensor, "torch.nn.functional.": torch.nn.functional},
    **{
        f"torch.{name}.": operator.attrgetter(name)(torch)
        for name in ("_C._nn", "_C._linalg", "_C._special", "_C._fft")
    },
    "operator.": operator,
}


class _Name(str):
    """Text whose `repr` has no quotes."""

    __repr__ = str.__str__


def _spelled(target: Target | None) -> str | None:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{target}"
    name = getattr(target, "__name__", "")
    found = (prefix + name for prefix, home in HOMES.items() if getattr(home, name, None) is target)
    return "getattr" if target is getattr else next(found, None)


def as_function(graph: Graph) -> str | None:
    """The source of a function of the graph's tensors, at the example's sizes, or None if a call has no name."""
    names: Mapping[Node, str] = {node: f"v{index}" for index, node in enumerate((*graph.inputs, *graph.nodes))}

    def literal(leaf: object) -> object:
        if isinstance(leaf, (Node, type)):
            return _Name(names[leaf] if isinstance(leaf, Node) else leaf.__name__)
        if isinstance(leaf, SymbolicFloat):
            return from_bits(hint(leaf.bits))
        return hint(leaf) if isinstance(leaf, Expr) else leaf

    lines = []
    modes = None
    for node in (node for node in graph.nodes if node.modes or node.target is operator.getitem):
        if (function := _spelled(node.target)) is None or (node.modes and node.modes.switched):
            return None
        if node.modes and node.modes != modes:
            lines.append(f"torch.set_grad_enabled({node.modes.grad})")
            if node.modes.casts or (modes and modes.casts):
                for device, (enabled, dtype) in zip(AUTOCAST_DEVICES, node.modes.autocast, strict=True):
                    lines.append(f"torch.set_autocast_enabled({device!r}, {enabled})")
                    lines.append(f"torch.set_autocast_dtype({device!r}, {dtype})")
            modes = node.modes
        args, kwargs = map_leaves(literal, (node.args, node.kwargs))
        spelled = [repr(arg) for arg in args]
        if kwargs:
            spelled.append(f"**{kwargs!r}")
        arguments = ", ".join(spelled)
        lines.append(f"{names[node]} = {function}({arguments})  # {str(node.origin)!r}")
    parameters = ", ".join(names[node] for node in graph.inputs if isinstance(node.meta, TensorMeta))
    return "\n    ".join([f"def function({parameters}):", *lines, f"return {map_leaves(literal, graph.outputs)!r}"])
