"""Prints loop nests and steps, for the log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pycompile.graph import leaves
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import Constant, Load, Lookup, Op
from pycompile.inductor.ir.loops import Call, GridLaunch, Kernel, Nest, Replica, Step, Template, extent
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Expr


def print_steps(steps: Iterable[Nest | Step]) -> str:
    printer = _Printer()
    return "\n".join(line for step in steps for line in printer.step(step))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _arguments(op: Op) -> Sequence[object]:
    if isinstance(op, Load):
        return op.buffer, op.address
    return [op.value] if isinstance(op, Constant) else op.parts()


class _Printer:
    """Names buffers by their kind and their order of appearance, and values by their place in their nest."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}
        self.values: dict[Op, str] = {}
        self.replicated: set[Step] = set()  # which are printed only once

    def step(self, step: Nest | Step) -> list[str]:
        if isinstance(step, Nest):
            return self.nest(step)
        if isinstance(step, Kernel):
            rows = f" for {step.row.name} < {self.name(extent(step.row))}" if step.row else ""
            return [f"kernel{rows}:", *_indented(line for nest in step.nests for line in self.nest(nest))]
        if isinstance(step, Replica):
            call = f"{self.names(step.writes())} = replica({self.names(step.reads())})"
            is_first = step.step not in self.replicated
            self.replicated.add(step.step)
            return [call, *_indented(self.step(step.step) if is_first else ())]
        if isinstance(step, GridLaunch):
            return [f"{self.names(step.writes())} = {step.kernel!r}({self.names(step.reads())})"]
        function = step.function if isinstance(step, Template) else getattr(step.function, "__name__", step.function)
        results = f"{self.names(step.writes())} = " if step.writes() else ""
        fused = [] if isinstance(step, Call) else [line for kernel in step.kernels() for line in self.step(kernel)]
        return [f"{results}{function}({self.names(step.reads())})", *_indented(fused)]

    def nest(self, nest: Nest) -> list[str]:
        self.values = {op: f"v{number}" for number, op in enumerate(nest.ops())}
        loops = ", ".join(f"{loop.name} < {self.name(extent(loop))}" for loop in nest.loops)
        return [f"for {loops}:" if loops else "once:", *_indented(self.body(nest))]

    def body(self, nest: Nest) -> Iterator[str]:
        for op, name in self.values.items():
            yield f"{name} = {op.name}({self.names(_arguments(op))})"
        for store in nest.stores:
            combine = f"{store.reduction.name}=" if store.reduction else "+=" if store.accumulates else "="
            yield f"{self.name(store.buffer)}[{self.name(store.address)}] {combine} {self.name(store.value)}"

    def names(self, things: Iterable[object]) -> str:
        return ", ".join(map(self.name, leaves(list(things))))

    def name(self, thing: object) -> str:
        if isinstance(thing, Buffer):
            return self.buffers.setdefault(thing, f"{thing.kind}{len(self.buffers)}")
        if isinstance(thing, Op):
            return self.values[thing]
        return expr.render(thing, self.atom) if isinstance(thing, Expr) else str(thing)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Apply):
            return f"{atom.function}({self.names((atom.left, atom.right))})"
        return self.values[atom.value] if isinstance(atom, Lookup) else str(atom.expr)
