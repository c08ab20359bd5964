"""The table of micro-kernels in `csrc/templates/microkernels`, as an instruction set's library exports it."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from pycompile.inductor.cpp.templates.structs import ELEMENT_TYPES, FLOAT32_ROW, ElementType, MicrokernelDescriptor
from pycompile.runtime.cpu.isa import Host

# How a word is read, by the annotation of its field.
_DECODERS: dict[str, Callable[[int], object]] = {
    "int": int,
    "ElementType": ElementType,
    "str": lambda address: ctypes.string_at(address).decode(),
}


@functools.cache
def _read_table(library: Path) -> tuple[MicrokernelDescriptor, ...]:
    descriptor_at = ctypes.CDLL(str(library)).microkernel_descriptor
    descriptor_at.argtypes = [ctypes.c_int64]
    descriptor_at.restype = ctypes.POINTER(ctypes.c_int64)
    fields = dataclasses.fields(MicrokernelDescriptor)
    describe: Callable[..., MicrokernelDescriptor] = MicrokernelDescriptor
    rows: list[MicrokernelDescriptor] = []
    while words := descriptor_at(len(rows)):
        rows.append(describe(**{field.name: _DECODERS[str(field.type)](words[at]) for at, field in enumerate(fields)}))
    return tuple(rows)


def table(isa: Host) -> tuple[MicrokernelDescriptor, ...]:
    """Every row of the instruction set, even one whose `cpu_feature` the processor lacks."""
    return _read_table(isa.templates)


def float32(isa: Host) -> MicrokernelDescriptor:
    """The micro-kernel that takes any operands that widen to float32."""
    return table(isa)[FLOAT32_ROW]


def find(
    isa: Host, a_type: ElementType, b_type: ElementType, accumulator_type: ElementType
) -> MicrokernelDescriptor | None:
    """The first row that has just these types and runs on the processor."""
    for row in table(isa):
        runs = not row.cpu_feature or row.cpu_feature in isa.features
        if runs and (row.a_type, row.b_type, row.accumulator_type) == (a_type, b_type, accumulator_type):
            return row
    return None


def for_floats(isa: Host, dtype: torch.dtype) -> MicrokernelDescriptor:
    """The micro-kernel for that floating-point dtype, or else float32's. Either takes operands in any layout."""
    return find(isa, ELEMENT_TYPES[dtype], ELEMENT_TYPES[dtype], ElementType.FLOAT32) or float32(isa)


def lanes(isa: Host) -> int:
    """How many accumulators a vector holds."""
    return isa.vector_bytes // 4
