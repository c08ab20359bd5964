"""Times what runs, for `explain`, in ways that no guard sees, so that the program's own compiled code serves.

The extension reports frames, plans, kernels and calls of modules. Calls of ATen come from torch's plainest profiler.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig, _RecordFunctionFast

from pycompile.capture.dispatch.cache import Cache, Variants
from pycompile.diagnostics import progress
from pycompile.diagnostics.labels import KernelLabel, PlanLabel, module_names
from pycompile.runtime.extension import _C
from pycompile.symbolic.expr import Symbol

AUTOGRAD: Any = torch.autograd  # its stubs lack the legacy profiler
IN_PLAN, IN_MODULE = "pycompile plan", "pycompile module "  # the names of our ranges in the profile
OPERATOR = re.compile(r"\w+::\w+")
MEMORY_CALLS = ("aten::empty_strided", "aten::as_strided", "aten::empty")  # a plan's own, which compute nothing
NOTHING = contextlib.nullcontext()


class ProfilerEvent(Protocol):
    """The start or the end of a range."""

    def kind(self) -> str: ...
    def name(self) -> str: ...
    def shapes(self) -> Sequence[Sequence[int]]: ...
    def cpu_elapsed_us(self, end: ProfilerEvent) -> int: ...


@dataclasses.dataclass(slots=True)
class Tally:
    calls: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds


class PlanRuns:
    """The calls of one plan with the same sizes."""

    def __init__(self, label: PlanLabel, sizes: Mapping[Symbol, int]) -> None:
        self.label = label
        self.sizes = sizes
        self.kernels: dict[int, tuple[KernelLabel, Tally]] = {}  # by the label's id


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.plans: list[PlanRuns] = []
        self.is_compiling = False


class _Launch:
    """Times a kernel. There are thousands to a call, so it does the least that it can."""

    __slots__ = ("start", "tally")

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.tally.add(time.perf_counter() - self.start)


class Observation:
    """What has run while `observing` lasted."""

    def __init__(self) -> None:
        self.seconds = self.compiling_seconds = self.plan_seconds = 0.0
        self.plans: dict[tuple[int, ...], PlanRuns] = {}
        self.caches: dict[Cache, None] = {}
        self.aten_calls: dict[tuple[str, str], Tally] = defaultdict(Tally)  # from plans, by operator and shapes
        self.eager_calls: dict[str, Tally] = defaultdict(Tally)  # by module
        self.eager_operators: dict[str, Counter[str]] = defaultdict(Counter)  # their microseconds, by module
        self.has_profile = False
        self._state = _ThreadState()
        self._models: list[torch.nn.Module] = []
        self._module_names: dict[int, str] = {}  # by id

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        if progress.on_compiling is not contextlib.nullcontext:
            raise RuntimeError("explain is already watching this process")
        self.has_profile = not AUTOGRAD._profiler_enabled()
        if self.has_profile:
            with_shapes = ProfilerConfig(ProfilerState.CPU, True, False, False, False, False, _ExperimentalConfig())
            AUTOGRAD._enable_profiler_legacy(with_shapes)
        start = time.perf_counter()
        try:
            progress.on_compiling = self._compiling
            _C.observe(self._range)
            yield
        finally:
            _C.observe(None)
            progress.on_compiling = contextlib.nullcontext
            self.seconds = time.perf_counter() - start
            self._models.clear()
            for events in AUTOGRAD._disable_profiler_legacy() if self.has_profile else ():
                self._read_profile(events)

    def _range(self, subject: object, arguments: Sequence[object]) -> AbstractContextManager[object]:
        """What the extension runs a kernel, a plan, a frame or a module's call in."""
        state = self._state
        if state.is_compiling:
            return NOTHING
        if isinstance(subject, KernelLabel) and state.plans:
            kernels = state.plans[-1].kernels
            return _Launch((kernels.get(id(subject)) or kernels.setdefault(id(subject), (subject, Tally())))[1])
        if isinstance(subject, PlanLabel):
            return self._plan(subject, {x: arguments[at] for x, at in subject.symbols.items()})
        if isinstance(subject, Variants):
            self.caches[subject.cache] = None
            if arguments and isinstance(arguments[0], torch.nn.Module):
                self._name_of(arguments[0])  # so that what it calls at a break is named as a part of it
        if isinstance(subject, torch.nn.Module):
            return _RecordFunctionFast(IN_MODULE + self._name_of(subject))
        return NOTHING

    @contextlib.contextmanager
    def _plan(self, label: PlanLabel, arguments: Mapping[Symbol, object]) -> Iterator[None]:
        sizes = {symbol: size for symbol, size in arguments.items() if type(size) is int}
        running = self._state.plans
        running.append(self.plans.setdefault((id(label), *sizes.values()), PlanRuns(label, sizes)))
        start = time.perf_counter()
        try:
            with _RecordFunctionFast(IN_PLAN):
                yield
        finally:
            running.pop()
            self.plan_seconds += 0 if running else time.perf_counter() - start

    def _name_of(self, module: torch.nn.Module) -> str:
        """Its name within the model whose method is running, or else within the first that was seen to hold it."""
        for root in (getattr(_C.innermost(), "root", module), module):
            if id(module) not in self._module_names:
                self._models.append(root)  # which keeps the ids in use
                self._module_names = module_names(root) | self._module_names
        return self._module_names[id(module)]

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        if self._state.is_compiling:
            yield
            return
        start = time.perf_counter()
        self._state.is_compiling = True
        AUTOGRAD._enable_record_function(False)
        try:
            yield
        finally:
            AUTOGRAD._enable_record_function(True)
            self._state.is_compiling = False
            self.compiling_seconds += time.perf_counter() - start

    def _read_profile(self, events: Sequence[ProfilerEvent]) -> None:
        """Adds up one thread's outermost operators, under the plan or the module that called each."""
        # Each with its name, and its place unless it is inside an operator.
        open_ranges: list[tuple[ProfilerEvent, str, str | None]] = []
        place: str | None
        for event in events:
            if (kind := event.kind()) == "push":
                name, place = event.name(), ""
                if open_ranges:
                    _, outer_name, outer_place = open_ranges[-1]
                    is_ours = outer_name.startswith((IN_PLAN, IN_MODULE))
                    is_inside = outer_place is None or OPERATOR.fullmatch(outer_name)
                    place = None if is_inside else outer_name if is_ours else outer_place
                open_ranges.append((event, name, place))
            elif kind == "pop" and open_ranges:
                first, name, place = open_ranges.pop()
                if place is not None and OPERATOR.fullmatch(name):
                    self._add_call(name, place, first, first.cpu_elapsed_us(event))

    def _add_call(self, name: str, place: str, event: ProfilerEvent, microseconds: int) -> None:
        operator = name.replace("::", ".")
        if place != IN_PLAN:
            module = place.removeprefix(IN_MODULE)
            self.eager_calls[module].add(microseconds / 1e6)
            self.eager_operators[module][operator] += microseconds
        elif name not in MEMORY_CALLS:
            self.aten_calls[operator, " ".join(str(shape) for shape in event.shapes() if shape)].add(microseconds / 1e6)
