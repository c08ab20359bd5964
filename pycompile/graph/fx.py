"""Converts a graph to `torch.fx`, the format that outside backends take."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import cast

import torch
from torch.fx.node import Argument as FxArgument

from pycompile.graph.assumptions import Revealed, read_symbol, symbols_in
from pycompile.graph.checkpoint import Checkpoint
from pycompile.graph.ir import Graph, Meta, Node, is_sequence, map_leaves
from pycompile.graph.modes import AUTOCAST_DEVICES, Modes
from pycompile.graph.recomputation import run_checkpointed
from pycompile.graph.switches import under_switches
from pycompile.symbolic.expr import Apply, Atom, Expr, as_atom, terms
from pycompile.symbolic.real import SymbolicFloat, from_bits

SIZE_FUNCTIONS: dict[str, Callable[..., object]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def to_fx(graph: Graph, example_value: Callable[[Meta], object], outside: Modes | None = None) -> torch.fx.GraphModule:
    """The graph as a module, in which the body of each checkpoint is a submodule.

    `example_value` makes the data-less tensor that backends expect in each node's `meta`. The module is called under
    the modes `outside`, by default the present ones.
    """
    fx = torch.fx.Graph()
    root = torch.nn.Module()
    converted: dict[Node | Atom | None, torch.fx.Node] = {}

    nodes = reversed((*graph.inputs, *graph.nodes))
    revealed: dict[Atom, tuple[Node, Revealed]] = {x.symbol: (node, x) for node in nodes for x in symbols_in(node.meta)}

    def size_atom(atom: Atom) -> torch.fx.Node:
        if isinstance(atom, Apply):
            return fx.call_function(SIZE_FUNCTIONS[atom.function], (convert(atom.left), convert(atom.right)))
        if atom not in converted:
            node, (_, place, dim) = revealed[atom]
            converted[atom] = fx.call_function(read_symbol, (place, dim, converted[node]))
        return converted[atom]

    def convert(leaf: object) -> FxArgument:
        if isinstance(leaf, torch.Tensor):
            name = f"constant_{len(root._buffers)}"
            root.register_buffer(name, leaf)
            return fx.get_attr(name)
        if isinstance(leaf, SymbolicFloat):
            return fx.call_function(from_bits, (convert(leaf.bits),))
        if isinstance(leaf, Node):
            return converted[leaf]
        if not isinstance(leaf, Expr):
            return cast(FxArgument, leaf)  # a constant
        result: FxArgument = 0
        for atoms, coefficient in terms(leaf).items():
            term: FxArgument = coefficient
            for atom in atoms:
                term = size_atom(atom) if term == 1 else fx.call_function(operator.mul, (term, size_atom(atom)))
            result = term if result == 0 else fx.call_function(operator.add, (result, term))
        return result

    def switch(old: Modes, new: Modes) -> None:
        if new.grad != old.grad:
            fx.call_function(torch._C._set_grad_enabled, (new.grad,))
        for device, before, (enabled, dtype) in zip(AUTOCAST_DEVICES, old.autocast, new.autocast, strict=True):
            if before != (enabled, dtype):
                fx.call_function(torch.set_autocast_enabled, (device, enabled))
                fx.call_function(torch.set_autocast_dtype, (device, dtype))

    for index, node in enumerate(graph.inputs):
        converted[node] = fx.placeholder(f"x{index}")
        if isinstance(node.meta, Expr):
            converted[as_atom(node.meta)] = converted[node]
    modes = outside = outside or Modes.current()
    for node in graph.nodes:
        assert node.target is not None
        if node.modes is not None:
            switch(modes, node.modes)
            modes = node.modes
        args, kwargs = map_leaves(convert, (node.args, node.kwargs))
        if isinstance(node.target, Checkpoint):
            name = f"checkpoint_{len(root._modules)}"
            root.add_module(name, to_fx(node.target.body, example_value, modes))
            converted[node] = fx.call_function(run_checkpointed, (fx.get_attr(name), node.target.gpus, *args))
            continue
        target = under_switches(node.target, node.modes.switched if node.modes else ())
        name = getattr(target, "__name__", "")
        is_method = getattr(torch.Tensor, name, None) is target
        converted[node] = fx.call_method(name, args, kwargs) if is_method else fx.call_function(target, args, kwargs)
    switch(modes, outside)
    fx.output(tuple(map(convert, graph.outputs)))
    for node in (*graph.inputs, *graph.nodes):
        converted[node].meta["example_value"] = _example(example_value, node.meta)
    return torch.fx.GraphModule(root, fx)


def _example(example_value: Callable[[Meta], object], meta: Meta) -> object:
    if not is_sequence(meta):
        return example_value(meta)
    items = [_example(example_value, item) for item in meta]
    return items if isinstance(meta, list) else tuple(items)
