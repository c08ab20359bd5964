"""The passes of the back end, in order."""

from __future__ import annotations

import functools
import importlib.resources
import linecache
import os
from collections.abc import Callable, Sequence
from typing import Any

from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Origin
from pycompile.graph.printer import target_name
from pycompile.inductor import autotune, freezing, products  # noqa: F401  (`products` registers its lowerings)
from pycompile.inductor.cpp.printer import Printed, print_kernel
from pycompile.inductor.fusion import fuse
from pycompile.inductor.lazy import Program
from pycompile.inductor.loops import Buffer, Kernel, Step
from pycompile.inductor.lowering import Target, lower
from pycompile.inductor.planning import make_plan
from pycompile.options import Options, unknown
from pycompile.runtime.host import host
from pycompile.runtime.plan import load_plan
from pycompile.symbolic.expr import Symbol

PRELUDE = importlib.resources.files("pycompile.inductor.cpp").joinpath("prelude.h").read_text(encoding="utf-8")
# Calls that are chosen for speed, not for want of a lowering.
LIBRARY_CALLS = ("attention", "convolution", "addmm", "baddbmm", "_local_scalar_dense")


def _for_triton(program: Program) -> list[Step]:
    from pycompile.inductor.triton.schedule import schedule  # most programs never need it

    return list(schedule(program))


SCHEDULES = {"cpp": fuse, "triton": _for_triton}


def _target() -> str:
    target = os.environ.get("PYCOMPILE_TARGET") or "cpp"
    if target not in SCHEDULES:
        raise Unsupported(str(unknown("PYCOMPILE_TARGET", target, SCHEDULES)))
    return target


def compile_prims(
    graph: Graph, options: Options, consuming: bool = False, frozen: Sequence[int] = ()
) -> Callable[..., Any]:
    """A consuming function takes its inputs in a list, and frees each once it is past it.

    No guards stand before such a function, so it checks its inputs' strides itself. `frozen` inputs never change.
    """
    target = Target(has_templates=_target() == "cpp", frozen=frozen)
    if options.mode.startswith("max-autotune"):
        target = target._replace(choose=functools.partial(autotune.choose, _compile))
    run = _compile(graph, target, consuming)
    counters.fallbacks.update(_fallbacks(graph))
    return run


def _compile(graph: Graph, target: Target, consuming: bool = False) -> Callable[..., Any]:
    program = lower(graph, target)
    if target.frozen and (setup := freezing.split_off(program, target.frozen)).outputs:
        return freezing.Frozen(_build(setup, False), _build(program, consuming), target.frozen)
    return _build(program, consuming)


def _build(program: Program, consuming: bool) -> Callable[..., Any]:
    shown: set[str] = set()

    def printer(kernel: Kernel, leading: Sequence[Buffer | Symbol]) -> Printed:
        code = print_kernel(kernel, host().vector_bytes, leading)
        if code.body not in shown:
            shown.add(code.body)
            log.stage(
                "kernels", lambda: f"// kernel {len(shown) - 1}\n{_sources(kernel)}void kernel(...) {{\n{code.body}\n}}"
            )
        return code

    plan = make_plan(program, SCHEDULES[_target()](program), printer, consuming)
    log.stage("plan", plan.describe)
    return load_plan(plan, PRELUDE, consuming)


def _sources(kernel: Kernel) -> str:
    origins = dict.fromkeys(Origin(*origin[:3]) for nest in kernel.nests for origin in nest.origins)
    return "".join(f"// {origin}: {linecache.getline(origin.file, origin.line).strip()}\n" for origin in origins)


def _fallbacks(graph: Graph) -> list[str]:
    names = [target_name(node.target) for node in graph.nodes]
    return [name for name in names if name.startswith("aten.") and not any(word in name for word in LIBRARY_CALLS)]
