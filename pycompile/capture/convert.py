"""From a frame to a variant: traces it, has a back end compile its graph, and finishes its guards."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pycompile.capture.attempts import capture
from pycompile.capture.dispatch.cache import Variants
from pycompile.capture.dispatch.deopt import Deopt
from pycompile.capture.dispatch.trampoline import resume
from pycompile.capture.dispatch.variant import FrameCode, Variant
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import CompileError, Refused, Unsupported
from pycompile.graph.printer import print_graph
from pycompile.recipes import Deferred
from pycompile.runtime.extension import _C


class FrameConversion:
    """Turns one frame into a variant.

    Only the constructor reads the program's objects and torch's settings: `finish` may run on another thread.
    """

    def __init__(self, variants: Variants, function: Any, values: Sequence[Any]) -> None:
        self.variants = variants
        self.cache = variants.cache
        self.captured = capture(function, variants.entry, values, variants.dynamism, variants.rejection)
        self.trace = self.captured.trace
        reason = self.captured.reason
        self.message = reason and f"{reason.origin or self.cache.name}: {reason.cause}. {reason.remedy}"
        if reason and self.cache.options.fullgraph and not reason.eager_raises:
            raise CompileError(f"graph break at {self.message}") from None
        self.fallbacks = counters.fallbacks.copy()
        try:
            with self._refusing():
                self.staged = self._stage()
        except BaseException:
            self.trace.heap.release()
            raise
        self.is_storable = self.trace.guards.is_storable
        self.has_graph = bool(self.trace.recorder.graph.nodes)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Has the frame traced again without a call that a later stage cannot take."""
        trace = self.trace
        try:
            yield
        except Unsupported as unsupported:
            break_step = unsupported.break_step
            if not break_step or (trace.stop_at is not None and trace.stop_at <= break_step):
                raise  # no earlier break can leave the call out
            unsupported.break_guards = trace.guards.finish(())
            raise Refused from unsupported

    def _stage(self) -> Callable[[], Callable[..., Any]] | None:
        graph = self.trace.recorder.graph
        if self.captured.result is None or not graph.nodes:
            return None
        log.stage("capture", lambda: print_graph(graph), graph.origins(), self.cache.name)
        options = dataclasses.replace(self.cache.options, bucket_bytes=self.captured.bucket_bytes)
        with self.trace.scope.entered():
            return self.cache.backend.stage(graph, [value for _, value in self.captured.inputs], options)

    def finish(self) -> Variant:
        trace = self.trace
        reason = self.captured.reason
        try:
            with self._refusing():
                code = self._code()
                trace.inputs.finish()
                guards = trace.guards.finish(self.captured.builder.parameters)
        finally:
            trace.heap.release()
        if reason:
            log.stage("breaks", lambda: str(self.message), [reason.origin])
        log.stage("frames", lambda: code.source)
        log.stage("guards", guards.describe)
        fallbacks = counters.fallbacks - self.fallbacks
        return Variant(
            guards,
            self.captured.break_guards,
            Deferred(code),
            self.variants.dynamism,
            is_for_error=bool(reason and reason.eager_raises),
            has_graph=self.has_graph,
            breaks=bool(reason),
            fallbacks=fallbacks,
        )

    def _code(self) -> FrameCode:
        builder = self.captured.builder
        result = self.captured.result
        inputs = self.captured.inputs
        graph = self.trace.recorder.graph
        if result is None:
            return builder.function(f"{builder.constant(_C)}.RUN_IN_EAGER", [], None, None)
        if self.captured.is_break and self.variants.entry.present is None:
            result = f"{builder.constant(resume)}(variants.cache.continue_frame, {result})"
        if self.staged is None:
            return builder.function(result, [], None, None)
        with self.trace.scope.entered():
            compiled = self.staged()
        failed = Deopt(graph, self.trace.inputs.written(graph), self.cache.backend.commits_last)
        return builder.function(result, [source for source, _ in inputs], compiled, failed)
