"""The passes of this stage, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import torch

from pycompile.autograd.chunking import with_chunked_losses
from pycompile.autograd.dialects import Compilers
from pycompile.autograd.forward import Autograd, ForwardTrace, trace_forward
from pycompile.autograd.joint import functional_forward, trace_joint
from pycompile.autograd.nested import with_aten_bodies
from pycompile.autograd.recomputation import with_recomputation
from pycompile.autograd.reinplace import partly_written_inputs
from pycompile.autograd.results import Results, collect_results
from pycompile.autograd.runtime.wrappers import keeping_random_state, without_autocast
from pycompile.autograd.segments import Stage, all_fallbacks, find_cuts, stage_segments
from pycompile.diagnostics import log
from pycompile.graph import Graph, Modes, leaves, leaves_of, map_nodes
from pycompile.graph.attention import with_math_attention
from pycompile.graph.checker import check_graph
from pycompile.graph.checkpoint import inline_checkpoints
from pycompile.graph.convention import Compilation, Staged
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.leafness import is_leaf
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import gpus_of, is_random
from pycompile.options import Options
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.modes import tracing_state
from pycompile.tracing.standin import StandIn


def stage_calls(graph: Graph, examples: Sequence[object], compilers: Compilers, options: Options) -> Staged:
    graph = inline_checkpoints(graph)
    if options.eager_random:
        graph = with_math_attention(graph, even_with_dropout=True)
    autograd = [Autograd(x.requires_grad, is_leaf(x)) if isinstance(x, torch.Tensor) else Autograd() for x in examples]

    def stage(calls: Graph) -> tuple[ForwardTrace, Staged]:
        with tracing_state():
            forward = trace_forward(calls, autograd)
            forward.outer_backward.refuse_lost_paths([*forward.outputs, *[x.base for x in forward.first_tracked_write]])
            return forward, _stage_whole(calls, forward, compilers, options)

    if compilers.takes_regions and options.memory_budget == 1 and compilers.takes_regions(graph):
        from pycompile.autograd.regions import with_regions  # late, to shorten the cold start of small graphs

        pairs = zip(graph.inputs, examples, autograd, strict=True)
        parameters = {node for node, x, flags in pairs if flags.requires_grad or isinstance(x, torch.nn.Parameter)}
        forward, staged = with_regions(graph, parameters, functools.partial(_lowered, compilers=compilers), stage)
    else:
        forward, staged = stage(graph)
    draws = any(map(is_random, forward.aten.nodes)) or any(isinstance(x.target, ControlFlow) for x in graph.nodes)

    def finish() -> Compilation:
        with tracing_state():
            run, fallbacks = staged()
        if Modes.current().casts:
            run = without_autocast(run)
        if draws:
            run = keeping_random_state(run, gpus_of(graph))
        return Compilation(run, fallbacks)

    return finish


def _stage_whole(graph: Graph, forward: ForwardTrace, compilers: Compilers, options: Options) -> Staged:
    plain = compilers._replace(inference=None)  # whose inputs are not those of the whole

    def stage_part(part: Graph, autograd: Sequence[Autograd]) -> Staged:
        return _stage_whole(part, trace_forward(part, autograd), plain, dataclasses.replace(options, bucket_bytes=0))

    def stage_piece(piece: Graph, traced: ForwardTrace, compilers: Compilers) -> Staged:
        if piece.nodes and isinstance(piece.nodes[0].target, ControlFlow):
            return _stage_control_flow(piece, traced, stage_part)
        return _stage_uncut(piece, traced, compilers, options)

    def stage_segment(segment: Graph, autograd: Sequence[Autograd]) -> Staged:
        return stage_piece(segment, trace_forward(segment, autograd), plain)

    if cuts := find_cuts(graph, forward, options):
        shares = len(cuts) > 1 and compilers.takes_regions and compilers.takes_regions(graph)
        return stage_segments(graph, forward, cuts, _once_for_equal(stage_segment) if shares else stage_segment)
    return stage_piece(graph, forward, compilers)


def _once_for_equal(stage: Stage) -> Stage:
    """Has equal segments share their code, as those of layers that fill a KV cache in training do."""
    from pycompile.autograd.repeats import form_of  # late, to shorten the cold start of small graphs

    known: dict[Hashable, Staged] = {}

    def stage_once(segment: Graph, autograd: Sequence[Autograd]) -> Staged:
        if (key := (form_of(segment), *autograd)) not in known:
            known[key] = functools.cache(stage(segment, autograd))
        return known[key]

    return stage_once


def _stage_apart(
    compilers: Compilers | Callable[[], Compilers], options: Options, graph: Graph, forward: ForwardTrace
) -> Staged:
    """For a graph that no frame has captured. It has no control flow, and nobody can put a hook on its results."""
    plain = (compilers if isinstance(compilers, Compilers) else compilers())._replace(inference=None)
    return _stage_uncut(graph, forward, plain, options)


def _stage_control_flow(segment: Graph, forward: ForwardTrace, stage: Stage) -> Staged:
    """Its subgraphs are compiled apart, and autograd follows whichever of them run."""
    result = Graph.of(segment.inputs, segment.nodes, segment.outputs)
    call = result.nodes[0]
    assert call.modes
    call.modes = call.modes._replace(autocast=tuple((False, dtype) for _, dtype in call.modes.autocast))
    control = call.target
    assert isinstance(control, ControlFlow)
    tensors = leaves_of(StandIn, map_nodes(forward.values.__getitem__, segment.nodes[0].args[0]))
    sizes = leaves(call.args[1])
    flags = [*control.needs_gradients(tensors), *[False for _ in sizes]]
    autograd = [Autograd(wanted, is_leaf=False) for wanted in flags]
    bodies = [
        stage(inline_checkpoints(body, call.provenance.checkpoint), autograd) for body in control.subgraphs.values()
    ]

    def finish() -> Compilation:
        parts = [body() for body in bodies]
        call.target = dataclasses.replace(control, bodies=[part.run for part in parts])
        return Compilation(Interpreter(result), all_fallbacks(parts))

    return finish


def _lowered(graph: Graph, compilers: Compilers) -> Graph:
    graph = with_aten_bodies(graph, compilers.dialect.writes_in_place)
    log.stage("aten", lambda: print_graph(graph))
    return check_graph(compilers.lower(graph))


def _stage_uncut(calls: Graph, forward: ForwardTrace, compilers: Compilers, options: Options) -> Staged:
    if chunked := with_chunked_losses(calls, forward):
        forward = trace_forward(chunked, list(forward.autograd.values()))
    partly_written = partly_written_inputs(forward.aten) if compilers.dialect.writes_in_place else frozenset()
    results = collect_results(forward, partly_written)
    if any(result.differentiable for result in results.results):
        from pycompile.autograd.training import compile_training  # late, to shorten the cold start of inference

        joint = trace_joint(forward, results.results)
        joint = joint._replace(graph=_lowered(joint.graph, compilers))
        stage_rerun = functools.partial(_stage_apart, compilers.remake or compilers, options)
        return lambda: compile_training(calls, forward, results, joint, compilers, options, stage_rerun)
    lowered = _lowered(functional_forward(forward, results.results).graph.remove_dead_nodes(), compilers)
    lowered = with_recomputation(lowered, calls, forward.aten, compilers.dialect, options.memory_budget)
    return lambda: _compile_inference(lowered, results, compilers)


def _compile_inference(graph: Graph, results: Results, compilers: Compilers) -> Compilation:
    compiled = (compilers.inference or compilers.forward)(graph, results.updates)
    return Compilation(results.finish(compiled.run), compiled.fallbacks)
