"""Fills in an `Explanation` from the compiler's log, and from an observation of what ran."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from pycompile.diagnostics import log
from pycompile.diagnostics.explanation import FIELDS, Calls, Explanation, Kernel
from pycompile.diagnostics.labels import KernelLabel
from pycompile.diagnostics.log import Event
from pycompile.driver.observing import Observation, Tally
from pycompile.errors import CompileWarning, ToolchainError
from pycompile.runtime.cpu import ceilings
from pycompile.symbolic.expr import Size, Symbol, evaluate, symbols

OPERATORS_NAMED = 3  # for each module that runs in eager


@contextlib.contextmanager
def explaining(events: list[Event]) -> Iterator[Explanation]:
    """The explanation is filled in when the block ends. `events` is the log so far, and gains that of the block."""
    explanation, observation = Explanation(), Observation()
    try:
        with log.listening(events.append, FIELDS), observation.observing():
            yield explanation
    finally:
        _add_findings(explanation, events, observation)
        _add_times(explanation, observation)
        _add_kernels(explanation, [event for event in events if event.stage == "kernels"], observation)


class Explainer:
    """What `explain(model)` returns: it calls the compiled code, and gathers the log of all its calls so far."""

    def __init__(self, compiled: Callable[..., object]) -> None:
        self._compiled = compiled
        self._events = list[Event]()

    def __call__(self, *args: object, **kwargs: object) -> Explanation:
        with warnings.catch_warnings(), explaining(self._events) as explanation:
            warnings.simplefilter("ignore", CompileWarning)  # they become notes
            explanation.result = self._compiled(*args, **kwargs)
        return explanation


def _add_findings(explanation: Explanation, events: Sequence[Event], observation: Observation) -> None:
    """Code that was compiled earlier still has its breaks, and its reasons for running in eager."""
    logged = {event.text for event in events}
    earlier = [event for cache in observation.caches for event in cache.findings if event.text not in logged]
    for event in (*earlier, *events):
        if event.stage != "kernels":
            getattr(explanation, FIELDS[event.stage]).append(event)
    if not observation.has_profile:
        explanation.notes.append(Event("eager", "another profiler is on, so calls of ATen are not timed apart"))
    explanation.graphs_run = len({id(runs.label) for runs in observation.plans.values()})


def _add_times(explanation: Explanation, observation: Observation) -> None:
    parts = {
        "compiling": observation.compiling_seconds,
        "compiled code": observation.plan_seconds,
        "torch calls in eager": sum(tally.seconds for tally in observation.eager_calls.values()),
    }
    explanation.time = parts | {"Python": max(observation.seconds - sum(parts.values()), 0)}
    for module, tally in observation.eager_calls.items():
        names = ", ".join(name for name, _ in observation.eager_operators[module].most_common(OPERATORS_NAMED))
        explanation.eager_calls.append(Calls(names, module or "outside modules", "", tally.calls, tally.seconds))
    for (name, shapes), tally in observation.aten_calls.items():
        explanation.aten_calls.append(Calls(name, "", shapes, tally.calls, tally.seconds))
    for calls in (explanation.eager_calls, explanation.aten_calls):
        calls.sort(key=lambda entry: -entry.seconds)


def _add_kernels(explanation: Explanation, built: Sequence[Event], observation: Observation) -> None:
    """One entry for all the runs of a kernel in the same module, whatever their sizes."""
    runs: dict[tuple[str, str, Sequence[Size]], list[tuple[KernelLabel, Mapping[Symbol, int], Tally]]] = defaultdict(
        list
    )
    for plan in observation.plans.values():
        for label, tally in plan.kernels.values():
            fixed = tuple(size if isinstance(size, int) else -1 for size in label.sizes)
            runs[label, label.origins[-1].module if label.origins else "", fixed].append((label, plan.sizes, tally))
    sources = {event.name: event.text for event in built}
    timed = [_kernel(str(name), module, sources.get(name, ""), each) for (name, module, _), each in runs.items()]
    names = {kernel.name for kernel in timed}
    others = {(x.name, x.text): Kernel(x.name, x.text, x.origins) for x in built if x.name not in names}
    explanation.kernels = [*others.values(), *timed]
    explanation.ceilings = functools.partial(_ceilings, torch.get_num_threads())


def _kernel(
    name: str, module: str, source: str, runs: Sequence[tuple[KernelLabel, Mapping[Symbol, int], Tally]]
) -> Kernel:
    calls = seconds = operations = traffic = 0.0
    for label, sizes, tally in runs:
        count = tally.calls / label.launches
        calls += count
        seconds += tally.seconds
        operations += count * _value(sizes, label.operations)
        traffic += count * sum(min(_value(sizes, whole), _value(sizes, touched)) for whole, touched in label.traffic)
    columns = zip(*[[_value(sizes, size) for size in label.sizes] for label, sizes, _ in runs], strict=True)
    spans = [str(min(x)) if min(x) == max(x) else f"{min(x)}..{max(x)}" for x in columns]
    label = runs[0][0]
    return Kernel(
        name, source, label.origins, module, label.shapes.format(*spans), round(calls), seconds, operations, traffic
    )


def _value(sizes: Mapping[Symbol, int], size: Size) -> int:
    """A symbol that the plan learns only as it runs is taken to have its example's value."""
    return evaluate(size, {symbol: sizes.get(symbol, symbol.hint) for symbol in symbols(size)})


def _ceilings(threads: int) -> tuple[float, float] | None:
    try:
        return ceilings.measure(threads)
    except ToolchainError:
        return None
