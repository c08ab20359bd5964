"""Finds or builds the compiled backwards that compute their forward again, as `create_graph` needs."""

from __future__ import annotations

import dataclasses
import pickle
import uuid
from collections.abc import Callable, Sequence

from pycompile.diagnostics import log
from pycompile.diagnostics.progress import progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError, Unsupported
from pycompile.graph import Graph
from pycompile.graph.convention import Fallbacks, GraphFunction
from pycompile.recipes import Deferred
from pycompile.records import NamedTuple
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.collector import collector_paused
from pycompile.symbolic.expr import Symbol, evaluate
from pycompile.symbolic.scope import RELATIONS, Condition

MAX_VARIANTS = 16  # for one request, at sizes that meet different conditions


class Request(NamedTuple):
    """What one run of a backward is given and asked for."""

    roots: tuple[tuple[int, bool], ...]  # the results that have a gradient, and whether that requires one itself
    leaves: tuple[int, ...]  # the inputs whose gradients are wanted
    requires_grad: tuple[bool, ...]  # by input, in the forward
    toggled: tuple[int, ...]  # the inputs that have been frozen or thawed since
    create_graph: bool

    @property
    def tracked(self) -> list[bool]:
        """For each input, whether a later derivative may reach it."""
        return [flag or position in self.toggled for position, flag in enumerate(self.requires_grad)]


class Rerun(NamedTuple):
    """Its function takes the forward's inputs and then contiguous tangents."""

    run: GraphFunction
    leaves: list[int]  # the inputs whose gradients it gives
    symbols: list[Symbol | None]  # by input that is no tensor
    conditions: list[Condition]  # beyond those that the forward's guards check
    fallbacks: Fallbacks

    def fits(self, sizes: Sequence[int]) -> bool:
        values = {symbol: size for symbol, size in zip(self.symbols, sizes, strict=True) if symbol}
        return all(RELATIONS[x.relation](evaluate(x.size, values), 0) for x in self.conditions)


@dataclasses.dataclass(eq=False, repr=False)
class RerunVariants:
    """Those of one graph."""

    calls: Deferred[Graph]
    build: Deferred[Callable[[Graph, Request, Sequence[int]], Rerun]]
    is_stored: bool
    variants: dict[Request, list[Rerun]] = dataclasses.field(default_factory=dict)
    failures: dict[Request, str] = dataclasses.field(default_factory=dict)
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # of their code on disk

    def find(self, request: Request, sizes: Sequence[int]) -> Rerun | str:
        """The code, or the reason why there is none. The forward's settings must be in force."""
        variants = self.variants.setdefault(request, [])
        while not (found := next((variant for variant in variants if variant.fits(sizes)), None)):
            if request in self.failures or len(variants) == MAX_VARIANTS:
                return self.failures.get(request, f"it has been compiled for {MAX_VARIANTS} other sizes")
            try:
                with collector_paused():
                    variants.append(self._load_or_build(request, sizes, len(variants)))
                counters.fallbacks.update(variants[-1].fallbacks)
            except Unsupported as unsupported:
                self.failures[request] = unsupported.cause
            except Exception as error:
                self.failures[request] = repr(error)
                warn_of_failure(self.calls.get(), error)
        return found

    def _load_or_build(self, request: Request, sizes: Sequence[int], number: int) -> Rerun:
        name = f"backwards/{store.digest(self.name, request, number)}"
        if self.is_stored and (data := store.read(name)):
            return pickle.loads(data)
        with progress("a backward"):
            built = self.build.get()(self.calls.get(), request, sizes)
        if self.is_stored:
            pickling.save(name, built)
        return built


def warn_of_failure(calls: Graph, error: Exception) -> None:
    where = str(calls.nodes[0].origin)
    cause = "toolchain" if isinstance(error, ToolchainError) else where
    log.warn_once(cause, f"pycompile runs the backward of {where} in eager: {error!r}")
