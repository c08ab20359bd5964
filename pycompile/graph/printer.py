"""Prints a graph as Python, with the user's source lines."""

from __future__ import annotations

from typing import Any

import torch

from pycompile.graph.ir import Graph, Node, TensorMeta, is_sequence


def target_name(target: Any) -> str:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) or not hasattr(target, "__name__"):
        return str(target)
    owner = getattr(target, "__objclass__", None)
    module = "Tensor" if owner is torch._C.TensorBase else getattr(target, "__module__", None) or "torch"
    return f"{module.lstrip('_')}.{target.__name__}"


def describe(meta: Any) -> str:
    if isinstance(meta, TensorMeta):
        return f"{str(meta.dtype).removeprefix('torch.')}[{', '.join(map(str, meta.shape))}]"
    return f"({', '.join(map(describe, meta))})" if is_sequence(meta) else str(meta)


def print_graph(graph: Graph, name: str = "graph") -> str:
    names = {node: f"x{index}" for index, node in enumerate(graph.inputs)}
    names |= {node: f"v{index}" for index, node in enumerate(graph.nodes)}

    def show(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, torch.Tensor):
            return f"<constant {list(value.shape)}>"
        return f"[{', '.join(map(show, value))}]" if is_sequence(value) else repr(value)

    lines = [f"def {name}(", *[f"    {names[node]},  # {describe(node.meta)}" for node in graph.inputs], "):"]
    origin = None
    for node in graph.nodes:
        if node.origin and (origin is None or node.origin[:2] != origin[:2]):
            origin = node.origin
            lines.append(f"    # {origin}: {origin.source}")
        arguments = [*map(show, node.args), *[f"{key}={show(value)}" for key, value in node.kwargs.items()]]
        call = f"{target_name(node.target)}({', '.join(arguments)})"
        lines.append(f"    {names[node]} = {call}  # {describe(node.meta)}")
    return "\n".join([*lines, f"    return {show(graph.outputs)}"])
