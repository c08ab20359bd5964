"""Differentiates a graph of torch calls by running it again in eager, for what the compiled backward cannot do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph import Graph, map_leaves
from pycompile.graph.interpreter import Interpreter, call_from_origin
from pycompile.graph.modes import DispatchMode
from pycompile.graph.randomness import RandomState, undrawn
from pycompile.prims.decompose import decompose, run_prim
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.symbolic.scope import Scope
from pycompile.tracing import schemas
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import describe_value


class KernelRandomness(DispatchMode):
    """Makes eager's random operators draw the numbers that compiled kernels would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        writes = schemas.written_names(func, args)
        twin = schemas.out_of_place(func) if writes else func
        if torch.Tag.nondeterministic_seeded not in func.tags or twin not in DECOMPOSITIONS or "attention" in str(func):
            return func(*args, **kwargs)
        graph, tensors = Graph(), [arg for arg in args if isinstance(arg, torch.Tensor)]
        nodes = [graph.add_input(describe_value(arg)) if isinstance(arg, torch.Tensor) else arg for arg in args]
        with Scope().entered():
            results = graph.unpack(
                graph.add(twin, nodes, kwargs, infer(twin, map_leaves(describe_value, args), kwargs))
            )
            graph.outputs = list(results) if isinstance(results, tuple) else [results]
            values = Interpreter(decompose(graph), run_prim)(*tensors)
        return args[0].copy_(values[0]) if writes else tuple(values) if isinstance(results, tuple) else values[0]


def gradients_by_replay(
    graph: Graph,
    inputs: Sequence[Any],
    written: Sequence[int],
    places: Sequence[tuple[str, int]],
    tangents: Sequence[torch.Tensor | None],
    random_state: RandomState | None,
    kernel_randomness: bool,
) -> list[torch.Tensor | None]:
    """`places` says where each tangent's result is found. Writes go to copies."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), undrawn(graph):
        # An alias of its own for each input keeps one input's gradient from including what flows through another.
        aliases = [x.view_as(x) if isinstance(x, torch.Tensor) and x.requires_grad else x for x in inputs]
        arguments = [x.clone() if position in written else x for position, x in enumerate(aliases)]
        if random_state is not None:
            random_state.restore()
        with KernelRandomness() if kernel_randomness and random_state is not None else torch.enable_grad():
            outputs = Interpreter(graph, call_from_origin)(*arguments)
        found = [(arguments if kind == "input" else outputs)[position] for kind, position in places]
        found = [
            x._base if kind == "base" and x._base is not None else x for x, (kind, _) in zip(found, places, strict=True)
        ]
    pairs = [(result, tangent) for result, tangent in zip(found, tangents, strict=True) if tangent is not None]
    targets = [x for x, original in zip(aliases, inputs, strict=True) if x is not original]
    if not pairs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    gradients = iter(torch.autograd.grad(roots, targets, seeds, create_graph=create_graph, allow_unused=True))
    return [next(gradients) if x is not original else None for x, original in zip(aliases, inputs, strict=True)]
