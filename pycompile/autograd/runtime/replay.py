"""Differentiates a graph of torch calls by running it again in eager, for what the compiled backward cannot do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from pycompile.autograd.runtime.wrappers import ResultKind, base_or_self, requiring_grad
from pycompile.graph import Graph, TensorMeta, leaves, map_leaves
from pycompile.graph.assumptions import symbols_in
from pycompile.graph.attention import with_math_attention
from pycompile.graph.interpreter import Interpreter, call_from_origin
from pycompile.graph.ir import filled_like
from pycompile.graph.modes import DispatchMode
from pycompile.graph.randomness import RandomState, preserve_rng_state
from pycompile.prims.decompose import decompose, run_prim
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.symbolic.expr import hint, substitute
from pycompile.symbolic.scope import Scope
from pycompile.tracing import schemas
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import describe_value, meta_of


class KernelRandomness(DispatchMode):
    """Makes eager's random operators draw the numbers that compiled kernels would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in str(func):
            return func(*args, **kwargs)
        writes = schemas.written_names(func, args)
        twin, *arguments = schemas.out_of_place_call(func, args, kwargs) if writes else (func, args, kwargs)
        if twin not in DECOMPOSITIONS:
            return func(*args, **kwargs)
        graph = Graph()
        tensors = [x for x in leaves(arguments) if isinstance(x, torch.Tensor)]
        nodes = map_leaves(lambda x: graph.add_input(meta_of(x)) if isinstance(x, torch.Tensor) else x, arguments)
        with Scope().entered():
            results = graph.unpack(
                graph.add(twin, nodes[0], nodes[1], infer(twin, *map_leaves(describe_value, arguments)))
            )
            graph.outputs = list(results) if isinstance(results, tuple) else [results]
            values = Interpreter(decompose(graph), run_prim)(*tensors)
        if writes:
            return schemas.named_arguments(func, args, kwargs)[writes[0]].copy_(values[0])
        return tuple(values) if isinstance(results, tuple) else values[0]


@contextlib.contextmanager
def same_random_numbers(graph: Graph, state: RandomState | None, kernel_randomness: bool) -> Iterator[None]:
    """Has the graph draw what it drew from `state` before, and leaves the generators as they are now."""
    with preserve_rng_state(graph), KernelRandomness() if state and kernel_randomness else contextlib.nullcontext():
        if state:
            state.restore()
        yield


def run_again(
    graph: Graph,
    inputs: Sequence[object],
    requires_grad: Sequence[bool],
    written: Sequence[int],
    places: Sequence[tuple[ResultKind, int]],
) -> tuple[list[Any], list[torch.Tensor]]:
    """What to differentiate with respect to, and the results that `places` names. Writes go to copies."""
    with torch.enable_grad(), requiring_grad(inputs, requires_grad):
        aliases: list[Any] = list(map(_alias, inputs, requires_grad))
        arguments = [x.clone() if position in written else x for position, x in enumerate(aliases)]
        outputs = cast("list[torch.Tensor]", Interpreter(with_math_attention(graph), call_from_origin)(*arguments))
    found = [(arguments if kind is ResultKind.INPUT else outputs)[position] for kind, position in places]
    pairs = zip(found, places, strict=True)
    return aliases, [base_or_self(x) if kind is ResultKind.BASE else x for x, (kind, _) in pairs]


def _alias(value: object, requires_grad: bool) -> object:
    """An alias of its own for each input keeps one input's gradient from including what flows through another."""
    if not isinstance(value, torch.Tensor):
        return value
    if requires_grad:
        return value.view_as(value)
    return value.detach() if value.requires_grad else value


def blank_inputs(graph: Graph, sizes: Sequence[int], requires_grad: Sequence[bool]) -> list[torch.Tensor | int]:
    """Zeros for the graph's tensors, given its other inputs."""
    values = dict(zip([x for x in graph.inputs if not isinstance(x.meta, TensorMeta)], sizes, strict=True))
    known = {symbol: size for node, size in values.items() for symbol, _, _ in symbols_in(node.meta)}

    def zeros(meta: TensorMeta, flag: bool) -> torch.Tensor:
        return filled_like(meta, 0, lambda size: hint(substitute(size, known))).detach().requires_grad_(flag)

    pairs = zip(graph.inputs, requires_grad, strict=True)
    return [values[node] if node in values else zeros(node.tensor, flag) for node, flag in pairs]


def gradients(
    roots: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor | None],
    inputs: Sequence[torch.Tensor],
    create_graph: bool,
) -> list[torch.Tensor | None]:
    pairs = [pair for pair in zip(roots, tangents, strict=True) if pair[0].requires_grad and pair[1] is not None]
    if not pairs:
        return [None] * len(inputs)
    (outputs, seeds) = zip(*pairs, strict=True)
    targets = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(outputs, targets, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
