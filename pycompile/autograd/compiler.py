"""The passes of this stage, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from pycompile.autograd.chunking import with_chunked_losses
from pycompile.autograd.dialects import Dialect
from pycompile.autograd.footprint import idle_inputs, with_footprints
from pycompile.autograd.forward import Autograd, ForwardTrace, trace_forward
from pycompile.autograd.joint import Joint, functional_forward, partly_needed_inputs, trace_joint
from pycompile.autograd.nested import with_aten_bodies
from pycompile.autograd.partition import partition, pruned
from pycompile.autograd.recomputation import with_recomputation
from pycompile.autograd.reinplace import partly_written_inputs
from pycompile.autograd.rerun import RerunBuilder
from pycompile.autograd.results import Results, collect_results
from pycompile.autograd.runtime.function import Backward, Training
from pycompile.autograd.runtime.rerun_variants import RerunVariants
from pycompile.autograd.runtime.wrappers import keeping_random_state, without_autocast
from pycompile.autograd.segments import Stage, all_fallbacks, find_cuts, stage_segments
from pycompile.diagnostics import log
from pycompile.graph import Graph, Modes, Node, TensorMeta, leaves, leaves_of, map_nodes
from pycompile.graph.attention import with_math_attention
from pycompile.graph.checker import check_graph
from pycompile.graph.checkpoint import inline_checkpoints
from pycompile.graph.convention import Compilation, CompiledGraph, InputUpdate, Staged
from pycompile.graph.custom_function import CustomFunction
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.leafness import is_leaf
from pycompile.graph.nested import all_nodes
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import gpus_of, is_random
from pycompile.graph.wrappers import witnesses_in
from pycompile.options import Options
from pycompile.recipes import Deferred
from pycompile.runtime.updates import with_updates
from pycompile.symbolic.scope import Scope, current_scope
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.modes import tracing_state
from pycompile.tracing.standin import StandIn

ForwardCompiler = Callable[[Graph, Sequence[InputUpdate]], CompiledGraph]


class Compilers(NamedTuple):
    """What the later stages do with functional graphs."""

    lower: Callable[[Graph], Graph]  # from ATen to the dialect
    dialect: Dialect
    forward: ForwardCompiler
    backward: Callable[[Graph], CompiledGraph]  # its function takes one list, and may empty it
    kernel_randomness: bool = False
    # In place of `forward`, for a whole graph without gradients.
    inference: ForwardCompiler | None = None
    # In place of `forward`, for one with gradients. It is given the inputs that it may store some outputs into.
    storing: Callable[[Graph, Mapping[int, int]], CompiledGraph] | None = None
    takes_regions: Callable[[Graph], bool] | None = None  # whether the layers of a graph of torch calls may be regions
    is_stored: bool = False
    remake: Callable[[], Compilers] | None = None  # it gives these compilers again, and can be stored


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
        return stage_segments(graph, forward, cuts, stage_segment)
    return stage_piece(graph, forward, compilers)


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
        joint = trace_joint(forward, results.results)
        joint = joint._replace(graph=_lowered(joint.graph, compilers))
        return lambda: _compile_training(calls, forward, results, joint, compilers, options)
    lowered = _lowered(functional_forward(forward, results.results).graph.remove_dead_nodes(), compilers)
    lowered = with_recomputation(lowered, calls, forward.aten, compilers.dialect, options.memory_budget)
    return lambda: _compile_inference(lowered, results, compilers)


def _compile_inference(graph: Graph, results: Results, compilers: Compilers) -> Compilation:
    compiled = (compilers.inference or compilers.forward)(graph, results.updates)
    return Compilation(results.finish(compiled.run), compiled.fallbacks)


def _compile_training(
    calls: Graph, forward: ForwardTrace, results: Results, joint: Joint, compilers: Compilers, options: Options
) -> Compilation:
    # A custom operator may draw without a tag that says so.
    draws = any(is_random(node) or is_custom_operator(node.target) for node in forward.aten.nodes)
    is_linear = not any(isinstance(node.target, CustomFunction) for node in all_nodes(calls))
    written = [update.position for update in results.updates]
    halves = partition(joint, compilers.dialect, options.memory_budget, written)
    input_position = {node: at for at, node in enumerate(halves.forward.inputs)}
    passed_on = [input_position.get(x) if isinstance(x, Node) else None for x in halves.forward.outputs]
    # A replay also needs the old values of the inputs that a later segment writes to.
    flags = list(forward.autograd.values())
    needed = {position for half in halves.backwards for position in half.depends_on}
    written_later = [position for position in sorted(needed.difference(written)) if flags[position].is_written_later]
    changed = [*written, *written_later]
    in_place = [result.position for result in results.results if result.in_place]
    read_in_part = [*in_place, *written_later] if compilers.dialect.writes_in_place else []
    idle = idle_inputs(halves.forward, results.updates)
    forward_graph, footprints = with_footprints(halves.forward, read_in_part)
    # The updates are committed last, once the old values are kept for a replay and the new ones have their history.
    # Those of idle inputs need neither, so the forward may store them.
    stores = {output: x.position for output, x in enumerate(results.updates) if x.position in idle}
    compiled = compilers.storing(forward_graph, stores) if compilers.storing else compilers.forward(forward_graph, ())
    run_forward, layouts, fallbacks = compiled
    sizes = [position for position, node in enumerate(halves.forward.inputs) if not isinstance(node.meta, TensorMeta)]
    witnesses = witnesses_in(calls)
    backwards = []
    for traced, half in zip(joint.backwards, halves.backwards, strict=True):
        for position, received in zip(half.kept, half.graph.inputs[len(sizes) :], strict=False):
            layout = layouts[position]
            assert layout is not None
            received.meta = layout._replace(offset=0)
        group = traced.group
        builder = BackwardBuilder(
            half.graph, list(group.leaves.values()), current_scope(), compilers.dialect, compilers.backward
        )
        backward = Backward(
            Deferred(builder),
            roots=group.roots,
            leaves=list(group.leaves),
            kept=half.kept,
            learnt=half.learnt,
            checked_inputs=sorted(traced.kept_inputs.difference(written)),
            checked_results=sorted(traced.kept_results),
            depends_on=[position for position in half.depends_on if position not in changed],
            needed_by=partly_needed_inputs(joint, group.roots) if is_linear else {},
            ties=traced.ties,
            kept_inputs=[passed_on[position] for position in half.kept],
            runs_once=group.saves_tensors or bool(half.kept),
        )
        backward.watch(witnesses)
        backwards.append(backward)
    overwritten = [position for position in changed if position not in idle]
    rerun = RerunBuilder(
        functools.partial(_stage_apart, compilers.remake or compilers, options),
        current_scope(),
        are_leaves=[x.is_leaf for x in flags],
        written=written,
        cloned=[position for position in overwritten if position not in footprints],
        results=[(x.kind, x.position, x.node.tensor) for x in results.results],
    )
    training = Training(
        deferred := Deferred[Graph](calls),
        RerunVariants(deferred, Deferred(rerun), compilers.is_stored),
        run_forward,
        backwards,
        places=[(result.kind, result.position) for result in results.results],
        requires_grad=[x.requires_grad for x in flags],
        sizes=sizes,
        written=changed,
        overwritten=overwritten,
        footprints=footprints,
        draws_on=gpus_of(calls) if draws else None,
        kernel_randomness=compilers.kernel_randomness,
        is_linear=is_linear,
        is_stored=compilers.is_stored,
    )
    if options.background and compilers.is_stored:  # or the first backward would have to wait
        for backward in backwards:
            fallbacks += training.prepare(backward, (False,) * len(backward.roots))
    return Compilation(results.finish(with_updates(training, results.updates)), fallbacks)


class BackwardBuilder(NamedTuple):
    backward: Graph
    reached_from: Sequence[set[int]]
    scope: Scope
    dialect: Dialect
    compile: Callable[[Graph], CompiledGraph]

    def __call__(self, absent: tuple[bool, ...]) -> CompiledGraph:
        with self.scope.entered(), torch.no_grad():
            return self.compile(pruned(self.backward, absent, self.reached_from, self.dialect))
