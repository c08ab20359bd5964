"""The compiled variants of a function, and what happens when none of them fits a call."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeAlias, cast

import torch

from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.dispatch import storage
from pycompile.capture.dispatch.background import MAX_REST_SECONDS, workers
from pycompile.capture.dispatch.storage import Key, Stored
from pycompile.capture.dispatch.variant import Variant
from pycompile.capture.guards.checks import GuardList
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.python_types import is_ours
from pycompile.diagnostics import log
from pycompile.diagnostics.progress import compiling, progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import CompileError, Refused, ToolchainError, TooLong, Unsupported
from pycompile.graph import Graph, Origin
from pycompile.graph.convention import Staged
from pycompile.options import Options
from pycompile.records import NamedTuple
from pycompile.runtime.cache import store
from pycompile.runtime.collector import collector_paused, long_lived
from pycompile.runtime.extension import _C
from pycompile.runtime.headroom import with_headroom
from pycompile.tracing.saved_tensors import may_run_twice

QUICK_LOAD_BYTES = 200_000  # of stored variants. With `background`, a child process looks through more than that.
QUICK_ADOPTION_STEPS = 10_000  # of guards. With `background`, one request binds more than that, and a later one adopts.
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class Backend(NamedTuple):
    """What compiles a captured graph."""

    # Does all that depends on torch's process-wide settings. What it gives does the rest, perhaps on another thread.
    stage: Callable[[Graph, Sequence[object], Options], Staged]
    commits_last: bool  # whether its code leaves the inputs unchanged when it fails
    generates_code: bool = False  # which can be stored, and made in the background
    nests: bool = False  # whether its graphs may hold the loops and branches of `graph/nested.py`


class Conversion(Protocol):
    """A frame that has been traced, and whose code is still to be made."""

    is_storable: bool
    has_graph: bool

    def finish(self) -> Variant: ...


# Traces a function on the values of its frame. A cache is given one, so that a warm start need not import the tracer.
ConvertFrame: TypeAlias = Callable[["Variants", types.FunctionType, Sequence[object]], Conversion]

_thread = threading.local()


@contextlib.contextmanager
def compiling_nothing() -> Iterator[None]:
    """Inside, this thread runs a frame in eager if no variant fits it."""
    outer, _thread.compiles_nothing = getattr(_thread, "compiles_nothing", False), True
    try:
        yield
    finally:
        _thread.compiles_nothing = outer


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
        self.findings: list[log.Event] = []  # its breaks and what it leaves to eager, for a later `explain`

    def clear(self) -> None:
        self.entry.forget()
        self.submodules.clear()
        self.continuations.clear()
        self.findings.clear()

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
        self.stored: dict[str, GuardList] = {}  # those among them that are also in the cache, by name
        self.with_setup: list[GuardList] = []  # and those that have a setup
        self.dynamism = Dynamism(self.cache.options.dynamic)
        self.has_graph = self.gave_up = False
        self.rejection: Unsupported | None = None  # the call that the next trace must leave out
        # With the process in whose background it runs. A thread gives a variant, and a child process a stored one.
        self.pending: tuple[int, Future[Variant | Stored | None]] | None = None
        self.waiting: dict[str, Stored] = {}  # by name: those from a child or a bundle, until a call fits them
        self.bound: tuple[float, Stored] | None = None  # a large one that a call has fitted, and when to adopt it
        self.bundled_names: set[str] = set()  # of those that have been looked at
        self.may_fork = True  # until a child has come back without a variant

    def missed(self, function: types.FunctionType, values: tuple[object, ...]) -> object:
        """Handles a call that no variant fits: compiles one and runs it, or has the frame run in eager."""
        if getattr(_thread, "compiles_nothing", False) or function.__code__.co_flags & SUSPENDS:
            return _C.RUN_IN_EAGER
        known = len(self.guard_lists)
        is_barred = stance.name != "default" and known > 0

        def is_unchanged() -> bool:  # another thread may have just compiled something
            return len(self.guard_lists) == known

        if self.pending or self.waiting or self.bound or (is_barred and store.bundled):
            with workers.lock, self._giving_up_on_failure():
                if is_unchanged():
                    self._take_what_is_ready(function, values, is_barred)
        if (is_barred or self.gave_up) and is_unchanged():
            if stance.name == "fail_on_recompile" and not self.gave_up:
                raise CompileError(f"{self.name} must be compiled again: {self._describe_miss(function, values)}")
            return _C.RUN_IN_EAGER
        with workers.lock:
            if is_unchanged() and not self.gave_up:
                # One job at a time, or what a frame calls in eager meanwhile would be compiled as well.
                if self._may_defer() and workers.are_busy:
                    return _C.RUN_IN_EAGER
                with self._giving_up_on_failure():
                    if not (self.pending or self.bound):
                        with_headroom(self._extend, function, values)
        # Tracing may have filled in a lazy attribute that its guards found absent, so this can miss once more.
        return self.dispatch(function, values, self.missed)

    def _may_defer(self) -> bool:
        """Whether to compile in the background. Not in a checkpoint, whose two passes must save and draw alike."""
        return self.cache.options.background and not may_run_twice()

    def distrust_data(self) -> None:
        """Drops the variants, and has later graphs break at sizes that depend on data, which guards can then check."""
        if self.dynamism.trusts_data and not self.cache.options.fullgraph:
            self.dynamism.distrust_data()
            self.clear()
            self.guard_lists = []
            self.stored = {}
            self.with_setup = []

    def _describe_miss(self, function: types.FunctionType, values: tuple[object, ...]) -> str:
        from pycompile.capture.dispatch.recompiles import describe_miss  # late, to shorten the warm start

        guard_lists = self.guard_lists or [stored.variant.guards for stored in self.waiting.values()]
        return describe_miss(guard_lists, (function, *values), self.dynamism)

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            with compiling_nothing(), collector_paused(), compiling():
                yield
        except Refused as refused:
            assert isinstance(refused.__cause__, Unsupported)
            self.rejection = refused.__cause__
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
            message = f"pycompile runs {self.name} in eager: {cause}"
            self.cache.findings.append(log.Event("eager", message))
            log.warn_once(subject, message)

    def _take_what_is_ready(self, function: types.FunctionType, values: tuple[object, ...], is_barred: bool) -> None:
        """Adopts a variant that needs no compiling, if there is one. Under a stance, that includes those of bundles."""
        start = time.perf_counter()
        may_wait = self._may_defer() and not is_barred
        if self.bound:
            due, ready = self.bound
            if not (may_wait and workers.are_busy and start < due):
                self.bound = None
                self._adopt(ready.variant, ready.name)
                self._rest_after(start)
            return
        if self.pending and self.pending[0] != os.getpid():
            self.pending = None
        if self.pending and (self.pending[1].done() or not self._may_defer()):
            (_, future), self.pending = self.pending, None
            if isinstance(result := future.result(), Variant):
                self._adopt(result)
                return self._rest_after(start)
            self.may_fork = result is not None
            if result:
                self.waiting[result.name] = result
                self.dynamism.learn_from(result.variant.dynamism)
        if is_barred and store.bundled and (key := self._key(function, values)):
            seen = self.bundled_names | self.stored.keys()
            names = [name for name in key.names() if name in store.bundled and name not in seen]
            self.bundled_names.update(names)
            self.waiting |= {stored.name: stored for stored in storage.unpickled(key, names)}
        roots, trusts_data = (function, *values), self.dynamism.trusts_data
        if not (bound := next((x for x in self.waiting.values() if storage.bind(x, roots, trusts_data)), None)):
            return
        del self.waiting[bound.name]
        if may_wait and len(bound.variant.guards.steps) > QUICK_ADOPTION_STEPS:
            self.bound = time.perf_counter() + MAX_REST_SECONDS, bound
            workers.rest(MAX_REST_SECONDS)
        else:
            self._adopt(bound.variant, bound.name)
            self._rest_after(start)

    def _rest_after(self, start: float) -> None:
        if self._may_defer():
            workers.rest_after(time.perf_counter() - start)

    def _key(self, function: types.FunctionType, values: tuple[object, ...]) -> Key | None:
        options = self.cache.options
        is_stored = self.cache.backend.generates_code and not options.verify
        return storage.key_for(self.name, function, values, self.entry, options) if is_stored else None

    def _extend(self, function: types.FunctionType, values: tuple[object, ...]) -> None:
        """Adds a variant, or gets a step nearer to one."""
        if self.guard_lists and not self.rejection:
            if any(guards.holds_after_setup((function, *values)) for guards in self.with_setup):
                return
            code = function.__code__
            origin = None if is_ours(function) else Origin(code.co_filename, code.co_firstlineno, code.co_name)
            log.stage("recompiles", lambda: f"{self.name}: {self._describe_miss(function, values)}", [origin])
        unused = len(self.waiting.keys() - self.bundled_names)
        if max(len(self.guard_lists), unused) >= self.cache.options.recompile_limit and not self.rejection:
            if self.has_graph or unused:
                raise TooLong(f"recompile_limit is reached, and {self._describe_miss(function, values)}")
            self.gave_up = True  # there was only Python to run here
            return
        key = self._key(function, values)
        forks = key and self._may_defer() and self._can_fork()
        if key and (not forks or _is_quick_to_load(key)) and (stored := self._load(key, function, values)):
            return self._adopt(stored.variant, stored.name)
        if key and forks and self._fork(key, function, values):
            return
        with progress(self.name):
            conversion = self._trace(function, values)
            if not (key and self._may_defer() and conversion.has_graph):
                return self._adopt(*_finish(conversion, key))
        self.pending = os.getpid(), workers.start(lambda: _finish(conversion, key)[0])

    def _load(self, key: Key, function: types.FunctionType, values: tuple[object, ...]) -> Stored | None:
        wants_log = log.wanted_stages() - {"cache"}  # a stored variant would print nothing
        return None if wants_log else storage.load(key, (function, *values), self.dynamism.trusts_data, self.stored)

    def _trace(self, function: types.FunctionType, values: tuple[object, ...]) -> Conversion:
        counters.traces += not self.rejection
        try:
            return self.cache.convert_frame(self, function, values)
        finally:
            self.rejection = None

    def _can_fork(self) -> bool:
        """A child has neither the GPU nor the threads that autotuning would time."""
        return self.may_fork and not torch.cuda.is_initialized() and "autotune" not in self.cache.options.mode

    def _fork(self, key: Key, function: types.FunctionType, values: tuple[object, ...]) -> bool:
        """Has a child process find or make a stored variant. False if there can be no child."""
        from pycompile.capture.dispatch.forking import in_child  # late, to shorten the warm start

        def work() -> tuple[str | None, dict[str, bytes], int]:
            store.in_use.clear()
            counters.traces = 0
            stored = self._load(key, function, values)
            variant, name = (stored.variant, stored.name) if stored else (None, None)
            while not variant:
                try:
                    variant, name = _finish(self._trace(function, values), key)
                except Refused as refused:
                    self.rejection = cast(Unsupported, refused.__cause__)
            # A child has one thread, so code that goes by their number would not fit the parent.
            counts_threads = any(step.operand is torch.get_num_threads for step in variant.guards.steps)
            return None if counts_threads else name, store.in_use, counters.traces

        def receive() -> Stored | None:
            name, blobs, traces = result() or (None, {}, 0)
            if not name:
                return None
            store.in_use.update(blobs)
            storage.in_use[name] = key
            counters.traces += traces
            with long_lived():
                return next(storage.unpickled(key, [name]), None)

        try:
            result = in_child(work)
        except OSError:
            return False
        self.pending = os.getpid(), workers.start(receive)
        return True

    def _adopt(self, variant: Variant, name: str | None = None) -> None:
        with torch._C.DisableTorchFunction():
            self.add(variant.guards.compiled(), variant.code.get().function(self), variant.is_for_error)
        if variant.dynamism is not self.dynamism:
            self.dynamism.learn_from(variant.dynamism)
        self.guard_lists.append(variant.guards)
        if variant.guards.has_setup():
            self.with_setup.append(variant.guards)
        if name:
            self.stored[name] = variant.guards
        if variant.notice:
            self.cache.findings.append(log.Event("eager", variant.notice))
            log.tell_once(variant.notice)
        if variant.graph_break:
            self.cache.findings.append(variant.graph_break)
            counters.graph_breaks += 1
        counters.fallbacks.update(variant.fallbacks)
        counters.graphs += variant.has_graph
        counters.recompiles += variant.has_graph and self.has_graph
        self.has_graph |= variant.has_graph


def _finish(conversion: Conversion, key: Key | None) -> tuple[Variant, str | None]:
    """The variant, and its name if it has been stored."""
    variant = conversion.finish()
    return variant, storage.save(key, variant) if key and conversion.is_storable else None


def _is_quick_to_load(key: Key) -> bool:
    return sum(len(store.peek(name) or b"") for name in key.names()) <= QUICK_LOAD_BYTES
