"""Plans the launches of the code that a target has printed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.code import Argument, Code, Flag, Source
from pycompile.inductor.ir.loops import Address, GridLaunch
from pycompile.inductor.planning.buffers import Buffers
from pycompile.runtime.plan.steps import FAULT_ADDRESS, Constant, Int, Launch, LaunchTriton, Run
from pycompile.symbolic import expr


def plan_grid(buffers: Buffers, launch: GridLaunch) -> None:
    builder = buffers.builder
    arguments = (*map(buffers.address, launch.buffers), *map(builder.size, launch.sizes))
    kernel, programs = launch.kernel, tuple(map(builder.size, launch.programs))
    loaded = {buffers.tensors.get(x, x) for x in launch.loaded}
    if len(kernel.choices) > 1 and any(buffers.tensors.get(x, x) in loaded for x in launch.stored):
        programs = programs[:1] + programs[len(kernel.choices) :]
        kernel = dataclasses.replace(kernel, choices=kernel.choices[:1])  # a race would repeat an update in place
    builder.emit(LaunchTriton(Constant(kernel), arguments, programs, builder.size(launch.largest_index)))


def plan_region(buffers: Buffers, waves: Sequence[Sequence[Code]]) -> None:
    """Emits one parallel region, in which each wave waits for the one before it."""
    builder = buffers.builder
    launches: list[Launch] = []
    for wave in waves:
        waits = bool(launches)
        for code in wave:
            for function, arguments in code.invocations:
                address = builder.kernel(function.body) if isinstance(function, Source) else builder.template(function)
                registers = tuple([builder.size(x) if type(x) is int else _register(buffers, x) for x in arguments])
                launches.append(Launch(waits, address, registers, code.label))
                waits = False
    work = expr.total(code.work for wave in waves for code in wave)
    builder.emit(Run(builder.size(work), tuple(launches)))


def _register(buffers: Buffers, argument: Argument) -> Int:
    builder = buffers.builder
    match argument:
        case Buffer():
            return buffers.address(argument)
        case Address(buffer, offset):
            return builder.offset(buffers.address(buffer), offset * buffer.meta.dtype.itemsize)
        case Source(body):
            return builder.kernel(body)
        case Flag.FAULT:
            return FAULT_ADDRESS
        case _:
            return builder.size(argument)
