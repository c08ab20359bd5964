"""Generates the code of kernels and templates: their C++ source, their arguments and their labels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.diagnostics import log
from pycompile.graph import TensorMeta
from pycompile.inductor.cpp.labels import kernel_label
from pycompile.inductor.cpp.printer import print_kernel
from pycompile.inductor.cpp.templates.epilogue import streams
from pycompile.inductor.cpp.templates.structs import QUEUES, WORKSPACE_FLOATS, flattened
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.code import Argument, Code, Flag, Invocation, PrintedSteps, Source
from pycompile.inductor.ir.loops import TILE, TILE_PLACE, TILES, Kernel, Step, Template, extent, points
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

WORKSPACE = Buffer(TensorMeta((WORKSPACE_FLOATS,), torch.float32, torch.device("cpu"), (1,)))  # of the templates


def generate_code(isa: Host, steps: Sequence[Step]) -> PrintedSteps:
    return {step: _code(isa, step) for step in steps if isinstance(step, (Kernel, Template))}


def _code(isa: Host, step: Kernel | Template) -> Code:
    printer = _StepPrinter(isa)
    if isinstance(step, Template):
        invocations = printer.template(step)
        label = kernel_label(_log_and_label(step, step.function, printer.sources), step, step.work)
        return Code(invocations, label, step.work, WORKSPACE)
    invocation = Invocation(*printer.function("kernel", step))
    work = _work(step)
    return Code((invocation,), kernel_label(_log_and_label(step, "kernel", printer.sources), step, work), work)


def _work(kernel: Kernel) -> Size:
    of_row = expr.total(points(nest.loops) * sum(op.cost for op in nest.ops()) for nest in kernel.nests)
    return of_row * extent(kernel.row) if kernel.row else of_row


def _log_and_label(step: Kernel | Template, name: str, sources: Sequence[str]) -> str:
    origins = step.origins()
    label = f"pycompile {name} {store.digest(sources)[:6]}"
    if origins:
        label += f" at {origins[-1]}"
    log.stage("kernels", lambda: "\n".join([*[f"// {x}: {x.source}" for x in origins], *sources]), origins, label)
    return label


class _StepPrinter:
    """Works out the invocations of one kernel or template, and collects the sources that it prints for them."""

    def __init__(self, isa: Host) -> None:
        self.isa = isa
        self.sources: list[str] = []

    def function(
        self, role: str, kernel: Kernel, passed: Sequence[Buffer | Symbol] = ()
    ) -> tuple[Source, tuple[Argument, ...]]:
        """The arguments in `passed` are left as zeros, for the template that calls the kernel to fill in."""
        printed = print_kernel(kernel, self.isa.vector_bytes, passed)
        self.sources.append(f"void {role}(...) {{\n{printed.body}\n}}")
        arguments: list[Argument] = [Flag.FAULT]
        for value in printed.arguments:
            if value in passed:
                arguments.append(0)
            else:
                arguments.append(value.expr if isinstance(value, Symbol) else value)
        return Source(printed.body), tuple(arguments)

    def template(self, template: Template) -> tuple[Invocation, ...]:
        """Each launch gets its task queues, the workspace, its own arguments, and then those that all of them share."""
        queues = [0] * QUEUES
        shared = self.output(template) if template.columns else []
        if template.columns or template.prologue:
            shared += self.callback("prologue", template.prologue)
        return tuple(Invocation(template.function, (*queues, WORKSPACE, *own, *shared)) for own in template.launches)

    def output(self, template: Template) -> list[Argument]:
        """The fields of a template's `Output` that concern its result and its epilogue."""
        assert template.columns
        epilogue = template.epilogue
        matrix: Argument = 0 if epilogue and epilogue.replaces_accumulators else template.results[0]
        unit = epilogue.unit if epilogue else 1
        prefetched = [word for stream in streams(template) for word in flattened(stream)]
        callback = self.callback("epilogue", epilogue.kernel if epilogue else None)
        return [template.columns[0], matrix, unit, *prefetched, *callback]

    def callback(self, role: str, kernel: Kernel | None) -> list[Argument]:
        """A prologue or an epilogue: its code, the number of its arguments, and those."""
        if kernel is None:
            return [0, 0]
        tile = next((x for x in TILES.values() if x in kernel.reads()), TILE)
        source, arguments = self.function(role, kernel, (tile, *TILE_PLACE))
        return [source, len(arguments), *arguments]
