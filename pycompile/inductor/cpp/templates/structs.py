"""The structs and limits that Python and the C++ templates share.

This file is their one source: `python tests/structs_header.py` writes `csrc/templates/structs.h` from it, comments
included. Every field takes 64 bits, so a struct is passed as a flat list of a launch's arguments.
"""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import field
from typing import TypeAlias

import torch

from pycompile.inductor.ir.loops import Address, Strided
from pycompile.prims.decompositions.products import VISIBILITY_BLOCK
from pycompile.records import Record
from pycompile.symbolic.expr import Size
from pycompile.symbolic.real import to_bits

WORKSPACE_FLOATS = 1 << 21  # of scratch memory for each thread
QUEUES = 8  # of tasks
MAX_CALLBACK_ARGUMENTS = 128
MAX_COLUMNS = 640  # of an operand, that are read at once
FLOAT32_ROW = 0  # of the table of micro-kernels
MAX_GEMV_ROWS = 4
MAX_STREAMED_ROWS = 12  # of a GEMM that runs as a GEMV. Beyond them, its packing pays.
MAX_GEMV_K = WORKSPACE_FLOATS // 8
MIN_GROUP = 32  # quantized elements that share a scale
MAX_QUANTIZED_K = 1 << 16  # so that no sum of products of int8 overflows
MAX_DEPTHWISE_TAPS = 1024
MAX_DIRECT_K = 1 << 17  # channels times taps
MAX_WINOGRAD_INPUTS = 512  # channels
MAX_WINOGRAD_OUTPUTS = 128  # channels in a task
WINOGRAD_WEIGHTS = 256 * 64  # in a plane of a task, if there is a choice
MAX_HEAD_WIDTH = 512
MAX_DECODING_QUERIES = 8  # beyond them, `decoding_attention` calls `attention`
MAX_DECODING_ROWS = 16  # queries in a task, of all its heads
MAX_DECODING_PARTS = 32  # tasks, if keys are split
DECODING_PADDING = 48  # floats, that the state of a query takes beyond the width of a head
FLEX_BLOCK = VISIBILITY_BLOCK  # queries and keys to a side of a block of the block mask

# Each of these is a C++ type of its own. 0 is the null pointer.
Pointer: TypeAlias = Address | int
FloatPointer: TypeAlias = Address | int
KernelPointer: TypeAlias = int
QueueCounters: TypeAlias = int


class ElementType(enum.IntEnum):
    """The type of an operand's elements or of an accumulator."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT32 = 4
    COMPUTED = 5  # float32 that a prologue computes
    INT4 = 6  # two to a byte, the first in the low half, each stored plus 8
    ROUNDED = 7  # float32 in memory, which is rounded to bfloat16 as it is read


ELEMENT_TYPES = {
    torch.float32: ElementType.FLOAT32,
    torch.bfloat16: ElementType.BFLOAT16,
    torch.float16: ElementType.FLOAT16,
    torch.int8: ElementType.INT8,
    torch.int32: ElementType.INT32,
}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # those that templates widen to float32 as they read


class Struct(Record):
    """A struct that C++ has too. A field with `init=False` is filled in later, when the plan is laid out."""


class MicrokernelDescriptor(Struct, kw_only=True):
    """The tile and the types of a micro-kernel, which multiplies mr rows of A by a packed panel of nr columns of B."""

    name: str  # for people to read
    mr: int
    nr: int
    kr: int  # elements along k that share a 32-bit word, which one instruction multiplies and sums
    a_type: ElementType
    b_type: ElementType
    accumulator_type: ElementType
    cpu_feature: str  # one that it needs beyond its instruction set's, or ""


class Job(Struct, kw_only=True):
    """What the arguments of every template begin with."""

    taken: QueueCounters = field(init=False, default=0)  # tasks taken from each queue
    workspaces: FloatPointer = field(init=False, default=0)


class Callback(Struct, kw_only=True):
    """A generated kernel that a template calls on one tile at a time.

    Its arguments follow it in memory: the address of the fault flag, room for a `TilePlace`, and then its own.
    """

    kernel: KernelPointer = 0
    argument_count: int = 0


class TilePlace(Struct, kw_only=True):
    """What a template tells a callback about a tile. Columns are counted in units."""

    tile: FloatPointer
    stride: Size
    first_row: Size
    row_step: Size
    rows: Size
    first_unit: Size
    units: Size


class Axis(Struct, kw_only=True):
    """One axis of an image under a convolution's window.

    Tap t of pixel p lies at p * step + t * dilation + origin. Outside `size` it reads zero.
    """

    pixels: Size = 1
    taps: Size = 1
    step: Size = 1
    dilation: Size = 1
    origin: Size = 0
    size: Size = 1
    stride: Size = 0  # in memory


class Operand(Struct, kw_only=True):
    """An operand of a GEMM, as the matrix that im2col would make of it.

    It has a row for each pixel, and a column for each (segment of channels, y tap, x tap, channel within the segment).
    A plain matrix has one pixel to an image, and one tap. Strides count elements.
    """

    data: Pointer
    type: ElementType
    k_in_rows: bool = False  # whether the product sums over its rows, and not its columns
    batch_stride: Size = 0
    image_stride: Size
    channel_stride: Size = 1
    segment: Size
    y: Axis = field(default_factory=Axis)
    x: Axis = field(default_factory=Axis)


class Stream(Struct, kw_only=True):
    """Memory that an epilogue goes through in the order of the accumulators, so that a template can prefetch it."""

    data: Pointer = 0  # null if there is none
    row_bytes: Size = 0
    element_bytes: int = 0


class Output(Struct, kw_only=True):
    """Where accumulators go: into a matrix, through an epilogue, or both.

    Pixel (image, y, x) is row `first_row + image * image_rows + y * y_rows + x * x_rows` of the matrix. This stands
    last among a template's arguments, because the epilogue's own follow it, and then the prologue's `Callback`.
    """

    first_row: Size = 0
    height: Size = 1
    width: Size = 2**62
    image_rows: Size = 0
    y_rows: Size = 0
    x_rows: Size = 1
    batch_rows: Size = 0
    batch_columns: Size = 0
    split_rows: Size = 0  # between the results of split-k
    columns: Size = field(init=False, default=0)
    matrix: FloatPointer = field(init=False, default=0)  # null if only the epilogue needs the accumulators
    unit: int = field(init=False, default=1)  # tiles begin and end at multiples of so many columns
    stored: Stream = field(init=False, default_factory=Stream)  # by the epilogue, or else the matrix
    loaded: Stream = field(init=False, default_factory=Stream)  # such as a residual
    epilogue: Callback = field(init=False, default_factory=Callback)


class Product(Job, kw_only=True):
    """A [m x k] times B [k x n], for each of `batches`."""

    m: Size
    n: Size
    k: Size
    batches: Size = 1
    split_k: int = 1  # k is cut into so many parts, each with a result of its own
    transposed: bool = False  # whether the output is the transpose of this product
    microkernel: int = FLOAT32_ROW  # its row in the table
    prepacked: bool = False  # whether B already lies in panels: [n / nr][k / kr][nr][kr]
    a: Operand
    b: Operand


class Gemm(Product, kw_only=True):
    """The arguments of `gemm`, `gemv` and `winograd`."""

    output: Output


class PerGroup(Struct, kw_only=True):
    """A number for each group of an operand's elements. Those of one row, or of one pixel, are contiguous."""

    data: Pointer = 0
    type: ElementType = ElementType.FLOAT32
    batch_stride: Size = 0
    image_stride: Size = 0
    y_stride: Size = 0
    x_stride: Size = 0


class Quantization(Struct, kw_only=True):
    """What an operand's integers mean: (integer - zero point) * scale. Either of the two may be null."""

    group_bits: int = 62  # a group has 2 ** group_bits neighbours along k, or what is left of a row
    scales: PerGroup = field(default_factory=PerGroup)
    zero_points: PerGroup = field(default_factory=PerGroup)


class QuantizedGemm(Product, kw_only=True):
    """The arguments of `quantized_gemm`. An operand of integers has a contiguous k, and all channels in one segment."""

    a_quantization: Quantization
    b_quantization: Quantization
    is_exact: bool = False  # whether the result is int32, for integers with no scales
    output: Output


class Depthwise(Job, kw_only=True):
    """The arguments of `depthwise` and `depthwise_weight_gradient`."""

    rows: Size
    channels: Size
    split_k: int = 1
    image: Operand
    other: Operand  # the weights with channels last, or else the result's gradient as a plain matrix
    output: Output


class StridedMatrix(Struct, kw_only=True):
    """An operand of `double_gemm`, with a row for each of m or n. Strides count elements."""

    data: Pointer
    batch_stride: Size
    stride: Size
    step: Size  # along k


class DoubleGemm(Job, kw_only=True):
    """The arguments of `double_gemm`. Its results follow each other in the output, by split and then by batch."""

    m: Size
    n: Size
    k: Size
    batches: Size
    split_k: int
    a: StridedMatrix
    b: StridedMatrix
    output: Output


class DirectAxis(Struct, kw_only=True):
    """One axis of a direct convolution.

    Tap t of pixel p reads position p * step + t * dilation of the image. Those that are `step` apart lie `stride`
    apart in memory, and make up a phase. Along x that stride is 1.
    """

    pixels: Size = 1
    taps: Size = 1
    step: Size = 1
    dilation: Size = 1
    stride: Size = 0
    phase_stride: Size = 0
    result_stride: Size = 0


class DirectConvolution(Job, kw_only=True):
    """The arguments of `direct_convolution`, and of `direct_weight_gradient`, which writes the weights."""

    is_double: bool  # or else all is float32
    images: Size
    groups: Size
    inputs: Size  # channels of a group
    outputs: Size
    split_k: int = 1  # a gradient is summed in so many parts, each with a result of its own
    image: Pointer  # it is padded
    image_stride: Size
    channel_stride: Size
    weights: Pointer  # contiguous
    result: Pointer  # or its gradient
    result_image_stride: Size
    result_channel_stride: Size
    z: DirectAxis
    y: DirectAxis
    x: DirectAxis


class Heads(Struct, kw_only=True):
    """A tensor of attention: [batch, head, position, feature], with contiguous features. Null if it is absent."""

    data: Pointer = 0
    type: ElementType = ElementType.FLOAT32
    batch_stride: Size = 0
    head_stride: Size = 0
    stride: Size = 0


class Attention(Job, kw_only=True):
    """The arguments of `attention` and `attention_backward`."""

    batches: Size
    heads: Size
    key_heads: Size
    queries: Size
    keys: Size
    width: Size
    microkernel: int = FLOAT32_ROW  # its row in the table: this one, or that of the bfloat16 dot product
    causal: bool = False
    scale: float
    query: Heads
    key: Heads
    value: Heads
    mask: Heads = field(default_factory=Heads)  # its features are the keys
    result: Heads
    log_sums: Heads
    result_gradient: Heads = field(default_factory=Heads)
    query_gradient: Heads = field(default_factory=Heads)
    key_gradient: Heads = field(default_factory=Heads)
    value_gradient: Heads = field(default_factory=Heads)


class DecodingAttention(Attention, kw_only=True):
    """The arguments of `decoding_attention`."""

    parts: FloatPointer  # the states of the queries, for each task with a part of the keys
    finished: int = 0  # tasks


class FlexAttention(Attention, kw_only=True):
    """The arguments of `flex_attention`."""

    visible: Heads  # the block mask: a byte for each block, which says whether any of its scores is unmasked
    to_scores: Callback = field(init=False, default_factory=Callback)  # turns products into scores, masked ones too


def address_of(view: Strided, offset: Size = 0) -> Address:
    return Address(view.buffer, view.meta.offset + offset)


def type_of(view: Strided) -> ElementType:
    return ELEMENT_TYPES[view.meta.dtype]


def flattened(struct: Struct) -> tuple[Size | Address, ...]:
    """A launch's own arguments: the struct's words in C++'s order, without those that the plan fills in."""
    assert dataclasses.is_dataclass(struct)
    words: list[Size | Address] = []
    for member in dataclasses.fields(struct):
        if not member.init:
            continue
        value = getattr(struct, member.name)
        if isinstance(value, Struct):
            words += flattened(value)
        elif member.type == "float":
            words.append(to_bits(value))
        else:
            words.append(int(value) if isinstance(value, int) else value)  # no booleans and no enums
    return tuple(words)
