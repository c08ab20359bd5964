"""Plans calls into torch, and the functions that have a step of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from pycompile.graph import leaves
from pycompile.graph.assumptions import check_size
from pycompile.graph.ir import is_sequence
from pycompile.graph.randomness import draw_seed
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.loops import Call
from pycompile.inductor.lowering import context
from pycompile.inductor.planning.buffers import Buffers
from pycompile.runtime.plan.steps import (
    Assume,
    CallTorch,
    Constant,
    DrawSeed,
    Expect,
    Extent,
    GetItem,
    Operand,
    ReadFlag,
    ReadNumber,
    ReadSize,
    Relation,
    Value,
)
from pycompile.symbolic.expr import Expr, Size

RELATIONS = {"==": Relation.ZERO, "!=": Relation.NONZERO, ">=": Relation.NONNEGATIVE}

Place = tuple[int, ...]  # of one result among a call's nested results


def plan_call(buffers: Buffers, call: Call) -> None:
    planner = _CallPlanner(buffers, call)
    INTRINSICS.get(call.function, _CallPlanner.call_torch)(planner)
    buffers.builder.release(planner.temporaries)


class _CallPlanner:
    """Emits the steps of one call, and collects the registers that are dead after it."""

    def __init__(self, buffers: Buffers, call: Call) -> None:
        self.buffers = buffers
        self.builder = buffers.builder
        self.call = call
        self.temporaries: set[Value] = set()
        self.apart_from: list[Extent] = []  # the operands whose memory no result may share
        self.parts: dict[Place, Value] = {}

    def call_torch(self) -> None:
        call = self.call
        arguments = tuple(map(self.operand, (*call.args, *call.kwargs.values())))
        result = self.parts[()] = self.builder.new_value()
        self.builder.emit(CallTorch(result, Constant(call.function), arguments, tuple(call.kwargs)))
        self.temporaries.add(result)
        self.read_sizes()
        self.receive((), call.results)

    def draw_seed(self) -> None:
        [seed] = self.call.outputs
        self.buffers.tensors[seed] = self.builder.new_value()
        self.builder.emit(DrawSeed(self.buffers.tensors[seed], seed.meta.device))

    def read_flag(self) -> None:
        [flag], [(symbol, _, _)] = cast(tuple[context.Operand], self.call.args), self.call.revealed()
        address = self.builder.offset(self.buffers.address(flag.view.buffer), flag.view.meta.offset)
        self.builder.emit(ReadFlag(self.builder.bind(symbol), address))

    def assume(self) -> None:
        size, relation = cast(tuple[Size, str], self.call.args)
        self.builder.emit(Assume(self.builder.size(size), RELATIONS[relation]))

    def operand(self, argument: object) -> Operand:
        if isinstance(argument, context.Operand):
            return self.tensor(argument)
        if isinstance(argument, Expr):
            return self.builder.size(argument)
        if isinstance(argument, (list, tuple)) and any(
            isinstance(x, (context.Operand, Expr)) for x in leaves(argument)
        ):
            return tuple(map(self.operand, argument))
        return Constant(argument)

    def tensor(self, operand: context.Operand) -> Value:
        buffer, meta = operand.view
        tensor = self.buffers.view(operand.view)
        if tensor != self.buffers.tensors.get(buffer):
            self.temporaries.add(tensor)
        if self.call.outputs and not self.call.may_alias:
            byte_count = (layout.last_offset(meta) + 1) * meta.dtype.itemsize
            self.apart_from.append(Extent(tensor, self.builder.size(byte_count)))
        return tensor

    def part(self, place: Place) -> Value:
        if place not in self.parts:
            sequence = self.part(place[:-1])
            self.parts[place] = self.builder.new_value()
            self.builder.emit(GetItem(self.parts[place], sequence, place[-1]))
            self.temporaries.add(self.parts[place])
        return self.parts[place]

    def read_sizes(self) -> None:
        """Binds the symbols that depend on data, which the results' layouts are made of."""
        for symbol, place, dim in self.call.revealed():
            if not self.builder.is_bound(symbol):
                source = self.part(place)
                register = self.builder.bind(symbol)
                self.builder.emit(ReadNumber(register, source) if dim is None else ReadSize(register, source, dim))

    def receive(self, place: Place, results: object) -> None:
        """Checks the tensors among the results, and makes them their buffers'."""
        if isinstance(results, Buffer):
            tensor = self.buffers.tensors[results] = self.part(place)
            self.temporaries.remove(tensor)
            meta = results.meta
            self.builder.emit(Expect(tensor, meta.dtype, self.builder.layout(meta), tuple(self.apart_from)))
        elif isinstance(results, Sequence) and is_sequence(results):
            for position, item in enumerate(results):
                self.receive((*place, position), item)


# Functions that the executor implements. Lowering asks for their steps with an ordinary `Call`.
INTRINSICS: dict[object, Callable[[_CallPlanner], None]] = {
    draw_seed: _CallPlanner.draw_seed,
    check_size: _CallPlanner.assume,
    bool: _CallPlanner.read_flag,  # of a tensor of one Boolean, on the CPU
}
