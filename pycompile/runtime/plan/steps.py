"""The steps of a plan, which work on two files of registers: integers, and values that the host owns.

A step defines the register in its field `result` and reads all the others. No register is defined twice.
`csrc/runtime/steps.h` has the same fields in the same order, and the encoder goes by their annotations.
"""

import enum
from typing import TypeAlias

import torch

from pycompile.records import Record


class Int(int):
    """An integer register. It holds a size, an address, or the bits of a float."""

    def __repr__(self) -> str:
        return f"i{int(self)}"


class Value(int):
    """A value register. It holds a tensor, a number that was passed in, or whatever a call has returned."""

    def __repr__(self) -> str:
        return f"v{int(self)}"


# Registers that the executor fills in.
FAULT_ADDRESS = Int(0)  # of the flag that a kernel sets in place of a trap
THREAD_COUNT = Int(1)


class Constant(Record):
    """An object that is kept beside the plan, in a table."""

    value: object


# An argument of a call, or a result of the plan. An `Int` becomes a number, and a tuple becomes a list.
Operand: TypeAlias = Int | Value | Constant | tuple["Operand", ...]


class Layout(Record):
    """The registers of a tensor's sizes and strides."""

    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]


class SizeFunction(enum.IntEnum):
    """The functions of `pycompile.symbolic.program`, numbered as in `csrc/runtime/sizes.h`."""

    ADD = 0
    MUL = 1
    FLOORDIV = 2
    MOD = 3
    MIN = 4
    MAX = 5


class Relation(enum.IntEnum):
    ZERO = 0
    NONZERO = 1
    NONNEGATIVE = 2


# Steps that any host can run.


class Instruction(Record):
    function: SizeFunction
    result: Int
    left: Int
    right: Int


class Compute(Record):
    """Integer arithmetic. It fails on overflow."""

    instructions: tuple[Instruction, ...]


class Assume(Record):
    """Checks a size that depends on data, and raises `AssumptionFailed`."""

    size: Int
    relation: Relation


class ReadNumber(Record):
    """Reads an integer or a Boolean, or the bits of a float."""

    result: Int
    number: Value


class ReadAddress(Record):
    """Reads the address of a tensor's first element, which is valid until the tensor is released."""

    result: Int
    tensor: Value


class ReserveArena(Record):
    """Checks out so many bytes for intermediates, until the plan ends, and gives their address."""

    result: Int
    size: Int


class LoadConstant(Record):
    """Puts a constant tensor into a register."""

    result: Value
    tensor: Constant


class Allocate(Record):
    """Makes a tensor with storage of its own."""

    result: Value
    dtype: torch.dtype
    device: torch.device
    layout: Layout


class AllocateOrReuse(Record):
    """Takes over the memory of an equally large tensor if nothing outside the plan can reach it, or else allocates."""

    result: Value
    donor: Value
    dtype: torch.dtype
    device: torch.device
    layout: Layout


class View(Record):
    """Makes a tensor that starts so many elements into another. It shares no version counter and no history."""

    result: Value
    base: Value
    offset: Int
    layout: Layout


class DrawSeed(Record):
    """Draws a tensor of two int32 from the device's generator, as the key of counter-based random numbers."""

    result: Value
    device: torch.device


class Launch(Record):
    """A call of a kernel or a template by all the threads of a region."""

    waits: bool  # for the launches before it
    function: Int
    arguments: tuple[Int, ...]
    label: str  # for the profiler


class Run(Record):
    """A parallel region. It runs serially if there is little work, and fails afterwards if the fault flag is set."""

    work: Int
    launches: tuple[Launch, ...]


class ForbidRetry(Record):
    """Makes any later failure a `FinalFailure`: inputs are about to change, and eager would change them again."""


class CopyInto(Record):
    """Writes a tensor into another, such as an input, as `copy_` does without gradients. Its version moves."""

    target: Value
    source: Value


class BumpVersions(Record):
    """Moves the version counters of tensors that kernels have written to."""

    tensors: tuple[Value, ...]


class Release(Record):
    """Drops references."""

    values: tuple[Value, ...]


class ReadFlag(Record):
    """Reads a Boolean from the CPU's memory, as 0 or 1."""

    result: Int
    address: Int


class Repeat(Record):
    """Runs a nested plan `count` times, or until a trip leaves 0 in `again`. `result` counts the finished trips.

    The nested steps may read the registers around them, `result` among them. Their own end with each trip, and so does
    the arena that they may reserve. A branch is a count of 0 or 1.
    """

    result: Int
    count: Int
    steps: tuple["Step", ...]
    again: Int


# Steps that need torch.


class Wrap(Record):
    """Makes a tensor over memory of the arena, to hand to a call."""

    result: Value
    address: Int
    dtype: torch.dtype
    layout: Layout


class CallTorch(Record):
    """Calls an operator, or a function that is made of some, without gradients."""

    result: Value
    function: Constant
    arguments: tuple[Operand, ...]
    keywords: tuple[str, ...] = ()  # the names of the last arguments


class LaunchTriton(Record):
    """Starts the variant of a `TritonKernel` that suits the arguments, on torch's current stream."""

    kernel: Constant
    arguments: tuple[Int, ...]  # addresses, and then sizes
    programs: tuple[Int, ...]  # for each of the kernel's blocks. With none, nothing is launched.
    largest_index: Int


class GetItem(Record):
    """Takes one of a call's several results."""

    result: Value
    sequence: Value
    position: int


class ReadSize(Record):
    """Reads a size that depends on data from a call's result."""

    result: Int
    tensor: Value
    dim: int


class Extent(Record):
    """The memory that a tensor spans."""

    tensor: Value
    bytes: Int


class Expect(Record):
    """Checks a tensor that was made elsewhere, and fails on another shape or dtype.

    The register gets a copy if the strides differ, or if the tensor lies in one of `apart_from`: some operators return
    their argument, or a view of it, though their schema promises a new tensor.
    """

    tensor: Value
    dtype: torch.dtype
    layout: Layout
    apart_from: tuple[Extent, ...] = ()


NativeStep: TypeAlias = (
    Compute
    | Assume
    | ReadNumber
    | ReadAddress
    | ReserveArena
    | LoadConstant
    | Allocate
    | AllocateOrReuse
    | View
    | DrawSeed
    | Run
    | ForbidRetry
    | CopyInto
    | BumpVersions
    | Release
    | ReadFlag
    | Repeat
)
TorchStep: TypeAlias = Wrap | CallTorch | LaunchTriton | GetItem | ReadSize | Expect
Step: TypeAlias = NativeStep | TorchStep
