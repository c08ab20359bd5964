"""What a valid plan is. The executor relies on all of this, and would crash on a plan that broke it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import TensorParameter
from pycompile.runtime.plan.steps import (
    FAULT_ADDRESS,
    THREAD_COUNT,
    Allocate,
    AllocateOrReuse,
    Assume,
    BumpVersions,
    CallTorch,
    Compute,
    CopyInto,
    DrawSeed,
    Expect,
    ForbidRetry,
    GetItem,
    Instruction,
    Int,
    LaunchTriton,
    Layout,
    LoadConstant,
    Operand,
    ReadAddress,
    ReadFlag,
    ReadNumber,
    ReadSize,
    Release,
    Repeat,
    ReserveArena,
    Run,
    Step,
    Value,
    View,
    Wrap,
)


class InvalidPlan(Exception):
    pass


def check_plan(plan: Plan) -> Plan:
    """Checks that each register is defined once and before its use, and that nothing is used after its release.

    That includes the addresses that were read from a tensor. A call's result counts as a tensor only after `Expect`.
    """
    checker = _Checker(plan)
    where = "the start"
    try:
        checker.start()
        for position, step in enumerate(plan.steps):
            where = f"step {position} ({type(step).__name__})"
            checker.step(step)
        where = "the result"
        checker.read_operands(plan.signature.results)
    except InvalidPlan as error:
        raise InvalidPlan(f"{where} {error}") from None
    return plan


class _Checker:
    """The state of the registers between two steps."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.functions = {*plan.kernels.values(), *plan.templates.values()}
        self.defined: set[tuple[type, int]] = set()
        self.live_integers: set[Int] = set()
        self.live_values: set[Value] = set()
        self.tensors: set[Value] = set()
        self.owners: dict[Int, Value] = {}  # for each address, the tensor that it points into
        self.addresses: dict[Value, list[Int]] = defaultdict(list)  # the reverse
        self.has_arena = False

    def start(self) -> None:
        plan = self.plan
        for register in (
            FAULT_ADDRESS,
            THREAD_COUNT,
            *plan.constants,
            *plan.kernels.values(),
            *plan.templates.values(),
        ):
            self.define_integer(register)
        for position, parameter in enumerate(plan.signature.parameters):
            self.define_value(Value(position), is_tensor=isinstance(parameter, TensorParameter))

    def step(self, step: Step) -> None:
        match step:
            case Compute(instructions):
                for instruction in instructions:
                    self.compute(instruction)
            case Run(work, launches):
                self.read_integers([work])
                for launch in launches:
                    if launch.function not in self.functions:
                        raise InvalidPlan(f"launches {launch.function!r}, which is neither a kernel nor a template")
                    self.read_integers(launch.arguments)
            case Release(values):
                for value in values:
                    self.read_value(value)
                    self.live_values.remove(value)
                    self.live_integers.difference_update(self.addresses.pop(value, ()))
            case ReadAddress(result, tensor):
                self.read_tensors(tensor)
                self.define_integer(result, owner=tensor)
            case Allocate(result, _, _, layout):
                self.define_tensor(result, layout)
            case AllocateOrReuse(result, donor, _, _, layout):
                self.read_tensors(donor)
                self.define_tensor(result, layout)
            case View(result, base, offset, layout):
                self.read_tensors(base)
                self.read_integers([offset])
                self.define_tensor(result, layout)
            case Wrap(result, address, _, layout):
                self.read_integers([address])
                self.define_tensor(result, layout)
            case LoadConstant(result) | DrawSeed(result):
                self.define_value(result, is_tensor=True)
            case Assume(size):
                self.read_integers([size])
            case ReadNumber(result, value) | ReadSize(result, value):
                self.read_value(value)
                self.define_integer(result)
            case ReserveArena(result, size):
                if self.has_arena:
                    raise InvalidPlan("reserves the arena a second time")
                self.has_arena = True
                self.read_integers([size])
                self.define_integer(result)
            case ReadFlag(result, address):
                self.read_integers([address])
                self.define_integer(result)
            case Repeat():
                self.repeat(step)
            case ForbidRetry():
                pass
            case CopyInto(target, source):
                self.read_tensors(target, source)
            case BumpVersions(tensors):
                self.read_tensors(*tensors)
            case CallTorch(result, _, arguments, keywords):
                if len(keywords) > len(arguments):
                    raise InvalidPlan("has more keywords than arguments")
                self.read_operands(arguments)
                self.define_value(result, is_tensor=False)
            case LaunchTriton(_, arguments, programs, largest_index):
                self.read_integers([*arguments, *programs, largest_index])
            case GetItem(result, sequence):
                self.read_value(sequence)
                self.define_value(result, is_tensor=False)
            case Expect(tensor, _, layout, apart_from):
                self.read_value(tensor)
                if tensor in self.addresses:
                    raise InvalidPlan(f"may replace {tensor!r}, whose address has been read")
                self.read_layout(layout)
                self.read_tensors(*[extent.tensor for extent in apart_from])
                self.read_integers([extent.bytes for extent in apart_from])
                self.tensors.add(tensor)
            case _:
                raise InvalidPlan("is of no known kind")

    def repeat(self, step: Repeat) -> None:
        """A trip must leave the registers as it found them, since there may be any number of trips."""
        self.read_integers([step.count])
        self.define_integer(step.result)
        integers, values, had_arena = set(self.live_integers), set(self.live_values), self.has_arena
        self.has_arena = False
        for nested in step.steps:
            self.step(nested)
        self.read_integers([step.again])
        if changed := values ^ self.live_values:
            raise InvalidPlan(f"releases or keeps {min(changed)!r} in a trip")
        self.live_integers, self.has_arena = integers, had_arena

    def compute(self, instruction: Instruction) -> None:
        self.read_integers([instruction.left, instruction.right])
        owner = self.owners.get(instruction.left, self.owners.get(instruction.right))
        self.define_integer(instruction.result, owner)

    def define(self, register: Int | Value, kind: type, count: int) -> None:
        if type(register) is not kind or not 0 <= register < count:
            raise InvalidPlan(f"defines {register!r}, which is not one of its {count} {kind.__name__} registers")
        if (kind, register) in self.defined:
            raise InvalidPlan(f"defines {register!r} a second time")
        self.defined.add((kind, register))

    def define_integer(self, register: Int, owner: Value | None = None) -> None:
        self.define(register, Int, self.plan.integer_count)
        self.live_integers.add(register)
        if owner is not None:
            self.owners[register] = owner
            self.addresses[owner].append(register)

    def define_value(self, register: Value, is_tensor: bool) -> None:
        self.define(register, Value, self.plan.value_count)
        self.live_values.add(register)
        if is_tensor:
            self.tensors.add(register)

    def define_tensor(self, register: Value, layout: Layout) -> None:
        self.read_layout(layout)
        self.define_value(register, is_tensor=True)

    def read_integers(self, registers: Sequence[Int]) -> None:
        for register in registers:
            if type(register) is not Int:
                raise InvalidPlan(f"uses {register!r} as an integer register")
            if register not in self.live_integers:
                if register in self.owners:
                    raise InvalidPlan(f"uses an address in {self.owners[register]!r}, which has been released")
                raise InvalidPlan(f"uses {register!r}, which is not defined before it")

    def read_value(self, register: Value) -> None:
        if type(register) is not Value:
            raise InvalidPlan(f"uses {register!r} as a value register")
        if register not in self.live_values:
            state = "has been released" if (Value, register) in self.defined else "is not defined before it"
            raise InvalidPlan(f"uses {register!r}, which {state}")

    def read_tensors(self, *registers: Value) -> None:
        for register in registers:
            self.read_value(register)
            if register not in self.tensors:
                raise InvalidPlan(f"uses {register!r}, which is not known to be a tensor")

    def read_layout(self, layout: Layout) -> None:
        if len(layout.sizes) != len(layout.strides):
            raise InvalidPlan(f"has {len(layout.sizes)} sizes but {len(layout.strides)} strides")
        self.read_integers(layout.sizes + layout.strides)

    def read_operands(self, operands: Sequence[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, tuple):
                self.read_operands(operand)
            elif isinstance(operand, Value):
                self.read_value(operand)
            elif isinstance(operand, int):
                self.read_integers([operand])
