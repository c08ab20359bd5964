"""The passes of this stage, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.autograd.chunking import with_chunked_losses
from pycompile.autograd.dialects import Dialect
from pycompile.autograd.forward import Autograd, Forward
from pycompile.autograd.function import Training
from pycompile.autograd.joint import functional_forward, trace_joint
from pycompile.autograd.partition import partition, pruned
from pycompile.autograd.results import Results, without_autocast
from pycompile.autograd.segments import compile_segments, find_cuts
from pycompile.diagnostics import log
from pycompile.errors import FinalFailure
from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.checker import check_graph
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import RandomState, gpus_of, is_random
from pycompile.options import Options
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.modes import tracing_state

Compiled = Callable[..., Sequence[Any]]


class Compilers(NamedTuple):
    """What the later stages do with functional graphs."""

    lower: Callable[[Graph], Graph]  # from ATen to the dialect
    dialect: Dialect
    forward: Callable[[Graph], Compiled]  # it records in the graph any layouts that it chooses for outputs
    backward: Callable[[Graph], Compiled]  # its function takes one list, and may empty it
    kernel_randomness: bool = False
    inference: Callable[[Graph], Compiled] | None = None  # in place of `forward`, for a whole graph without gradients


def compile_calls(graph: Graph, examples: Sequence[Any], compilers: Compilers, options: Options) -> Compiled:
    autograd = [Autograd(x.requires_grad, x.is_leaf) if isinstance(x, torch.Tensor) else Autograd() for x in examples]
    with tracing_state():
        forward = Forward(graph, autograd)
        if cuts := find_cuts(graph, forward):
            plain = compilers._replace(inference=None)
            run = compile_segments(
                graph, forward, cuts, lambda g, flags: _compile(g, Forward(g, flags), plain, options)
            )
        else:
            run = _compile(graph, forward, compilers, options)
    run = without_autocast(run)
    return _keeping_random_state(run, gpus_of(graph)) if any(map(is_random, forward.aten.nodes)) else run


def _keeping_random_state(function: Compiled, gpus: Sequence[torch.device]) -> Compiled:
    """If the graph fails, eager runs in its place, and must draw the same numbers."""

    def run(*inputs: Any) -> Sequence[Any]:
        state = RandomState(gpus)
        try:
            return function(*inputs)
        except Exception as error:
            if not isinstance(error, FinalFailure):
                state.restore()
            raise

    return run


def _lowered(graph: Graph, compilers: Compilers) -> Graph:
    log.stage("aten", lambda: print_graph(graph))
    return check_graph(compilers.lower(graph))


def _compile(calls: Graph, forward: Forward, compilers: Compilers, options: Options) -> Compiled:
    if chunked := with_chunked_losses(calls, forward):
        forward = Forward(chunked, list(forward.autograd.values()))
    results = Results(forward)
    if any(result.differentiable for result in results.results):
        return results.finish(_compile_training(calls, forward, results, compilers, options))
    graph = functional_forward(forward, results.results).graph.remove_dead_nodes()
    return results.finish((compilers.inference or compilers.forward)(_lowered(graph, compilers)))


def _compile_training(
    calls: Graph, forward: Forward, results: Results, compilers: Compilers, options: Options
) -> Compiled:
    draws, scope = any(map(is_random, forward.aten.nodes)), current_scope()
    written = [result.position for result in results.results if result.kind == "input"]
    joint = trace_joint(forward, results.results)
    joint = joint._replace(graph=_lowered(joint.graph, compilers))
    halves = partition(joint, compilers.dialect, options.memory_budget, written)
    run_forward = compilers.forward(halves.forward)
    sizes = [position for position, node in enumerate(halves.forward.inputs) if not isinstance(node.meta, TensorMeta)]
    for kept, received in zip(
        halves.forward.outputs[joint.result_count :], halves.backward.inputs[len(sizes) :], strict=False
    ):
        received.meta = kept.meta._replace(offset=0) if isinstance(kept, Node) else kept
    backward, reached_from = halves.backward, joint.reached_from

    def make_backward(absent: tuple[bool, ...]) -> Compiled:
        with scope.entered(), torch.no_grad():
            return compilers.backward(pruned(backward, absent, reached_from, compilers.dialect))

    return Training(
        calls,
        run_forward,
        make_backward,
        places=[(result.kind, result.position) for result in results.results],
        differentiable=[result.differentiable for result in results.results],
        sizes=sizes,
        written=written,
        checked_inputs=sorted(joint.kept_inputs.difference(written)),
        checked_results=sorted(joint.kept_results),
        draws_on=gpus_of(calls) if draws else None,
        kernel_randomness=compilers.kernel_randomness,
        is_linear=not any(getattr(node.target, "has_custom_backward", False) for node in calls.nodes),
    )
