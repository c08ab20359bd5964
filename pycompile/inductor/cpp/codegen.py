"""Generates the code of kernels and templates: their C++ source, their arguments and their labels."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.diagnostics import log
from pycompile.inductor.cpp.labels import kernel_label
from pycompile.inductor.cpp.printer import print_kernel
from pycompile.inductor.ir.code import Code, Flag, Invocation, PrintedSteps, Source
from pycompile.inductor.ir.loops import Kernel, Step, Template, extent, points
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol


def generate_code(isa: Host, steps: Sequence[Step]) -> PrintedSteps:
    return {step: _code(isa, step) for step in steps if isinstance(step, (Kernel, Template))}


def _code(isa: Host, step: Kernel | Template) -> Code:
    if isinstance(step, Template):
        from pycompile.inductor.cpp.invocations import WORKSPACE, TemplatePrinter  # late, like all of the templates

        printer = TemplatePrinter(isa)
        invocations = printer.invocations(step)
        label = kernel_label(_log_and_label(step, step.function, printer.sources), step, step.work)
        return Code(invocations, label, step.work, WORKSPACE)
    body, names = print_kernel(step, isa.vector_bytes)
    arguments = Flag.FAULT, *[x.expr if isinstance(x, Symbol) else x for x in names]
    work = _work(step)
    label = kernel_label(_log_and_label(step, "kernel", [f"void kernel(...) {{\n{body}\n}}"]), step, work)
    return Code((Invocation(Source(body), arguments),), label, work)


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
