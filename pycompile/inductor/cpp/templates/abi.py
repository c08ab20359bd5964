"""The arguments of templates, field by field as `csrc/templates` declares and explains them, and their limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pycompile.graph import TensorMeta, leaves
from pycompile.inductor.ir.loops import Address, Strided
from pycompile.runtime.cpu.isa import host
from pycompile.symbolic.expr import Size

Choices = dict[str, Callable[[], Any]]  # of computing something, by name, the most promising first

ELEMENT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
COMPUTED = 3  # the type of an operand that a prologue computes
WORKSPACE_FLOATS, QUEUES = 1 << 21, 8
MAX_COLUMNS, MAX_CALLBACK_ARGUMENTS = 640, 128


def lanes() -> int:
    return host().vector_bytes // 4


def panel_width() -> int:
    return lanes() * (4 if lanes() == 16 else 2)


def is_library_faster(dtype: torch.dtype, ways: Choices) -> bool:
    """It is where it uses instructions that these templates do not, unless memory sets the speed anyway."""
    if "gemv" in ways or "depthwise" in ways:
        return False
    if dtype == torch.bfloat16 and host().has_bf16_dot:
        return host().has_amx or not any("bf16 dot" in name for name in ways)
    return host().vector_bytes < 32


def is_channels_last_safe(meta: TensorMeta) -> bool:
    """Whether the library may be given channels last, which is faster, where eager gives it another layout.

    oneDNN has other kernels for each layout, dtype and instruction set. Some of those for 16-bit floats crash or give
    garbage on narrow, strided images, so only what tests/inductor/test_library_layouts.py has swept is trusted.
    """
    return meta.device.type != "cpu" or (meta.dtype == torch.float32 and host().vector_bytes >= 32)


def prefers_channels_last(meta: TensorMeta) -> bool:
    """Whether most convolutions of such a tensor want channels last, be they templates or library calls."""
    return is_channels_last_safe(meta) or (meta.dtype in ELEMENT_TYPES and not is_library_faster(meta.dtype, {}))


class Axis(NamedTuple):
    pixels: Size = 1
    taps: Size = 1
    step: Size = 1
    dilation: Size = 1
    origin: Size = 0
    size: Size = 1
    stride: Size = 0


class Operand(NamedTuple):
    data: Address
    type: int
    k_in_rows: bool
    batch_stride: Size
    image_stride: Size
    channel_stride: Size
    segment: Size
    y: Axis = Axis()
    x: Axis = Axis()

    @property
    def is_plain(self) -> bool:
        return self.y == self.x == Axis()


class Output(NamedTuple):
    """The planner adds the fields that concern the epilogue and the prologue."""

    first_row: Size = 0
    height: Size = 1
    width: Size = 2**62
    image_rows: Size = 0
    y_rows: Size = 0
    x_rows: Size = 1
    batch_rows: Size = 0
    batch_columns: Size = 0
    split_rows: Size = 0


class Gemm(NamedTuple):
    m: Size
    n: Size
    k: Size
    batches: Size
    split_k: int
    transposed: bool
    bf16_dot: bool
    packed: bool
    a: Operand
    b: Operand
    output: Output


def located(view: Strided, offset: Size = 0) -> tuple[Address, int]:
    """The first two fields of an operand."""
    return Address(view.buffer, view.meta.offset + offset), ELEMENT_TYPES[view.meta.dtype]


def flattened(*arguments: Any) -> tuple[Size | Address, ...]:
    return tuple(int(x) if isinstance(x, bool) else x for x in leaves(arguments))
