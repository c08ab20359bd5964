"""Kernels and templates as a target has printed them, which is all that the planner needs to launch them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TypeAlias

from pycompile.diagnostics.labels import KernelLabel
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.loops import Address, Kernel, Replica, Template
from pycompile.records import NamedTuple, Record
from pycompile.symbolic.expr import Expr, Size, substitute


class Source(Record):
    """A generated function. As an argument, it stands for that function's address."""

    body: str


class Flag(enum.Enum):
    """A word that the executor provides. As an argument, it stands for that word's address."""

    FAULT = enum.auto()  # set by a kernel that meets a bad index or a zero divisor


Argument: TypeAlias = "Buffer | Address | Source | Flag | Size"  # each is passed as one 64-bit word


class Invocation(NamedTuple):
    """One call of a function, on all the threads of a parallel region."""

    function: Source | str  # a template goes by its name
    arguments: tuple[Argument, ...]


class Code(NamedTuple):
    """What runs one kernel or template."""

    invocations: tuple[Invocation, ...]  # none waits for another
    label: KernelLabel
    work: Size  # roughly the number of simple instructions, if there were no vectors
    workspace: Buffer | None = None  # each thread has its own, which all steps share

    def for_replica(self, replica: Replica) -> Code:
        """The same functions, on the replica's buffers and sizes."""

        def moved(argument: Argument) -> Argument:
            if isinstance(argument, Buffer):
                return replica.places.get(argument, argument)
            if isinstance(argument, Address):
                place = replica.places.get(argument.buffer) or Address(argument.buffer)
                return Address(place.buffer, place.offset + substitute(argument.offset, replica.sizes))
            return substitute(argument, replica.sizes) if isinstance(argument, Expr) else argument

        invocations = [
            Invocation(function, tuple([x if type(x) is int else moved(x) for x in arguments]))
            for function, arguments in self.invocations
        ]
        label = self.label.with_sizes(replica.sizes) if replica.sizes else self.label
        return Code(tuple(invocations), label, substitute(self.work, replica.sizes), self.workspace)


PrintedSteps: TypeAlias = Mapping[Kernel | Template | Replica, Code]


def sources_in(printed: PrintedSteps) -> list[str]:
    """The generated functions, which are also a replica's."""
    invocations = [x for step, code in printed.items() if not isinstance(step, Replica) for x in code.invocations]
    return [x.body for function, arguments in invocations for x in (function, *arguments) if isinstance(x, Source)]
