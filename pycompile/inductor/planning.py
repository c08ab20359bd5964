"""Turns kernels and calls into the flat plan that the extension runs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pycompile.graph import TensorMeta, leaves, map_leaves
from pycompile.graph.assumptions import read_symbol, symbols_in
from pycompile.graph.ir import is_sequence
from pycompile.inductor import layout
from pycompile.inductor.cpp.printer import Printed, scratch_bytes
from pycompile.inductor.lazy import Program
from pycompile.inductor.loops import Buffer, Call, Kernel, Strided, extent, points
from pycompile.inductor.lowering import COSTS, FUNCTION_COST, Operand
from pycompile.inductor.memory import Block, overwritable, stack_blocks
from pycompile.runtime.plan import FAULT_ADDRESS, THREAD_COUNT, Plan, itself_if_unshared
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr, Size, Symbol
from pycompile.symbolic.program import SizeProgram

WORTH_REUSING = 1 << 20  # bytes: for an input, since it takes a call to find out whether anything else holds it


class Hole(NamedTuple):
    """Where an argument of a call comes from the plan."""

    position: int


class CallTemplate:
    """A function whose constant arguments are filled in."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def __call__(self, *values: Any) -> Any:
        def fill(item: Any) -> Any:
            return values[item.position] if type(item) is Hole else [*map(fill, item)] if is_sequence(item) else item

        return self.function(*map(fill, self.args), **{name: fill(item) for name, item in self.kwargs.items()})


def make_plan(program: Program, steps: Sequence[Kernel | Call], printed: Sequence[Printed], consuming: bool) -> Plan:
    """`printed` holds the code of the kernels among `steps`, in order."""
    return Planner(program, steps, printed, consuming).plan


def work(kernel: Kernel) -> Size:
    """Roughly the number of simple instructions, if there were no vectors."""
    costs = [
        points(nest.loops)
        * sum(COSTS.get(op.name, 1 if op.name in ("load", "index", "constant") else FUNCTION_COST) for op in nest.ops())
        for nest in kernel.nests
    ]
    return expr.total(costs) * (extent(kernel.row) if kernel.row else 1)


class Planner:
    def __init__(
        self, program: Program, steps: Sequence[Kernel | Call], printed: Sequence[Printed], consuming: bool
    ) -> None:
        self.sizes = SizeProgram()
        assert (self.sizes.new_register(), self.sizes.new_register()) == (FAULT_ADDRESS, THREAD_COUNT)
        self.plan = Plan(self.sizes.initial, [None] * len(program.inputs), len(program.inputs), [], [])
        self.tensors: dict[Buffer, int] = {}  # object registers
        self.addresses: dict[Buffer, int] = {}  # integer registers
        for slot, value in enumerate(program.inputs):
            if isinstance(value, Buffer):
                self.tensors[value] = slot
            elif isinstance(symbol := expr.as_atom(value), Symbol):
                self.emit("unbox", [self.sizes.bind(symbol), slot])

        for buffer, slot in self.tensors.items() if consuming else ():
            self.receive(slot, buffer)

        accesses = [[*step.reads(), *step.writes()] for step in steps]
        self.place_temporaries(steps, accesses)
        last_use = {buffer: position for position, buffers in enumerate(accesses) for buffer in buffers}
        returned = {output.buffer for output in program.outputs if isinstance(output, Strided)}

        def is_reusable(buffer: Buffer) -> bool:
            if buffer.kind != "input":
                return buffer.kind == "result"
            is_large = expr.hint(buffer.meta.numel) * buffer.meta.dtype.itemsize >= WORTH_REUSING
            return consuming and is_large and layout.is_dense(buffer.meta.shape, buffer.meta.strides)

        self.donors: dict[Buffer, Buffer] = {}  # whose memory a buffer takes over
        written, untouchable = set(), returned | program.spoken_for | program.shared
        for position, step in enumerate(steps):
            dying = [b for b in step.reads() if is_reusable(b) and last_use[b] == position]
            spare = [buffer for buffer in dying if buffer not in untouchable]
            for target in step.writes() if isinstance(step, Kernel) else ():
                if target.kind == "fresh" and target not in written and (donor := overwritable(step, target, spare)):  # type: ignore[arg-type]
                    self.donors[target] = donor
                    spare.remove(donor)
            written.update(step.writes())
        code = iter(printed)
        for is_kernel, run in itertools.groupby(enumerate(steps), lambda entry: isinstance(entry[1], Kernel)):
            for batch in [list(run)] if is_kernel else [[entry] for entry in run]:
                if is_kernel:
                    self.launch([(kernel, next(code)) for _, kernel in batch if isinstance(kernel, Kernel)])
                else:
                    self.call(batch[0][1])  # type: ignore[arg-type]
                dead = {b for position, _ in batch for b in accesses[position] if last_use[b] == position} - returned
                self.emit("release", sorted(self.tensors[buffer] for buffer in dead if buffer in self.tensors))
        self.plan.outputs.extend([self.value(output) for output in program.outputs])

    def emit(self, kind: str, slots: Sequence[int], extra: Any = ()) -> None:
        if pending := self.sizes.take_pending():
            self.plan.steps.append(("compute", [], pending))
        if slots:
            self.plan.steps.append((kind, list(slots), list(extra)))

    def new_object(self, value: Any = None) -> int:
        self.plan.objects.append(value)
        return len(self.plan.objects) - 1

    def layout(self, meta: TensorMeta) -> list[int]:
        return [self.sizes.register(size) for size in (*meta.shape, *meta.strides)]

    def place_temporaries(self, steps: Sequence[Kernel | Call], accesses: Sequence[Sequence[Buffer]]) -> None:
        scratch = {buffer for step in steps if isinstance(step, Kernel) for buffer in step.scratch}
        spans: dict[Buffer, tuple[int, int]] = {}
        for position, buffers in enumerate(accesses):
            for buffer in buffers:
                if buffer.in_arena:
                    spans[buffer] = (spans.get(buffer, (position,))[0], position)
        if not spans:
            return
        sizes, starts = self.sizes, {}
        ends: dict[Buffer, Size | Register] = {}

        def highest(values: Sequence[Size | Register]) -> Size | Register:
            if all(isinstance(value, int) for value in values):
                return max(values, default=0)  # type: ignore[type-var]
            registers = list(dict.fromkeys(map(register, values)))
            while len(registers) > 1:
                registers.append(sizes.apply("max", registers.pop(), registers.pop()))
            return Register(registers[0])

        def register(value: Size | Register) -> int:
            return value.number if isinstance(value, Register) else sizes.register(value)

        blocks = [
            Block(buffer, scratch_bytes(buffer), *span) for buffer, span in spans.items() if buffer not in scratch
        ]
        for block, below in stack_blocks(blocks):
            start = starts[block.key] = highest([ends[other.key] for other in below])
            if isinstance(start, int) and isinstance(block.size, int):
                ends[block.key] = start + block.size
            else:
                ends[block.key] = Register(sizes.apply("add", register(start), register(block.size)))
        # Scratch lies on top, because its size depends on the number of threads. Only one kernel's is live at a time.
        floor = register(highest(list(ends.values())))
        offsets, tops = {buffer: register(start) for buffer, start in starts.items()}, [Register(floor)]
        for step in steps:
            top = floor
            for buffer in step.scratch if isinstance(step, Kernel) else ():
                offsets[buffer] = top
                top = sizes.apply("add", top, sizes.apply("mul", register(scratch_bytes(buffer)), THREAD_COUNT))
            tops.append(Register(top))
        base = sizes.new_register()
        self.emit("reserve", [base, register(highest(tops))])
        self.addresses |= {buffer: sizes.apply("add", base, offset) for buffer, offset in offsets.items()}

    def tensor(self, buffer: Buffer) -> int:
        if buffer not in self.tensors:
            self.tensors[buffer] = self.new_object(buffer.value)
            if buffer in self.donors:
                donor = self.tensors[self.donors[buffer]]
                if self.donors[buffer].kind == "input":
                    self.emit("call", [self.tensors[buffer], self.new_object(itself_if_unshared), donor])
                    donor = self.tensors[buffer]
                self.emit("view", [self.tensors[buffer], donor, self.sizes.register(0)], self.layout(buffer.meta))
            elif buffer.kind in ("fresh", "temporary"):
                self.emit("allocate", [self.tensors[buffer], buffer.meta.dtype], self.layout(buffer.meta))  # type: ignore[list-item]
        return self.tensors[buffer]

    def address(self, buffer: Buffer) -> int:
        if buffer not in self.addresses:
            self.addresses[buffer] = self.sizes.new_register()
            self.emit("address", [self.addresses[buffer], self.tensor(buffer)])
        return self.addresses[buffer]

    def value(self, value: Strided | Size | None) -> int:
        """The register of a Python object for the value."""
        if isinstance(value, Expr):
            slot = self.new_object()
            self.emit("box", [slot, self.sizes.register(value)])
            return slot
        if not isinstance(value, Strided):
            return self.new_object(value)
        buffer, meta = value
        if not buffer.in_arena and meta == buffer.meta:
            return self.tensor(buffer)
        slot = self.new_object()
        if buffer.in_arena:
            start = self.sizes.apply(
                "add", self.address(buffer), self.sizes.register(meta.offset * meta.dtype.itemsize)
            )
            self.emit("wrap", [slot, meta.dtype, start], self.layout(meta))  # type: ignore[list-item]
        else:
            self.emit("view", [slot, self.tensor(buffer), self.sizes.register(meta.offset)], self.layout(meta))
        return slot

    def launch(self, kernels: Sequence[tuple[Kernel, Printed]]) -> None:
        launches = [
            (
                code.body,
                [
                    FAULT_ADDRESS,
                    *[
                        self.address(x) if isinstance(x, Buffer) else self.sizes.register(x.expr)
                        for x in code.arguments
                    ],
                ],
            )
            for _, code in kernels
        ]
        self.emit("run", [self.sizes.register(expr.total(work(kernel) for kernel, _ in kernels))], launches)

    def call(self, call: Call) -> None:
        slots: list[int] = []

        def hole(item: Any) -> Any:
            if not isinstance(item, (Operand, Expr)):
                return item
            slots.append(self.value(item.view if isinstance(item, Operand) else item))
            return Hole(len(slots) - 1)

        args, kwargs = map_leaves(hole, call.args), map_leaves(hole, call.kwargs)
        is_direct = not kwargs and not any(
            type(leaf) is Hole for arg in args if type(arg) is not Hole for leaf in _nested(arg)
        )
        if is_direct:
            function, operands = (
                call.function,
                [slots[x.position] if type(x) is Hole else self.new_object(x) for x in args],
            )
        else:
            function, operands = CallTemplate(call.function, args, kwargs), slots
        result = self.new_object()
        self.emit("call", [result, self.new_object(function), *operands])
        views = set(slots) - {self.tensors.get(buffer) for buffer in call.operands}
        self.emit("release", sorted(views))
        metas = map_leaves(lambda x: x.meta if isinstance(x, Buffer) else x, call.results)
        for symbol, place, dim in symbols_in(metas):
            if not self.sizes.is_bound(symbol):
                number = self.new_object()
                self.emit("call", [number, self.new_object(functools.partial(read_symbol, place, dim)), result])
                self.emit("unbox", [self.sizes.bind(symbol), number])
        self.receive(result, call.results)

    def receive(self, slot: int, results: Any) -> None:
        if isinstance(results, Buffer):
            self.tensors[results] = slot
            self.emit("expect", [slot, results.meta.dtype], self.layout(results.meta))  # type: ignore[list-item]
            return
        for position, item in enumerate(results if is_sequence(results) else ()):
            if any(leaves(item)):
                part = self.new_object()
                self.emit("call", [part, self.new_object(operator.itemgetter(position)), slot])
                self.receive(part, item)
        self.emit("release", [slot])


class Register(NamedTuple):
    number: int


def _nested(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _nested(part)] if is_sequence(item) and type(item) is not Hole else [item]
