"""From a joint graph to a compiled forward, with all that its autograd nodes need to build and run backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pycompile.autograd.dialects import Compilers, Dialect
from pycompile.autograd.footprint import idle_inputs, with_footprints
from pycompile.autograd.forward import ForwardTrace
from pycompile.autograd.joint import Joint, partly_needed_inputs
from pycompile.autograd.partition import partition, pruned
from pycompile.autograd.rerun import RerunBuilder
from pycompile.autograd.results import Results
from pycompile.autograd.runtime.function import Backward, Training
from pycompile.autograd.runtime.rerun_variants import RerunVariants
from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.convention import Compilation, CompiledGraph, Staged
from pycompile.graph.custom_function import CustomFunction
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.nested import all_nodes
from pycompile.graph.randomness import gpus_of, is_random
from pycompile.graph.wrappers import witnesses_in
from pycompile.options import Options
from pycompile.recipes import Deferred
from pycompile.records import NamedTuple
from pycompile.runtime.updates import with_updates
from pycompile.symbolic.scope import Scope, current_scope


def compile_training(
    calls: Graph,
    forward: ForwardTrace,
    results: Results,
    joint: Joint,
    compilers: Compilers,
    options: Options,
    stage_rerun: Callable[[Graph, ForwardTrace], Staged],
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
        stage_rerun,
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
