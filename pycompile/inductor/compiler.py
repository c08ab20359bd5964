"""The passes of the back end, in order."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pycompile.diagnostics import log
from pycompile.errors import ToolchainError, Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.convention import CompiledGraph, GraphFunction, InputUpdate
from pycompile.graph.nested import with_bodies
from pycompile.graph.operators import Kind
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import devices_of, gpus_of
from pycompile.graph.regions import MIN_CALLS
from pycompile.inductor.cpp.target import cpp_target
from pycompile.inductor.ir import checker
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.code import PrintedSteps, sources_in
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Replica, Step, Strided
from pycompile.inductor.ir.nested import repetitions_in
from pycompile.inductor.ir.printer import print_steps
from pycompile.inductor.lowering import autotune, launches, nested, rules, writes  # noqa: F401  (they register lowerings)
from pycompile.inductor.lowering.context import Lowered, Lowering, Settings, lower, lowers
from pycompile.inductor.lowering.fallbacks import find_fallbacks
from pycompile.inductor.passes import freezing
from pycompile.inductor.passes.appends import with_appends
from pycompile.inductor.passes.collectives import overlap_collectives
from pycompile.inductor.passes.dead_code import eliminate_dead_steps
from pycompile.inductor.passes.fusion import fuse
from pycompile.inductor.passes.host_scalars import pass_by_value
from pycompile.inductor.passes.launches import may_fail_after_writes, with_launches_in_place
from pycompile.inductor.passes.old_gradients import with_drops
from pycompile.inductor.passes.slices import with_early_slices
from pycompile.inductor.passes.undo import with_rollback
from pycompile.inductor.rewrites import rewrite
from pycompile.inductor.target import Target, Targets
from pycompile.options import RECORDING_MODES, Drop, Options, unknown
from pycompile.runtime.cpu.isa import Host, host
from pycompile.runtime.cpu.loader import load_kernels
from pycompile.runtime.frozen import Frozen
from pycompile.runtime.gpu.triton_kernels import import_triton
from pycompile.runtime.updates import with_updates

if TYPE_CHECKING:
    from pycompile.runtime.plan.program import Plan

HEADERS = ("prelude.h", "approximation.h", "exponential.h", "trigonometric.h", "elementary.h", "interleaved.h")
PRELUDE = "".join((Path(__file__).parent / "cpp" / name).read_text("utf-8") for name in HEADERS)
TARGETS = ("cpp", "triton")


def compile_prims(
    graph: Graph,
    options: Options,
    updates: Sequence[InputUpdate] = (),
    *,
    consuming: bool = False,
    frozen: Sequence[int] = (),
    donated: Sequence[int] = (),
    drops: Sequence[Drop] = (),
    stores: Mapping[int, int] | None = None,
) -> CompiledGraph:
    """Compiles a graph of primitives. `frozen` inputs seldom change, unless the graph itself writes to them.

    A `consuming` function takes its inputs in a list, and frees each once it is past it. No guards stand before it, so
    it checks their strides itself. `stores` gives, for outputs that the caller will copy to inputs, those inputs. The
    function may store such an output there itself, and then gives the input. It may append to `donated` inputs,
    and free old gradients at `drops`.
    """
    tunes = options.mode.startswith("max-autotune")
    targets = {device: _target_for(device, tunes) for device in devices_of(graph)}
    updated = {update.position for update in updates}
    settings = Settings(targets, frozen=[position for position in frozen if position not in updated])
    if tunes:
        settings = settings._replace(choose=functools.partial(autotune.choose, _compile_candidate))

    if not gpus_of(graph):
        graph = with_drops(with_appends(graph, donated), drops)
    graph = _rewritten(graph, targets)
    graph, lowered = _lowered(graph, settings, updates)
    records = options.mode in RECORDING_MODES and bool(gpus_of(graph))
    # A CUDA graph replays the writes to inputs, but not the bumps of their versions.
    in_plan, in_python = ((), updates) if records else (updates, ())
    program = dataclasses.replace(lowered.program, updates=in_plan)
    if any(target.writes_early for target in targets.values()):
        program.writes_early = True
        program.stores = stores or {output: update.position for output, update in enumerate(in_python)}
    run = _compile(graph, program, settings, consuming, records)
    layouts = [x.meta if isinstance(x, Strided) else None for x in program.outputs]
    return CompiledGraph(with_updates(run, in_python), layouts, find_fallbacks(graph, lowered.left_to_aten))


def plan_standalone(graph: Graph, isa: Host, frozen: Sequence[int]) -> tuple[GraphFunction, Plan, list[int]]:
    """For export: a plan that needs no torch, and may be for another processor. The graph must write to no input.

    It gives a function that computes, here, what depends only on `frozen` inputs; the plan, whose parameters are the
    graph's inputs and then that function's results; and the positions of the tensors among them that the plan reads.
    """
    from pycompile.inductor.cpp import standalone  # late, to shorten the cold start

    cpu = torch.device("cpu")
    targets = {cpu: standalone.standalone_target(isa)}
    graph = _rewritten(graph, targets)
    program = eliminate_dead_steps(lower(graph, Settings(targets, standalone.choose_without_library, frozen)).program)
    standalone.refuse_calls(graph, program)
    setup, program = freezing.split_off(program, frozen)
    prepare = _build({cpu: cpp_target(host())}, "pycompile export", False, setup)
    return prepare, _plan(program, *_scheduled(targets, program), False), freezing.weights_read(program)


def takes_regions(graph: Graph) -> bool:
    """Triton's kernels are fused across layers, so its graphs stay flat."""
    is_for_cpp = os.environ.get("PYCOMPILE_TARGET") in (None, "", "cpp")
    return is_for_cpp and len(graph.nodes) >= 2 * MIN_CALLS and devices_of(graph) == {torch.device("cpu")}


@lowers(Kind.REGION)
def _call_region(ctx: Lowering, node: Node, *_: object) -> object:
    from pycompile.inductor.regions import call_region  # late, to shorten the cold start of small graphs

    return call_region(ctx, node)


def _target_for(device: torch.device, tunes: bool) -> Target:
    for_cpu = os.environ.get("PYCOMPILE_TARGET") or "cpp"
    if for_cpu not in TARGETS:
        raise Unsupported(str(unknown("PYCOMPILE_TARGET", for_cpu, TARGETS)))
    if device.type not in ("cpu", "cuda"):
        raise ToolchainError(f"there is no code generator for the device {device.type}")
    if device.type == "cpu" and for_cpu == "cpp":
        return cpp_target(host())
    import_triton()
    from pycompile.inductor.triton.target import triton_target  # late, to shorten the CPU's cold start

    return triton_target(host(), tunes)


def _rewritten(graph: Graph, targets: Targets, depth: int = 0) -> Graph:
    graph = with_bodies(graph, lambda body: _rewritten(body, targets, depth + 1))
    graph = pass_by_value(with_early_slices(graph), depth)
    result = overlap_collectives(rewrite(graph, targets))
    if result is not graph and "prims" in log.wanted_stages():
        log.stage("prims", lambda: print_graph(result), title="after rewrites")
    return result


def _lowered(graph: Graph, settings: Settings, updates: Sequence[InputUpdate]) -> tuple[Graph, Lowered]:
    """Users' kernels write to inputs in place, unless the steps that this gives show that it is not safe."""
    if in_place := with_launches_in_place(graph, updates):
        lowered = lower(in_place, settings)
        if not may_fail_after_writes(lowered.program):
            return in_place, lowered
    return graph, lower(graph, settings)


def _compile_candidate(graph: Graph, settings: Settings) -> GraphFunction:
    return _compile(graph, lower(graph, settings).program, settings, consuming=False, records=False)


def _compile(graph: Graph, program: Program, settings: Settings, consuming: bool, records: bool) -> GraphFunction:
    """The passes over a whole program. Freezing and rollback each split a second program off it."""
    label = f"pycompile {'backward' if consuming else 'graph'} at {next(iter(graph.origins()), 'an unknown line')}"
    build = functools.partial(_build, settings.targets, label)
    _after_pass("lowering", program)

    program = eliminate_dead_steps(program)
    _after_pass("dead code elimination", program)

    setup = None
    if settings.frozen:
        setup, program = freezing.split_off(program, settings.frozen)
        _after_pass("freezing", program)

    run = with_rollback(program, functools.partial(build, consuming))
    if records:
        from pycompile.inductor.triton import eligibility

        run = eligibility.recorded(
            run, graph, gpus_of(graph), consuming, _written_in_place(program), len(program.steps)
        )
    if setup and setup.outputs:
        run = Frozen(build(False, setup), run, freezing.weights_read(setup))
    return run


def _build(targets: Targets, label: str, consuming: bool, program: Program) -> GraphFunction:
    """The plan is made while the C++ compiler runs."""
    steps, printed = _scheduled(targets, program)
    plan = functools.cache(lambda: _plan(program, steps, printed, consuming))
    if sources := sources_in(printed):
        load_kernels(sources, PRELUDE, meanwhile=plan)
    return load_plan(plan(), label, PRELUDE, consuming)


def _plan(program: Program, steps: Sequence[Step], printed: PrintedSteps, consuming: bool) -> Plan:
    from pycompile.inductor.planning import make_plan  # late, so that this too is done while the compiler runs

    plan = make_plan(program, steps, printed, consuming)
    log.stage("plan", plan.describe)
    return plan


def load_plan(plan: Plan, label: str, prelude: str, consuming: bool) -> GraphFunction:
    from pycompile.runtime import plan as plans  # late, like the planner

    return plans.load_plan(plan, label, prelude, consuming)


def _scheduled(targets: Targets, program: Program) -> tuple[list[Step], PrintedSteps]:
    """A program's steps after fusion, and the code of those and of the programs nested in it."""
    steps = fuse(program, lambda device: targets[device].schedule)
    _after_pass("fusion", program, steps)

    replicas = [step for step in steps if isinstance(step, Replica)]
    distinct = [*steps, *{id(x.step): x.step for x in replicas}.values()]
    printed = {step: code for target in set(targets.values()) for step, code in target.generate_code(distinct).items()}
    printed |= {replica: printed[replica.step].for_replica(replica) for replica in replicas}
    for repetition in repetitions_in(steps):
        repetition.fused, code = _scheduled(targets, eliminate_dead_steps(repetition.program))
        printed |= code
    return steps, printed


def _after_pass(name: str, program: Program, fused: Sequence[Step] | None = None) -> None:
    """Logs and checks a pass's result."""
    if "loops" in log.wanted_stages():  # they are long, so `explain` is not given them
        log.stage("loops", lambda: print_steps(program.steps if fused is None else fused), title=f"after {name}")
    if checker.ENABLED:
        checker.check_program(program, fused)


def _written_in_place(program: Program) -> list[int]:
    targets = {record.target for record in program.undo_log.records}
    in_part = [position for position, x in enumerate(program.inputs) if isinstance(x, Buffer) and x in targets]
    return sorted({*in_part, *program.stores.values()})
