"""Prints a graph as Python, with the user's source lines."""

from __future__ import annotations

import torch

from pycompile.graph.ir import Argument, Graph, Meta, Node, TensorMeta, is_sequence
from pycompile.graph.operators import Target, operator_of


def target_name(target: Target) -> str:
    return repr(operator_of(target))


def describe(meta: Meta) -> str:
    """A result's dtype and shape, as text."""
    if isinstance(meta, TensorMeta):
        return f"{str(meta.dtype).removeprefix('torch.')}[{', '.join(map(str, meta.shape))}]"
    return f"({', '.join(map(describe, meta))})" if is_sequence(meta) else str(meta)


def print_graph(graph: Graph, name: str = "graph") -> str:
    """The graph as a function. Its subgraphs come first, each once, and named after a node that runs it."""
    names: dict[Graph, str] = {}
    for index, node in enumerate(graph.nodes):
        for role, subgraph in node.subgraphs.items():
            names.setdefault(subgraph, f"{name}_v{index}_{role}")
    functions = [print_graph(*entry) for entry in names.items()]
    return "\n\n".join([*functions, _print_function(graph, name)])


def _print_function(graph: Graph, name: str) -> str:
    names = {node: f"x{index}" for index, node in enumerate(graph.inputs)}
    names |= {node: f"v{index}" for index, node in enumerate(graph.nodes)}

    def show(value: Argument) -> str:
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
        call = f"{node.operator}({', '.join(arguments)})"
        lines.append(f"    {names[node]} = {call}  # {describe(node.meta)}")
    return "\n".join([*lines, f"    return {show(graph.outputs)}"])
