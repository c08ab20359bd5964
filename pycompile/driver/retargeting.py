"""Compiles stored variants again for another instruction set, from their graphs. Nothing that it builds is run."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Sequence

import torch

from pycompile.capture.dispatch.deopt import Deopt
from pycompile.capture.dispatch.staging import Example
from pycompile.capture.dispatch.storage import Stored
from pycompile.capture.dispatch.variant import Variant
from pycompile.capture.guards.checks import Guard, GuardKind, GuardList, SizeConditions
from pycompile.diagnostics.stats import counters
from pycompile.driver.pipelines import PIPELINES
from pycompile.graph import Modes
from pycompile.recipes import Deferred
from pycompile.runtime.cache import pickling
from pycompile.runtime.collector import collector_paused
from pycompile.runtime.cpu import isa
from pycompile.symbolic.scope import Condition
from pycompile.tracing.modes import AMBIENT

UNTIMED = {"max-autotune": "reduce-overhead", "max-autotune-no-cudagraphs": "default"}


def retarget(variants: Sequence[Stored], host: isa.Host) -> dict[str, bytes]:
    """These variants for that processor, as blobs. Their kernels and backwards come into use, as any others do."""
    kernels = counters.kernels
    try:
        with collector_paused(), torch._C.DisableTorchFunction():
            for stored in variants:
                stored.variant.code.get()  # which links it for this processor
            with isa.compiling_for(host):
                return {
                    f"{key.folder(host)}/{name.rpartition('/')[2]}": pickling.dumps(_retargeted(key.title, variant))
                    for key, name, variant in variants
                }
    finally:
        counters.kernels = kernels


def _retargeted(title: str, variant: Variant) -> Variant:
    code = variant.code.get()
    if code.staging is None:
        return variant
    staging = code.staging.get()
    graph = staging.graph or next(x for x in code.constants.values() if isinstance(x, Deopt)).graph.get()
    examples = [x.tensor() if isinstance(x, Example) else x for x in staging.examples]
    # `background` has the backward built at once.
    mode = UNTIMED.get(staging.options.mode, staging.options.mode)
    options = dataclasses.replace(staging.options, mode=mode, background=True)
    known = set(staging.scope.conditions)
    with torch.inference_mode(False), Modes.restored(), staging.scope.entered():
        staging.modes.apply()
        _require_same_settings(title, variant.guards)
        run, fallbacks = PIPELINES["inductor"](graph, examples, options)()
    guards = _with_conditions(variant.guards, [x for x in staging.scope.conditions if x not in known])
    code = pickle.loads(pickling.dumps(code, replacements={id(code.run): run}))
    return variant._replace(guards=guards, code=Deferred(code), fallbacks=fallbacks)


def _require_same_settings(title: str, guards: GuardList) -> None:
    for guard in guards.steps:
        query = guard.inputs[0].operand if guard.kind is GuardKind.EQUALS else None
        if any(query is x for x in AMBIENT) and query and query() != guard.operand:
            raise ValueError(f"{title} was compiled while {guard}. To build it for other targets, save it likewise")


def _with_conditions(guards: GuardList, conditions: Sequence[Condition]) -> GuardList:
    """The new code may assume more of the sizes. The last guard on sizes has all of the symbols."""
    if not conditions:
        return guards
    last = next(step for step in reversed(guards.steps) if step.kind is GuardKind.SIZES)
    guard = Guard(GuardKind.SIZES, last.inputs, SizeConditions(last.operand.symbols, tuple(conditions)))
    return guards._replace(steps=[*guards.steps, guard])
