"""Plans the launches of C++ kernels and templates: their code, their arguments and their labels."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.diagnostics import log
from pycompile.inductor.cpp.printer import print_kernel
from pycompile.inductor.cpp.templates.structs import QUEUES
from pycompile.inductor.ir.loops import TILE, TILE_PLACE, Address, Buffer, Kernel, Template, extent, points
from pycompile.inductor.lowering.context import COSTS, FUNCTION_COST
from pycompile.inductor.planning.arena import WORKSPACE
from pycompile.inductor.planning.buffers import Buffers
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.plan.steps import FAULT_ADDRESS, Int, Launch, Run
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

Invocation = tuple[Int, list[Int]]  # the registers of a function and of its arguments


def plan_region(buffers: Buffers, waves: Sequence[Sequence[Kernel | Template]]) -> None:
    """Emits one parallel region, in which each wave waits for the one before it."""
    launches: list[Launch] = []
    for wave in waves:
        waits = bool(launches)
        for step in wave:
            planner = _StepPlanner(buffers)
            invocations = planner.template(step) if isinstance(step, Template) else [planner.kernel(step)]
            label = _log_and_label(step, planner.sources)
            for function, arguments in invocations:
                launches.append(Launch(waits, function, tuple(arguments), label))
                waits = False
    work = expr.total(_work(step) for wave in waves for step in wave)
    buffers.builder.emit(Run(buffers.builder.size(work), tuple(launches)))


def _work(step: Kernel | Template) -> Size:
    """Roughly the number of simple instructions, if there were no vectors."""
    if isinstance(step, Template):
        return step.work
    costs = [
        points(nest.loops)
        * sum(COSTS.get(op.name, 1 if op.name in ("load", "index", "constant") else FUNCTION_COST) for op in nest.ops())
        for nest in step.nests
    ]
    return expr.total(costs) * (extent(step.row) if step.row else 1)


def _log_and_label(step: Kernel | Template, sources: Sequence[str]) -> str:
    origins = step.origins()
    name = step.function if isinstance(step, Template) else "kernel"
    label = f"pycompile {name} {store.digest(sources)[:6]}"
    if origins:
        label += f" at {origins[-1]}"
    log.stage("kernels", lambda: "\n".join([*[f"// {x}: {x.source}" for x in origins], *sources]), origins, label)
    return label


class _StepPlanner:
    """Works out the invocations of one kernel or template, and collects the sources that it prints for them."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.builder = buffers.builder
        self.sources: list[str] = []

    def kernel(self, kernel: Kernel, passed: Sequence[Buffer | Symbol] = ()) -> Invocation:
        """The arguments in `passed` are left as zeros, for the template that calls the kernel to fill in."""
        code = print_kernel(kernel, host().vector_bytes, passed)
        function = self.builder.kernel(code.body)
        self.sources.append(f"void kernel{int(function)}(...) {{\n{code.body}\n}}")
        return function, [FAULT_ADDRESS, *[self.argument(0 if x in passed else x) for x in code.arguments]]

    def template(self, template: Template) -> list[Invocation]:
        """Each launch gets its task queues, the workspace, its own arguments, and then those that all of them share."""
        function = self.builder.template(template.function)
        queues = [self.argument(0)] * QUEUES
        shared = self.output(template) if template.columns else []
        if template.columns or template.prologue:
            shared += self.callback(template.prologue)
        return [(function, [*queues, *map(self.argument, (WORKSPACE, *own)), *shared]) for own in template.launches]

    def output(self, template: Template) -> list[Int]:
        """The fields of a template's `Output` that concern its result and its epilogue."""
        assert template.columns
        epilogue = template.epilogue
        matrix = 0 if epilogue and epilogue.replaces_accumulators else template.results[0]
        fields = template.columns[0], matrix, epilogue.unit if epilogue else 1
        return [*map(self.argument, fields), *self.callback(epilogue.kernel if epilogue else None)]

    def callback(self, kernel: Kernel | None) -> list[Int]:
        """A prologue or an epilogue: its code, the number of its arguments, and those."""
        function, arguments = self.kernel(kernel, (TILE, *TILE_PLACE)) if kernel else (self.argument(0), [])
        return [function, self.argument(len(arguments)), *arguments]

    def argument(self, value: Buffer | Address | Symbol | Size) -> Int:
        if isinstance(value, Address):
            itemsize = value.buffer.meta.dtype.itemsize
            return self.builder.offset(self.buffers.address(value.buffer), value.offset * itemsize)
        if isinstance(value, Buffer):
            return self.buffers.address(value)
        return self.builder.size(value.expr if isinstance(value, Symbol) else value)
