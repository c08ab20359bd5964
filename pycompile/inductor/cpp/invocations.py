"""The invocations of a template, with the code of its prologue and its epilogue."""

from __future__ import annotations

import torch

from pycompile.graph import TensorMeta
from pycompile.inductor.cpp.printer import print_kernel
from pycompile.inductor.cpp.templates.epilogue import streams
from pycompile.inductor.cpp.templates.structs import QUEUES, WORKSPACE_FLOATS, flattened
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.code import Argument, Flag, Invocation, Source
from pycompile.inductor.ir.loops import TILE, TILE_PLACE, TILES, Kernel, Template
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic.expr import Symbol

WORKSPACE = Buffer(TensorMeta((WORKSPACE_FLOATS,), torch.float32, torch.device("cpu"), (1,)))  # of the templates


class TemplatePrinter:
    """Works out the invocations of one template, and collects the sources that it prints for them."""

    def __init__(self, isa: Host) -> None:
        self.isa = isa
        self.sources: list[str] = []

    def invocations(self, template: Template) -> tuple[Invocation, ...]:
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
        passed: list[Buffer | Symbol] = [next((x for x in TILES.values() if x in kernel.reads()), TILE), *TILE_PLACE]
        body, names = print_kernel(kernel, self.isa.vector_bytes, passed)
        self.sources.append(f"void {role}(...) {{\n{body}\n}}")
        left_to_template = [0] * len(passed)
        own = [x.expr if isinstance(x, Symbol) else x for x in names[len(passed) :]]
        return [Source(body), 1 + len(names), Flag.FAULT, *left_to_template, *own]
