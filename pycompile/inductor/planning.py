"""Turns kernels and calls into the flat plan that the extension runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.diagnostics import log
from pycompile.graph import TensorMeta, leaves, map_leaves
from pycompile.graph.assumptions import read_symbol
from pycompile.graph.ir import is_sequence
from pycompile.inductor.cpp.printer import print_kernel, scratch_bytes
from pycompile.inductor.cpp.templates.abi import QUEUES, WORKSPACE_FLOATS
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import (
    TILE,
    TILE_PLACE,
    Address,
    Buffer,
    Call,
    Kernel,
    Step,
    Strided,
    Template,
    extent,
    points,
)
from pycompile.inductor.lowering.context import COSTS, FUNCTION_COST, Operand
from pycompile.inductor.passes import memory
from pycompile.inductor.passes.memory import Block, stack_blocks
from pycompile.runtime.cache import store
from pycompile.runtime.cpu.isa import host
from pycompile.runtime.plan import FAULT_ADDRESS, THREAD_COUNT, CallTemplate, Hole, Plan, itself_if_unshared
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr, Size, Symbol
from pycompile.symbolic.program import SizeProgram

WORKSPACE = Buffer(TensorMeta((WORKSPACE_FLOATS,), torch.float32, torch.device("cpu"), (1,)))  # of the templates
FREE_THRESHOLD = 1 << 18  # bytes, for which a parallel region is ended


def make_plan(program: Program, steps: Sequence[Step], consuming: bool) -> Plan:
    planner = Planner()
    planner.take_inputs(program.inputs, checks=consuming)
    waves, returned = memory.in_waves(steps), {x.buffer for x in program.outputs if isinstance(x, Strided)}
    spans = memory.lifetimes(waves)
    planner.donors = memory.find_donors(waves, returned | program.shared, owns_inputs=consuming)
    in_place = memory.find_overwrites(waves, program.overwrites, returned | program.shared)
    planner.tensors |= {target: planner.tensors[source] for target, source in in_place.items()}
    returned.update(in_place.values())
    commit = min((spans[target][0] for target in in_place), default=len(waves))
    planner.place_temporaries(steps, spans)
    dying: list[list[Buffer]] = [[] for _ in waves]
    for buffer, (_, last) in spans.items():
        dying[last] += [buffer] * (buffer not in returned and not buffer.in_arena)
    for batch, dead in _batches(waves, dying, consuming, commit):
        if isinstance(batch[0][0], Call):
            planner.call(batch[0][0])
        else:
            planner.launch(batch)
        planner.emit("release", sorted(planner.tensors[buffer] for buffer in dead if buffer in planner.tensors))
    planner.plan.outputs.extend([planner.value(output) for output in program.outputs])
    return planner.plan


def _batches(
    waves: Sequence[list[Step]], dying: Sequence[list[Buffer]], owns_inputs: bool, commit: int
) -> Iterator[tuple[list[list[Step]], list[Buffer]]]:
    """Each call, and each run of waves that share a parallel region, with the buffers to let go of afterwards.

    The waves from `commit` on write to inputs. They are one run, so that all that can fail is over before it starts.
    """
    batch: list[list[Step]] = []
    dead: list[Buffer] = []
    freed = 0
    for position, (wave, buffers) in enumerate(zip(waves, dying, strict=True)):
        ends = position == commit or (freed >= FREE_THRESHOLD and position < commit)
        if batch and (ends or isinstance(wave[0], Call) or isinstance(batch[0][0], Call)):
            yield batch, dead
            batch, dead, freed = [], [], 0
        batch.append(wave)
        dead += buffers
        freed += sum(memory.byte_count(buffer) for buffer in buffers if owns_inputs or buffer.kind != "input")
    if batch:
        yield batch, dead


def work(step: Kernel | Template) -> Size:
    """Roughly the number of simple instructions, if there were no vectors."""
    if isinstance(step, Template):
        return step.work
    costs = [
        points(nest.loops)
        * sum(COSTS.get(op.name, 1 if op.name in ("load", "index", "constant") else FUNCTION_COST) for op in nest.ops())
        for nest in step.nests
    ]
    return expr.total(costs) * (extent(step.row) if step.row else 1)


class Planner:
    def __init__(self) -> None:
        self.sizes = SizeProgram()
        self.sources: list[str] = []  # of the kernels of the step that is being planned
        assert (self.sizes.new_register(), self.sizes.new_register()) == (FAULT_ADDRESS, THREAD_COUNT)
        self.plan = Plan(self.sizes.initial, [], 0, [], [], {}, {})
        self.tensors: dict[Buffer, int] = {}  # object registers
        self.addresses: dict[Buffer, int] = {}  # integer registers
        self.donors: Mapping[Buffer, Buffer] = {}

    def take_inputs(self, inputs: Sequence[Buffer | Size], checks: bool) -> None:
        self.plan = self.plan._replace(objects=[None] * len(inputs), input_count=len(inputs))
        for slot, value in enumerate(inputs):
            if isinstance(value, Buffer):
                self.tensors[value] = slot
            elif isinstance(symbol := expr.as_atom(value), Symbol):
                self.emit("unbox", [self.sizes.bind(symbol), slot])
        for buffer, slot in self.tensors.items() if checks else ():
            self.receive(slot, buffer)

    def emit(self, kind: str, slots: Sequence[Any], extra: Any = ()) -> None:
        if pending := self.sizes.take_pending():
            self.plan.steps.append(("compute", [], pending))
        if slots:
            self.plan.steps.append((kind, list(slots), list(extra)))

    def new_object(self, value: Any = None) -> int:
        self.plan.objects.append(value)
        return len(self.plan.objects) - 1

    def layout(self, meta: TensorMeta) -> list[int]:
        return [self.sizes.register(size) for size in (*meta.shape, *meta.strides)]

    def place_temporaries(self, steps: Sequence[Step], spans: Mapping[Buffer, tuple[int, int]]) -> None:
        scratch = {buffer for step in steps for buffer in memory.scratch_of(step)}
        spans = {buffer: span for buffer, span in spans.items() if buffer.in_arena}
        has_templates = any(isinstance(step, Template) for step in steps)
        if not spans and not has_templates:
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
        offsets = {buffer: register(start) for buffer, start in starts.items()}

        def stack(top: int, buffer: Buffer) -> int:
            offsets[buffer] = top
            return sizes.apply("add", top, sizes.apply("mul", register(scratch_bytes(buffer)), THREAD_COUNT))

        floor = stack(floor, WORKSPACE) if has_templates else floor
        tops = [Register(functools.reduce(stack, memory.scratch_of(step), floor)) for step in steps]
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
                self.emit(
                    "allocate", [self.tensors[buffer], buffer.meta.dtype, buffer.meta.device], self.layout(buffer.meta)
                )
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
            self.emit("wrap", [slot, meta.dtype, start], self.layout(meta))
        else:
            self.emit("view", [slot, self.tensor(buffer), self.sizes.register(meta.offset)], self.layout(meta))
        return slot

    def argument(self, value: Buffer | Address | Symbol | Size) -> int:
        if isinstance(value, Address):
            start, offset = self.address(value.buffer), value.offset * value.buffer.meta.dtype.itemsize
            return start if offset == 0 else self.sizes.apply("add", start, self.sizes.register(offset))
        if isinstance(value, Buffer):
            return self.address(value)
        return self.sizes.register(value.expr if isinstance(value, Symbol) else value)

    def function(self, registers: dict[str, int], key: str) -> int:
        if key not in registers:
            registers[key] = self.sizes.new_register()
        return registers[key]

    def kernel(self, kernel: Kernel, passed: Sequence[Buffer | Symbol] = ()) -> tuple[int, list[int]]:
        """The registers of its code and of its arguments. Its caller fills in those that are `passed`."""
        code = print_kernel(kernel, host().vector_bytes, passed)
        self.sources.append(f"void kernel{self.function(self.plan.kernels, code.body)}(...) {{\n{code.body}\n}}")
        arguments = [self.argument(0 if x in passed else x) for x in code.arguments]
        return self.function(self.plan.kernels, code.body), [FAULT_ADDRESS, *arguments]

    def callback(self, kernel: Kernel | None) -> list[int]:
        code, arguments = self.kernel(kernel, (TILE, *TILE_PLACE)) if kernel else (self.argument(0), [])
        return [code, self.argument(len(arguments)), *arguments]

    def template(self, template: Template) -> list[tuple[int, list[int]]]:
        epilogue, output = template.epilogue, []
        if template.columns:
            matrix = 0 if epilogue and epilogue.replaces_sums else template.results[0]
            output = [*map(self.argument, (template.columns[0], matrix, epilogue.unit if epilogue else 1))]
            output += [*self.callback(epilogue.kernel if epilogue else None), *self.callback(template.prologue)]
        elif template.prologue:
            output = self.callback(template.prologue)
        function = self.function(self.plan.templates, template.function)
        return [
            (function, [*map(self.argument, (*[0] * QUEUES, WORKSPACE, *own)), *output]) for own in template.launches
        ]

    def labelled(self, step: Kernel | Template) -> list[tuple[int, list[int], str]]:
        self.sources = []
        parts = self.template(step) if isinstance(step, Template) else [self.kernel(step)]
        origins, sources = step.origins(), self.sources
        what = step.function if isinstance(step, Template) else "kernel"
        label = f"pycompile {what} {store.digest(sources)[:6]}" + (f" at {origins[-1]}" if origins else "")
        log.stage("kernels", lambda: "\n".join([*[f"// {x}: {x.source}" for x in origins], *sources]), origins, label)
        return [(*part, label) for part in parts]

    def launch(self, waves: Sequence[Sequence[Any]]) -> None:
        launches: list[tuple[Any, ...]] = []
        for wave in waves:
            parts = [part for step in wave for part in self.labelled(step)]
            launches += [(bool(launches) and at == 0, *part) for at, part in enumerate(parts)]
        self.emit("run", [self.sizes.register(expr.total(work(step) for wave in waves for step in wave))], launches)

    def call(self, call: Call) -> None:
        slots: list[int] = []
        apart_from: list[int] = []

        def hole(item: Any) -> Any:
            if not isinstance(item, (Operand, Expr)):
                return item
            slots.append(self.value(item.view if isinstance(item, Operand) else item))
            if isinstance(item, Operand) and call.outputs and not call.may_alias:
                span = (layout.last_offset(item.view.meta) + 1) * item.view.meta.dtype.itemsize
                apart_from.extend([slots[-1], self.sizes.register(span)])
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
        for symbol, place, dim in call.revealed():
            if not self.sizes.is_bound(symbol):
                number = self.new_object()
                self.emit("call", [number, self.new_object(functools.partial(read_symbol, place, dim)), result])
                self.emit("unbox", [self.sizes.bind(symbol), number])
        self.receive(result, call.results, apart_from)
        views = set(slots) - {self.tensors.get(buffer) for buffer in call.operands}
        self.emit("release", sorted(views))

    def receive(self, slot: int, results: Any, apart_from: Sequence[int] = ()) -> None:
        """Checks tensors that were made elsewhere. `apart_from` holds the operands of the `expect` step."""
        if isinstance(results, Buffer):
            self.tensors[results] = slot
            self.emit("expect", [slot, results.meta.dtype, *apart_from], self.layout(results.meta))
            return
        for position, item in enumerate(results if is_sequence(results) else ()):
            if any(leaves(item)):
                part = self.new_object()
                self.emit("call", [part, self.new_object(operator.itemgetter(position)), slot])
                self.receive(part, item, apart_from)
        self.emit("release", [slot])


class Register(NamedTuple):
    number: int


def _nested(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _nested(part)] if is_sequence(item) and type(item) is not Hole else [item]
