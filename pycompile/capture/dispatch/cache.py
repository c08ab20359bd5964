"""The compiled variants of a function, and what happens when none of them fits a call."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeAlias

from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.dispatch import variant as stored
from pycompile.capture.dispatch.background import workers
from pycompile.capture.dispatch.variant import Variant
from pycompile.capture.guards.checks import GuardList
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.diagnostics import log
from pycompile.diagnostics.progress import progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import CompileError, Refused, ToolchainError, TooLong, Unsupported
from pycompile.graph import Graph, Origin
from pycompile.graph.convention import Staged
from pycompile.graph.modes import WithoutOverrides
from pycompile.options import Options
from pycompile.runtime.collector import collector_paused
from pycompile.runtime.extension import _C
from pycompile.tracing.saved_tensors import may_run_twice

RECOMPILE_REMEDY = "If that keeps changing, pass it as a tensor, or for sizes use dynamic=True."
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class Backend(NamedTuple):
    """What compiles a captured graph."""

    # Does all that depends on torch's process-wide settings. What it gives does the rest, perhaps on another thread.
    stage: Callable[[Graph, Sequence[object], Options], Staged]
    commits_last: bool  # whether its code leaves the inputs unchanged when it fails
    generates_code: bool = False  # which can be stored, and made in the background


class Conversion(Protocol):
    """A frame that has been traced, and whose code is still to be made."""

    is_storable: bool
    has_graph: bool

    def finish(self) -> Variant: ...


# Traces a function on the values of its frame. A cache is given one, so that a warm start need not import the tracer.
ConvertFrame: TypeAlias = Callable[["Variants", types.FunctionType, Sequence[object]], Conversion]

_thread = threading.local()


def describe_code(code: types.CodeType) -> str:
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"


class Stance:
    """The process-wide setting of `set_stance`."""

    name = "default"

    def set(self, name: str) -> str:
        """Sets the stance, and gives the one before."""
        before = self.name
        self.name = name
        _C.force_eager(name == "force_eager")
        return before


stance = Stance()


class Cache:
    """All that has been compiled for one function or module class, under one set of options."""

    def __init__(self, name: str, backend: Backend, options: Options, convert_frame: ConvertFrame) -> None:
        self.name = options.name or name
        self.backend = backend
        self.options = options
        self.convert_frame = convert_frame
        self.entry = Variants(self, Entry(), self.name)
        self.submodules: dict[str, Variants] = {}  # that a module's other methods call, by their kind
        self.continuations: dict[tuple[types.CodeType, Entry], Variants] = {}

    def clear(self) -> None:
        self.entry.forget()
        self.submodules.clear()
        self.continuations.clear()

    def continue_frame(self, function: types.FunctionType, entry: Entry, values: tuple[object, ...]) -> object:
        key = (function.__code__, entry)
        variants = self.continuations.get(key) or self.continuations.setdefault(
            key, Variants(self, entry, f"the rest of {describe_code(function.__code__)}")
        )
        return variants.dispatch(function, values, variants.missed)


class Variants(_C.Variants):
    """The variants of one frame, from one entry point. The extension picks among them."""

    def __init__(self, cache: Cache, entry: Entry, name: str) -> None:
        super().__init__()
        self.cache = cache
        self.entry = entry
        self.name = name
        self.forget()

    def forget(self) -> None:
        self.clear()
        self.guard_lists: list[GuardList] = []
        self.dynamism = Dynamism(self.cache.options.dynamic)
        self.has_graph = self.gave_up = False
        self.rejection: Unsupported | None = None  # the call that the next trace must leave out
        self.pending: tuple[int, Future[Variant]] | None = None  # with the process in whose background it runs

    def missed(self, function: types.FunctionType, values: tuple[object, ...]) -> object:
        """Handles a call that no variant fits: compiles one and runs it, or has the frame run in eager."""
        if self.gave_up or getattr(_thread, "compiling", False) or function.__code__.co_flags & SUSPENDS:
            return _C.RUN_IN_EAGER
        if stance.name == "fail_on_recompile" and self.guard_lists:
            guard = self._failed_guard(function, values)
            raise CompileError(f"{self.name} must be compiled again, as this guard fails: {guard}")
        if stance.name == "eager_on_recompile" and self.guard_lists:
            return _C.RUN_IN_EAGER
        known = len(self.guard_lists)
        with workers.lock:
            # One job at a time, or what a frame calls in eager meanwhile would be compiled as well.
            if self._may_defer() and workers.are_busy and not (self.pending and self.pending[1].done()):
                return _C.RUN_IN_EAGER
            if len(self.guard_lists) == known and not self.gave_up:  # or another thread has just compiled something
                with self._giving_up_on_failure():
                    self._extend(function, values)
        # Tracing may have filled in a lazy attribute that its guards found absent, so this can miss once more.
        return self.dispatch(function, values, self.missed)

    def _may_defer(self) -> bool:
        """Whether to compile in the background. Not in a checkpoint, whose two passes must save and draw alike."""
        return self.cache.options.background and not may_run_twice()

    def distrust_data(self) -> None:
        """Drops the variants, and has later graphs break at sizes that depend on data, which guards can then check."""
        if self.dynamism.trusts_data and not self.cache.options.fullgraph:
            self.dynamism.trusts_data = False
            self.clear()
            self.guard_lists = []

    def _failed_guard(self, function: types.FunctionType, values: tuple[object, ...]) -> str:
        guards = self.guard_lists[-1]
        if len(guards.roots) != len(values) + 1:  # a function shares its cache with all that wrap it
            return "the function is called through the same decorators"
        return guards.explain(guards.first_failure((function, *values)))

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            _thread.compiling = True
            with collector_paused():
                yield
        except CompileError:
            raise
        except Exception as error:
            expected = isinstance(error, (TooLong, ToolchainError, Unsupported))
            cause = str(error) if expected else f"the compiler failed with {type(error).__name__}: {error}"
            log.stage("failures", traceback.format_exc)
            if self.cache.options.fullgraph:
                raise CompileError(f"{self.name} cannot be compiled: {cause}") from error
            self.gave_up = True
            counters.eager_frames += 1
            subject = "toolchain" if isinstance(error, ToolchainError) else self.name
            log.warn_once(subject, f"pycompile runs {self.name} in eager: {cause}")
        finally:
            _thread.compiling = False

    def _extend(self, function: types.FunctionType, values: tuple[object, ...]) -> None:
        """Adds a variant, or gets a step nearer to one."""
        pending, self.pending = self.pending, None
        options = self.cache.options
        if self.guard_lists and not pending and not self.rejection:
            if any(guards.holds_after_setup((function, *values)) for guards in self.guard_lists):
                return
            cause = self._failed_guard(function, values)
            code = function.__code__
            origin = Origin(code.co_filename, code.co_firstlineno, code.co_name)
            log.stage(
                "recompiles", lambda: f"{self.name}: it no longer holds that {cause}. {RECOMPILE_REMEDY}", [origin]
            )
            if len(self.guard_lists) >= options.recompile_limit:
                if self.has_graph:
                    raise TooLong(f"recompile_limit is reached, and this guard keeps failing: {cause}")
                self.gave_up = True  # there was only Python to run here
                return
        try:
            is_ready = pending and pending[0] == os.getpid()
            variant = pending[1].result() if pending and is_ready else self._load_or_compile(function, values)
        except Refused as refused:
            assert isinstance(refused.__cause__, Unsupported)
            self.rejection = refused.__cause__
            return
        if variant:
            WithoutOverrides(self._adopt)(variant)

    def _load_or_compile(self, function: types.FunctionType, values: tuple[object, ...]) -> Variant | None:
        """A variant from the disk cache or a new one, or None if it is being compiled in the background."""
        backend = self.cache.backend
        options = self.cache.options
        key = None
        if backend.generates_code and not options.verify:
            key = stored.key_for(function, values, self.entry, options)
            wants_log = log.wanted_stages() - {"cache"}  # a stored variant would print nothing
            if not wants_log and (variant := stored.load(key, (function, *values), self.dynamism.trusts_data)):
                self.dynamism.learn_from(variant.dynamism)
                return variant

        def finish() -> Variant:
            variant = conversion.finish()
            if key and conversion.is_storable:
                stored.save(key, variant)
            return variant

        counters.traces += not self.rejection
        with progress(self.name):
            try:
                conversion = self.cache.convert_frame(self, function, values)
            finally:
                self.rejection = None
            if not (key and self._may_defer() and conversion.has_graph):
                return finish()
        self.pending = os.getpid(), workers.start(finish)
        return None

    def _adopt(self, variant: Variant) -> None:
        self.add(variant.guards.compiled(), variant.code.get().function(self), variant.is_for_error)
        self.guard_lists.append(variant.guards)
        if variant.notice:
            log.tell_once(variant.notice)
        counters.graph_breaks += variant.breaks
        counters.fallbacks.update(variant.fallbacks)
        counters.graphs += variant.has_graph
        counters.recompiles += variant.has_graph and self.has_graph
        self.has_graph |= variant.has_graph
