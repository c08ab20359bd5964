"""From a frame to a variant: traces it, has a back end compile its graph, and finishes its guards."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from pycompile.capture.appends import with_donations
from pycompile.capture.attempts import Captured, capture
from pycompile.capture.dispatch.cache import Cache, Variants
from pycompile.capture.dispatch.deopt import Deopt
from pycompile.capture.dispatch.staging import Example, Staging
from pycompile.capture.dispatch.trampoline import resume
from pycompile.capture.dispatch.variant import FrameCode, Variant, gpu_models
from pycompile.capture.guards.accumulators import thawed
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.replay import with_gated_gradients, with_thawed_inputs
from pycompile.diagnostics import log
from pycompile.errors import CompileError, EagerByDesign, Refused, Unsupported
from pycompile.graph import Graph, Modes
from pycompile.graph.assumptions import check_size, check_truth, symbols_in
from pycompile.graph.checkpoint import outline_checkpoints
from pycompile.graph.convention import Compilation, Staged
from pycompile.graph.modes import WithoutOverrides
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import gpus_of
from pycompile.recipes import Deferred
from pycompile.runtime.extension import _C
from pycompile.symbolic.expr import DataSymbol
from pycompile.tracing.blocks import BlockCall


def convert_frame(variants: Variants, function: types.FunctionType, values: Sequence[object]) -> FrameConversion:
    """Traces a frame, and hands its graph to the back end.

    Only this step reads the program's objects and torch's settings: `finish` may run on another thread.
    """
    cache = variants.cache
    variants.dynamism.nests = cache.backend.nests
    variants.dynamism.may_break = not cache.options.fullgraph
    captured = capture(function, variants.entry, values, variants.dynamism, variants.rejection)
    if variants.dynamism.reconsider():
        captured.trace.heap.release()
        captured = capture(function, variants.entry, values, variants.dynamism)
    reason = captured.reason
    if reason and cache.options.fullgraph and not reason.eager_raises:
        raise CompileError(f"graph break at {_describe_break(reason, cache)}") from None
    if cache.backend.generates_code:
        captured = with_donations(captured)
    trace = captured.trace
    try:
        with _refusing(trace), torch._C.DisableTorchFunction():
            staged, staging = _stage(captured, cache)
    except BaseException:
        trace.heap.release()
        raise
    return FrameConversion(
        variants,
        captured,
        staged,
        staging,
        is_storable=trace.guards.is_storable,
        has_graph=bool(trace.recorder.graph.nodes),
    )


def _describe_break(reason: Unsupported, cache: Cache) -> str:
    return f"{reason.origin or cache.name}: {reason.cause}. {reason.remedy}"


@contextlib.contextmanager
def _refusing(trace: Trace) -> Iterator[None]:
    """Has the frame traced again without a call that a later stage cannot take."""
    try:
        yield
    except Unsupported as unsupported:
        break_step = unsupported.break_step
        if trace.loops.give_up_at(break_step, unsupported.cause):
            unsupported.break_step = 0  # no break is needed yet
            raise Refused from unsupported
        if not break_step or (trace.stop_at is not None and trace.stop_at <= break_step):
            raise  # no earlier break can leave the call out
        unsupported.break_guards = trace.guards.finish(())
        raise Refused from unsupported


def _stage(captured: Captured, cache: Cache) -> tuple[Staged, Staging] | tuple[None, None]:
    recorder = captured.trace.recorder
    graph = recorder.graph
    if captured.result is None or not graph.nodes:
        return None, None
    if not cache.backend.commits_last and not cache.options.fullgraph and any(captured.trace.inputs.written(graph)):
        _refuse_assumptions(graph)
    if recorder.checkpoints:
        graph = outline_checkpoints(graph.inputs, graph.nodes, graph.outputs, recorder.checkpoints)
    log.stage("capture", lambda: print_graph(graph), recorder.graph.origins(), cache.name)
    drops = () if recorder.has_custom_operators else captured.trace.grads.drops()
    options = dataclasses.replace(
        cache.options, bucket_bytes=captured.bucket_bytes, donated=captured.donated, drops=drops
    )
    examples = [value for _, value in captured.inputs]
    frozen = [cast(torch.Tensor, examples[at]) for at in captured.trace.inputs.thawed(recorder.graph)]
    with captured.trace.scope.entered(), thawed(frozen):
        kept = [Example.of(x) if isinstance(x, torch.Tensor) else x for x in examples]
        own_graph = None if graph is recorder.graph else graph
        staging = Staging(own_graph, kept, options, captured.trace.scope, Modes.current())
        return cache.backend.stage(graph, examples, options), staging


def _refuse_assumptions(graph: Graph) -> None:
    """A graph that writes to its inputs as it goes cannot start again in eager, as one must whose assumption fails."""
    if any(node.target is check_size or isinstance(node.target, BlockCall) for node in graph.nodes):
        source = next(x for x in graph.nodes if any(isinstance(s.symbol, DataSymbol) for s in symbols_in(x.meta)))
        cause = "a size depends on data, in a graph that writes to an input and whose backend cannot undo that"
        raise Unsupported(cause, "Use the default backend.").at(source.provenance)
    for check in (node for node in graph.nodes if node.target is check_truth):
        cause = "a branch on a tensor's value, in a graph that writes to an input and whose backend cannot undo that"
        raise Unsupported(cause, "Use the default backend.").at(check.provenance)


@dataclasses.dataclass(eq=False, repr=False)
class FrameConversion:
    """A frame that has been traced, and whose code is still to be made."""

    variants: Variants
    captured: Captured
    staged: Staged | None  # None if there is no graph to run
    staging: Staging | None
    is_storable: bool
    has_graph: bool

    def finish(self) -> Variant:
        """Makes the code, and then the guards, to which making it may add."""
        trace = self.captured.trace
        reason = self.captured.reason
        try:
            with _refusing(trace), torch._C.DisableTorchFunction():
                with trace.scope.entered():
                    compilation = self.staged() if self.staged else None
                code = self._code(compilation)
                if compilation and self.variants.cache.backend.generates_code:
                    code = code._replace(run=compilation.run, staging=Deferred(self.staging))
                trace.inputs.finish()
                guards = trace.guards.finish(self.captured.builder.parameters)
        finally:
            trace.heap.release()
        graph_break = None
        if reason and self.captured.is_break:
            origins = [reason.origin] if reason.origin else []
            graph_break = log.Event("breaks", _describe_break(reason, self.variants.cache), origins)
            log.stage("breaks", graph_break.text.__str__, origins)
        log.stage("frames", lambda: code.source)
        log.stage("guards", guards.describe)
        return Variant(
            guards,
            self.captured.break_guards,
            Deferred(code),
            self.variants.dynamism,
            is_for_error=bool(reason and reason.eager_raises),
            has_graph=self.has_graph,
            graph_break=graph_break,
            notice=_describe_break(reason, self.variants.cache) if isinstance(reason, EagerByDesign) else "",
            fallbacks=compilation.fallbacks if compilation else (),
            gpus=gpu_models(gpus_of(trace.recorder.graph)),
        )

    def _code(self, compilation: Compilation | None) -> FrameCode:
        builder = self.captured.builder
        result = self.captured.result
        inputs = self.captured.inputs
        trace = self.captured.trace
        graph = trace.recorder.graph
        if result is None:
            return builder.function(f"{builder.constant(_C)}.RUN_IN_EAGER", [], None, None)
        if self.captured.is_break and self.variants.entry.present is None:
            result = f"{builder.constant(resume)}(variants.cache.continue_frame, {result})"
        if compilation is None:
            return builder.function(result, [], None, None)
        failed = Deopt(graph, trace.inputs.written(graph), self.variants.cache.backend.commits_last)
        positions = trace.inputs.thawed(graph)
        run = with_thawed_inputs(compilation.run, positions) if positions else compilation.run
        if gated := trace.optional_blocks.gated:
            run = with_gated_gradients(
                run, [graph.inputs.index(node) for node in gated], trace.optional_blocks.flags_at
            )
        if trace.overrides.began_with_modes or trace.wrappers.are_in_use:
            run = WithoutOverrides(run)
        return builder.function(result, [source for source, _ in inputs], run, failed)
