"""Generates the code of kernels and templates: their C++ source, their arguments and their labels."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.diagnostics import log
from pycompile.inductor.cpp.labels import kernel_label
from pycompile.inductor.cpp.printer import Printed, print_kernel
from pycompile.inductor.cpp.sharing import Shared, shared_bodies
from pycompile.inductor.ir.code import Code, Flag, Invocation, PrintedSteps, Source
from pycompile.inductor.ir.loops import Kernel, Step, Template, extent, points
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

MAX_LIGHT_WORK = 1 << 16  # a kernel with no more takes a few microseconds, however it is compiled


def generate_code(isa: Host, steps: Sequence[Step]) -> PrintedSteps:
    works = {step: _work(step) for step in steps if isinstance(step, Kernel)}
    kernels = {
        kernel: print_kernel(kernel, isa.vector_bytes, is_light=isinstance(work, int) and work <= MAX_LIGHT_WORK)
        for kernel, work in works.items()
    }
    shared = dict(zip(kernels, shared_bodies([(x.body, 1 + len(x.arguments)) for x in kernels.values()]), strict=True))
    return {
        step: _kernel_code(step, kernels[step], shared[step], works[step])
        if isinstance(step, Kernel)
        else _template_code(isa, step)
        for step in steps
        if isinstance(step, (Kernel, Template))
    }


def _template_code(isa: Host, template: Template) -> Code:
    from pycompile.inductor.cpp.invocations import WORKSPACE, TemplatePrinter  # late, like all of the templates

    printer = TemplatePrinter(isa)
    invocations = printer.invocations(template)
    label = kernel_label(_log_and_label(template, template.function, printer.sources), template, template.work)
    return Code(invocations, label, template.work, WORKSPACE)


def _kernel_code(kernel: Kernel, printed: Printed, shared: Shared, work: Size) -> Code:
    arguments = Flag.FAULT, *[x.expr if isinstance(x, Symbol) else x for x in printed.arguments], *shared.constants
    text = _log_and_label(kernel, "kernel", [f"void kernel(...) {{\n{shared.body}\n}}"])
    return Code((Invocation(Source(shared.body), arguments),), kernel_label(text, kernel, work), work)


def _work(kernel: Kernel) -> Size:
    """A bare copy counts twice, so that it gets threads at the size at which eager's does."""
    of_row = expr.total(points(nest.loops) * max(sum(op.cost for op in nest.ops()), 2) for nest in kernel.nests)
    return of_row * extent(kernel.row) if kernel.row else of_row


def _log_and_label(step: Kernel | Template, name: str, sources: Sequence[str]) -> str:
    origins = step.origins()
    label = f"pycompile {name} {store.digest(sources)[:6]}"
    if origins:
        label += f" at {origins[-1]}"
    log.stage("kernels", lambda: "\n".join([*[f"// {x}: {x.source}" for x in origins], *sources]), origins, label)
    return label
