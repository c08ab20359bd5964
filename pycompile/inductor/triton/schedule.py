"""One Triton kernel for each loop nest, which the plan starts as a call."""

from __future__ import annotations

from collections.abc import Iterator

from pycompile.diagnostics import log
from pycompile.inductor import tiling
from pycompile.inductor.fusion import live_steps
from pycompile.inductor.lazy import Program
from pycompile.inductor.loops import Buffer, Call, Kernel, Nest, Strided
from pycompile.inductor.lowering import Operand
from pycompile.inductor.triton.printer import print_nest
from pycompile.runtime.triton_kernels import TritonKernel


def schedule(program: Program) -> Iterator[Call]:
    for step in live_steps(program):
        if isinstance(step, Call):
            yield step
        else:
            assert isinstance(step, (Kernel, Nest))
            yield _launch(step.nests[0] if isinstance(step, Kernel) else tiling.simplified(step))


def _launch(nest: Nest) -> Call:
    printed = print_nest(nest)
    log.stage("kernels", lambda: printed.source.rpartition("\n\n\n")[2])
    buffers = [argument for argument in printed.arguments if isinstance(argument, Buffer)]
    arguments = [Operand(Strided(x, x.meta)) if isinstance(x, Buffer) else x.expr for x in printed.arguments]
    return Call(TritonKernel(printed.source), (printed.programs, *arguments), {}, None, tuple(buffers), ())
