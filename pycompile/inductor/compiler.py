"""The passes of the back end, in order."""

from __future__ import annotations

import importlib.resources
import linecache
import os
from collections.abc import Callable
from typing import Any

from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Origin
from pycompile.graph.printer import target_name
from pycompile.inductor import products  # noqa: F401  (registers its lowerings)
from pycompile.inductor.cpp.printer import print_kernel
from pycompile.inductor.fusion import fuse
from pycompile.inductor.lazy import Program
from pycompile.inductor.loops import Call, Kernel
from pycompile.inductor.lowering import lower
from pycompile.inductor.planning import make_plan
from pycompile.options import unknown
from pycompile.runtime.host import host
from pycompile.runtime.plan import load_plan

PRELUDE = importlib.resources.files("pycompile.inductor.cpp").joinpath("prelude.h").read_text(encoding="utf-8")
LIBRARY_CALLS = (
    "attention",
    "convolution",
    "addmm",
    "baddbmm",
    "_local_scalar_dense",
)  # chosen for speed, not for want of a lowering


def _for_triton(program: Program) -> list[Kernel | Call]:
    from pycompile.inductor.triton.schedule import schedule  # most programs never need it

    return list(schedule(program))


SCHEDULES = {"cpp": fuse, "triton": _for_triton}


def _target() -> str:
    target = os.environ.get("PYCOMPILE_TARGET") or "cpp"
    if target not in SCHEDULES:
        raise Unsupported(str(unknown("PYCOMPILE_TARGET", target, SCHEDULES)))
    return target


def compile_prims(graph: Graph, consuming: bool = False) -> Callable[..., Any]:
    """A consuming function takes its inputs in a list, and frees each once it is past it.

    No guards stand before such a function, so it checks its inputs' strides itself.
    """
    program = lower(graph)
    steps = SCHEDULES[_target()](program)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    printed = [print_kernel(kernel, host().vector_bytes) for kernel in kernels]
    plan = make_plan(program, steps, printed, consuming)
    for kernel, code in {code.body: (kernel, code) for kernel, code in zip(kernels, printed, strict=True)}.values():
        log.stage("kernels", lambda: f"{_sources(kernel)}void kernel(...) {{\n{code.body}\n}}")  # noqa: B023
    log.stage("plan", plan.describe)
    run = load_plan(plan, PRELUDE, consuming)
    counters.fallbacks.update(_fallbacks(graph))
    return run


def _sources(kernel: Kernel) -> str:
    origins = dict.fromkeys(Origin(*origin[:3]) for nest in kernel.nests for origin in nest.origins)
    return "".join(f"// {origin}: {linecache.getline(origin.file, origin.line).strip()}\n" for origin in origins)


def _fallbacks(graph: Graph) -> list[str]:
    names = [target_name(node.target) for node in graph.nodes]
    return [name for name in names if name.startswith("aten.") and not any(word in name for word in LIBRARY_CALLS)]
