"""Encodes a plan as an image, which `csrc/runtime/plan.cpp` decodes without Python.

An image is a sequence of 32-bit words, in which a list starts with its length. It holds the format's number, the first
contents of the integer registers (64 bits each), the numbers of parameters and of other values, whether arguments are
consumed, the registers of the kernels and templates, the steps, and the results. A step is its opcode and its fields.
"""

from __future__ import annotations

import array
import dataclasses
import enum
import functools
import typing
from collections.abc import Sequence

import torch

from pycompile.runtime.executable import Executable
from pycompile.runtime.extension import _C, device_code, dtype_code
from pycompile.runtime.gpu.triton_kernels import TritonKernel
from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import Ownership
from pycompile.runtime.plan.steps import Constant, Int, Layout, Operand, Step, Value

OPCODES: dict[str, int] = {name: opcode for opcode, name in enumerate(_C.STEP_NAMES)}


class _Tag(enum.IntEnum):
    """What kind of operand follows."""

    INT = 0
    VALUE = 1
    CONSTANT = 2
    LIST = 3


def encode(plan: Plan) -> Executable:
    signature = plan.signature
    integers = array.array("q", [0]) * plan.integer_count
    for register, number in plan.constants.items():
        integers[register] = number

    writer = _Writer()
    writer.words.extend([_C.PLAN_FORMAT, len(integers)])
    writer.words.frombytes(integers.tobytes())
    writer.words.extend([len(signature.parameters), plan.value_count - len(signature.parameters)])
    writer.words.append(signature.ownership is Ownership.CONSUMED)
    writer.registers([*plan.kernels.values(), *plan.templates.values()])
    writer.steps(plan.steps)
    writer.operands(signature.results)
    constants = tuple(writer.constants)
    triton_kernels = tuple(at for at, x in enumerate(constants) if isinstance(x, TritonKernel))
    return Executable(writer.words.tobytes(), constants, tuple(plan.kernels), tuple(plan.templates), triton_kernels)


class _Writer:
    def __init__(self) -> None:
        self.words = array.array("i")
        self.constants: list[object] = []
        self._positions: dict[int, int] = {}  # of the constants, by id

    def steps(self, steps: Sequence[Step]) -> None:
        self.words.append(len(steps))
        for step in steps:
            self.words.append(OPCODES[type(step).__name__])
            self.record(step)

    def record(self, record: object) -> None:
        """A step, or a part of one. Its annotations say what its tuples hold."""
        record_type: type = type(record)
        for name, item_type in _fields(record_type):
            field = getattr(record, name)
            if item_type is None:
                self.scalar(field)
            elif item_type in (Int, Value):
                self.registers(field)
            elif item_type is str:
                self.constant(field)
            elif item_type == Operand:
                self.operands(field)
            elif item_type == "Step":
                self.steps(field)
            else:
                self.words.append(len(field))
                for item in field:
                    self.record(item)

    def scalar(self, field: object) -> None:
        match field:
            case int():
                self.words.append(field)
            case Layout(sizes, strides):
                self.registers(sizes + strides)
            case torch.dtype():
                self.words.extend([dtype_code(field), field.itemsize])
            case torch.device():
                self.words.append(device_code(field))
            case Constant(value) | (str() as value):
                self.constant(value)
            case _:
                raise TypeError(f"a plan cannot hold {field!r}")

    def registers(self, registers: Sequence[int]) -> None:
        self.words.append(len(registers))
        self.words.extend(registers)

    def constant(self, value: object) -> None:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.constants)
            self.constants.append(value)
        self.words.append(self._positions[id(value)])

    def operands(self, operands: Sequence[Operand]) -> None:
        self.words.append(len(operands))
        for operand in operands:
            if isinstance(operand, tuple):
                self.words.append(_Tag.LIST)
                self.operands(operand)
            elif isinstance(operand, Constant):
                self.words.append(_Tag.CONSTANT)
                self.constant(operand.value)
            else:
                self.words.extend([_Tag.VALUE if isinstance(operand, Value) else _Tag.INT, operand])


@functools.cache
def _fields(record_type: type) -> list[tuple[str, object]]:
    """The name of each field, and for a tuple the type of its items."""
    return [(field.name, next(iter(typing.get_args(field.type)), None)) for field in dataclasses.fields(record_type)]
