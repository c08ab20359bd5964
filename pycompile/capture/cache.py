"""The compiled variants of a function, and what happens when none of them fits a call."""

from __future__ import annotations

import inspect
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pycompile.capture.attempts import Captured, Entry, capture
from pycompile.capture.calls import ASYNCHRONOUS
from pycompile.capture.guards import GuardTree
from pycompile.capture.inputs import Dynamism
from pycompile.capture.interpreter import TooLong
from pycompile.capture.recovery import Recovery
from pycompile.capture.trampoline import resume
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import CompileError, ToolchainError, Unsupported
from pycompile.graph import Graph
from pycompile.graph.printer import print_graph
from pycompile.options import Options
from pycompile.runtime.extension import _C


class Backend(NamedTuple):
    compile: Callable[[Graph, Sequence[Any], Options], Callable[..., Any]]
    commits_last: bool  # whether its code leaves the inputs unchanged when it fails


_lock = threading.RLock()  # one compilation at a time
_thread = threading.local()


def is_compiling() -> bool:
    return getattr(_thread, "compiling", False)


def describe_code(code: types.CodeType) -> str:
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"


class Stance:
    name = "default"

    def set(self, name: str) -> str:
        """Gives the stance before."""
        before, self.name = self.name, name
        _C.force_eager(name == "force_eager")
        return before


stance = Stance()


class Cache:
    """All that has been compiled for one function or module class, under one set of options."""

    def __init__(self, name: str, backend: Backend, options: Options) -> None:
        self.name, self.backend, self.options = options.name or name, backend, options
        self.entry = Variants(self, Entry())
        self.continuations: dict[tuple[Any, Entry], Variants] = {}

    def clear(self) -> None:
        self.entry.forget()
        self.continuations.clear()

    def continue_frame(self, function: Any, entry: Entry, values: tuple[Any, ...]) -> Any:
        key = (function.__code__, entry)
        variants = self.continuations.get(key) or self.continuations.setdefault(key, Variants(self, entry))
        return variants.dispatch(function, values, variants.missed)


class Variants(_C.Variants):
    """The variants of one frame, from one entry point. The extension picks among them."""

    def __init__(self, cache: Cache, entry: Entry) -> None:
        super().__init__()
        self.cache, self.entry = cache, entry
        self.forget()

    def forget(self) -> None:
        self.clear()
        self.trees: list[GuardTree] = []
        self.dynamism = Dynamism(self.cache.options.dynamic)
        self.has_graph = self.gave_up = False

    def missed(self, function: Any, values: tuple[Any, ...]) -> Any:
        if self.gave_up or is_compiling() or function.__code__.co_flags & (inspect.CO_GENERATOR | ASYNCHRONOUS):
            return _C.RUN_IN_EAGER
        if stance.name == "fail_on_recompile" and self.trees:
            guard = self._failed_guard(function, values)
            raise CompileError(f"{self.cache.name} must be compiled again, as this guard fails: {guard}")
        if stance.name == "eager_on_recompile" and self.trees:
            return _C.RUN_IN_EAGER
        known = len(self.trees)
        with _lock:
            if len(self.trees) == known and not self.gave_up:  # or another thread has just compiled something
                self._compile_or_give_up(function, values)
        # Tracing may have filled in a lazy attribute that its guards found absent, so this can miss once more.
        return self.dispatch(function, values, self.missed)

    def _distrust_data(self) -> None:
        """From now on the graph breaks at sizes that depend on data, where guards can tell the cases apart."""
        if self.dynamism.trusts_data and not self.cache.options.fullgraph:
            self.dynamism.trusts_data = False
            self.clear()
            self.trees = []

    def _failed_guard(self, function: Any, values: tuple[Any, ...]) -> str:
        return self.trees[-1].explain(self.trees[-1].first_failure((function, *values)))

    def _compile_or_give_up(self, function: Any, values: tuple[Any, ...]) -> None:
        code, options = function.__code__, self.cache.options
        where = self.cache.name if self.entry.present is None else f"the rest of {describe_code(code)}"
        _thread.compiling = True
        try:
            if self.trees:
                cause = self._failed_guard(function, values)
                log.stage("recompiles", lambda: f"{where}: it no longer holds that {cause}")
                if len(self.trees) >= options.recompile_limit:
                    if self.has_graph:
                        raise TooLong(f"recompile_limit is reached, and this guard keeps failing: {cause}")
                    self.gave_up = True  # there was only Python to run here
                    return
            self._compile(function, values)
        except CompileError:
            raise
        except Exception as error:
            expected = isinstance(error, (TooLong, ToolchainError, Unsupported))
            cause = str(error) if expected else f"the compiler failed with {type(error).__name__}: {error}"
            log.stage("failures", traceback.format_exc)
            if options.fullgraph:
                raise CompileError(f"{where} cannot be compiled: {cause}") from error
            self.gave_up = True
            counters.eager_frames += 1
            log.warn_once(
                "toolchain" if isinstance(error, ToolchainError) else where, f"pycompile runs {where} in eager: {cause}"
            )
        finally:
            _thread.compiling = False

    def _compile(self, function: Any, values: tuple[Any, ...]) -> None:
        counters.traces += 1
        refusal = None
        while True:
            captured = capture(function, self.entry, values, self.dynamism, refusal)
            reason = captured.reason
            message = reason and f"{reason.origin or self.cache.name}: {reason.cause}. {reason.remedy}"
            if reason and self.cache.options.fullgraph and not reason.eager_raises:
                raise CompileError(f"graph break at {message}") from None
            try:
                run = self._assemble(captured)
                break
            except Unsupported as unsupported:
                moment = unsupported.origin and unsupported.origin.moment
                if not moment or (captured.trace.stop_at or moment + 1) <= moment:
                    raise
                refusal = unsupported
            finally:
                captured.trace.heap.release()
        if message:
            log.stage("breaks", lambda: message)
            counters.graph_breaks += 1
        captured.trace.inputs.finish()
        tree = captured.trace.guards.finish(captured.builder.parameters)
        log.stage("guards", tree.describe)
        self.add(tree.compiled(), run)
        self.trees.append(tree)

    def _assemble(self, captured: Captured) -> Callable[..., Any]:
        builder, result, recorder = captured.builder, captured.result, captured.trace.recorder
        if result is None:
            return lambda: _C.RUN_IN_EAGER
        if captured.is_break and self.entry.present is None:
            result = f"{builder.constant(resume)}({builder.constant(self.cache.continue_frame)}, {result})"
        compiled = None
        if recorder.graph.nodes:
            log.stage("capture", lambda: print_graph(recorder.graph))
            with captured.trace.scope.entered():
                compiled = self.cache.backend.compile(
                    recorder.graph, [value for _, value in captured.inputs], self.cache.options
                )
            counters.graphs += 1
            counters.recompiles += self.has_graph
            self.has_graph = True
        failed = Recovery(
            recorder.graph,
            captured.trace.inputs.written(recorder.graph),
            self.cache.backend.commits_last,
            self._distrust_data,
        )
        run, source = builder.function(result, [source for source, _ in captured.inputs], compiled, failed)
        log.stage("capture", lambda: source)
        return run
