"""The passes of the back end, in order."""

from __future__ import annotations

import functools
import importlib.resources
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.errors import ToolchainError, Unsupported
from pycompile.graph import Graph
from pycompile.graph.randomness import devices_of, gpus_of
from pycompile.inductor import contractions  # noqa: F401  (they register lowerings)
from pycompile.inductor.cpp.schedule import SCHEDULE as CPP_SCHEDULE
from pycompile.inductor.fallbacks import count_fallbacks
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call
from pycompile.inductor.lowering import (
    autotune,
    rules,  # noqa: F401  (they register lowerings)
)
from pycompile.inductor.lowering.context import Target, lower
from pycompile.inductor.passes import freezing
from pycompile.inductor.passes.fusion import fuse
from pycompile.inductor.planning import make_plan
from pycompile.inductor.triton import eligibility
from pycompile.inductor.triton.schedule import schedule as triton_schedule
from pycompile.options import Options, unknown
from pycompile.runtime.frozen import Frozen
from pycompile.runtime.gpu.triton_kernels import TritonKernel, compile_ahead, import_triton
from pycompile.runtime.plan import load_plan

PRELUDE = importlib.resources.files("pycompile.inductor.cpp").joinpath("prelude.h").read_text(encoding="utf-8")
TARGETS = ("cpp", "triton")
RECORDING_MODES = ("reduce-overhead", "max-autotune")


def _uses_triton(device: torch.device) -> bool:
    for_cpu = os.environ.get("PYCOMPILE_TARGET") or "cpp"
    if for_cpu not in TARGETS:
        raise Unsupported(str(unknown("PYCOMPILE_TARGET", for_cpu, TARGETS)))
    if device.type not in ("cpu", "cuda"):
        raise ToolchainError(f"there is no code generator for the device {device.type}")
    return device.type == "cuda" or for_cpu == "triton"


def compile_prims(
    graph: Graph, options: Options, consuming: bool = False, frozen: Sequence[int] = ()
) -> Callable[..., Any]:
    """A consuming function takes its inputs in a list, and frees each once it is past it.

    No guards stand before such a function, so it checks its inputs' strides itself. `frozen` inputs seldom
    change, unless the graph itself writes to them.
    """
    frozen = [position for position in frozen if position not in graph.overwrites.values()]
    target = Target(_uses_triton, frozen=frozen, tunes=options.mode.startswith("max-autotune"))
    if target.tunes:
        target = target._replace(choose=functools.partial(autotune.choose, _compile))
    if any([_uses_triton(device) for device in devices_of(graph)]):
        import_triton()
    run = _compile(graph, target, consuming, options.mode in RECORDING_MODES)
    count_fallbacks(graph, target)
    return run


def _compile(graph: Graph, target: Target, consuming: bool = False, records: bool = False) -> Callable[..., Any]:
    program = lower(graph, target)
    setup = freezing.split_off(program, target.frozen) if target.frozen else None
    label = f"pycompile {'backward' if consuming else 'graph'} at {next(iter(graph.origins()), 'an unknown line')}"
    run = _build(program, target, label, consuming)
    if records and (gpus := gpus_of(graph)):
        run = eligibility.recorded(run, graph, gpus, consuming)
    if setup and setup.outputs:
        return Frozen(_build(setup, target, label, False), run, freezing.weights_read(setup))
    return run


def _build(program: Program, target: Target, label: str, consuming: bool) -> Callable[..., Any]:
    for_triton = triton_schedule(target.tunes)
    steps = fuse(program, lambda device: for_triton if target.uses_triton(device) else CPP_SCHEDULE)
    compile_ahead(step.function for step in steps if isinstance(step, Call) and isinstance(step.function, TritonKernel))
    plan = make_plan(program, steps, consuming)
    log.stage("plan", plan.describe)
    return load_plan(plan, label, PRELUDE, consuming)
