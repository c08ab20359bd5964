"""What matrix products and convolutions share as GEMMs: which operand is packed, the micro-kernel, and split-k."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from pycompile.graph import Node, TensorMeta
from pycompile.inductor.cpp.templates import microkernels
from pycompile.inductor.cpp.templates.choices import Choices, TemplateChoice
from pycompile.inductor.cpp.templates.structs import (
    Axis,
    Gemm,
    MicrokernelDescriptor,
    Operand,
    Product,
    flattened,
)
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, BufferKind, Index
from pycompile.inductor.ir.expressions import Load, Op, inputs_of
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Address, Kernel, Template, digits
from pycompile.inductor.lowering.context import Lowering, Pinned
from pycompile.inductor.lowering.rules import reduce
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, hint

MAX_SPLIT_K = 8
TRANSPOSING_COST = 0.45  # cycles for each element of the result
BLOCK_COLUMNS = 160  # about how many are packed at a time

AnyProduct = TypeVar("AnyProduct", bound=Product)


class Access(enum.Enum):
    """How an operand lies in memory, which sets the cost of reading it."""

    K_CONTIGUOUS = enum.auto()
    K_STRIDED = enum.auto()
    IM2COL = enum.auto()
    FILTERS = enum.auto()  # a convolution's weights, of several taps
    PREPACKED = enum.auto()
    ROUNDED = enum.auto()  # float32 with a contiguous k, for a product in bfloat16
    STAGED = enum.auto()  # integers, which are always copied to be read


class Cost(NamedTuple):
    """Cycles for each element of an operand."""

    as_a: float  # when it is read in strips
    as_b: float  # when it is packed


COSTS = {
    Access.K_CONTIGUOUS: Cost(as_a=0.02, as_b=0.7),
    Access.K_STRIDED: Cost(as_a=0.5, as_b=0.45),
    Access.IM2COL: Cost(as_a=0.2, as_b=0.8),
    Access.FILTERS: Cost(as_a=1.0, as_b=1.5),
    Access.PREPACKED: Cost(as_a=9, as_b=0.1),
    Access.ROUNDED: Cost(as_a=0.3, as_b=0.8),
    Access.STAGED: Cost(as_a=0.3, as_b=1.0),
}
MOVED_IN_WORDS = (Access.K_CONTIGUOUS, Access.IM2COL, Access.PREPACKED)  # the others go element by element


class Outline(NamedTuple):
    """What the cost model knows of a GEMM."""

    m: Size
    n: Size
    k: Size
    a: Access
    b: Access
    kr: int = 1  # as the micro-kernel has it

    def _cost(self, access: Access) -> Cost:
        return Cost(*[cycles / (self.kr if access in MOVED_IN_WORDS else 1) for cycles in COSTS[access]])

    def cycles(self, isa: Host, transposed: bool) -> float:
        """A rough time, to choose between a product and its transpose."""
        m, n, k = map(hint, (self.n, self.m, self.k) if transposed else (self.m, self.n, self.k))
        a, b = (self.b, self.a) if transposed else (self.a, self.b)
        vectors = max(math.ceil(n / microkernels.lanes(isa)), 1.4)  # a lone one waits for its own accumulators
        moving = m * math.ceil(n / BLOCK_COLUMNS) * self._cost(a).as_a + n * self._cost(b).as_b
        transposing = m * n * TRANSPOSING_COST if transposed else 0
        return k * (m * vectors / 2 / self.kr + moving) + transposing


def both_orientations(isa: Host, name: str, outline: Outline, build: Callable[[bool], Lazy]) -> Choices:
    """The product and its transpose, the cheaper first. `build` takes whether to compute the transpose."""
    return {
        f"{name}, transposed" if transposed else name: TemplateChoice(functools.partial(build, transposed))
        for transposed in sorted((False, True), key=functools.partial(outline.cycles, isa))
    }


def oriented(problem: AnyProduct, transposed: bool) -> AnyProduct:
    if not transposed:
        return problem
    return replace(problem, m=problem.n, n=problem.m, a=problem.b, b=problem.a, transposed=True)


def with_microkernel(isa: Host, problem: Gemm, microkernel: MicrokernelDescriptor) -> Gemm:
    return replace(problem, microkernel=microkernels.table(isa).index(microkernel))


def before_rounding(ctx: Lowering, node: Node, value: Lazy) -> Lazy | None:
    """The float32 input of which `value` is the bfloat16 copy, as autocast makes of weights.

    A template rounds that as it reads it, which saves a pass over memory. Frozen weights are rounded once instead.
    """
    if value.meta.dtype != torch.bfloat16 or node in ctx.frozen:
        return None
    if [x.dtype for x in inputs_of(value.any_element(), ops.convert)] != [torch.float32]:
        return None
    source = Lazy(value.meta._replace(dtype=torch.float32), lambda index: inputs_of(value.at(index), ops.convert)[0])
    view = source.in_memory()
    return Pinned(view) if view and view.buffer.kind is BufferKind.INPUT else None


def split_k_factor(m: Size, n: Size, k: Size, batches: Size) -> int:
    """Into how many parts to cut k. With a small result, each thread would otherwise read both operands whole."""
    return max(1, min(hint(k) // (4 * max(hint(m), hint(n), 128)), MAX_SPLIT_K // hint(batches)))


def template(
    isa: Host, function: str, problems: Sequence[Gemm], acc: Buffer, columns: Size, prologue: Kernel | None = None
) -> Template:
    """The step that launches `function` for each problem. Together they fill `acc`, a matrix of so many columns."""
    kr = microkernels.table(isa)[problems[0].microkernel].kr
    work = expr.total(x.batches * (x.m + 8) * (x.n + 8) * (x.k // kr + 8) for x in problems)
    batch_columns = problems[0].m if problems[0].transposed else problems[0].n
    launches = tuple(map(flattened, problems))
    return Template(function, launches, (acc,), work, columns=(columns, batch_columns), prologue=prologue)


def sum_splits(ctx: Lowering, node: Node, acc: Buffer) -> Lazy:
    """The sum of the results of split-k, which the first dimension of `acc` holds."""
    return reduce(ctx, node, ops.sum, Lazy.of(acc), [0])


def with_prepacked_b(ctx: Lowering, problem: Gemm) -> Gemm:
    """The GEMM with B in its micro-kernel's panels. Frozen weights are then packed only once."""
    b = problem.b
    start = b.data
    assert isinstance(start, Address)
    microkernel = microkernels.table(ctx.target_for(start.buffer.meta).isa)[problem.microkernel]
    nr, kr = microkernel.nr, microkernel.kr
    dtype = start.buffer.meta.dtype if kr > 1 else torch.float32
    shape = (problem.batches, expr.ceildiv(problem.n, nr), expr.ceildiv(problem.k, kr), nr, kr)
    if 0 in shape:
        return problem

    def element(index: Index) -> Op:
        batch, panel, word, lane, within = index
        place = word * kr + within
        k = expr.minimum(place, problem.k - 1)
        n = expr.minimum(panel * nr + lane, problem.n - 1)
        row, column = (k, n) if b.k_in_rows else (n, k)
        address = start.offset + batch * b.batch_stride + row * b.image_stride
        if b.y == b.x == Axis():
            address += column * b.channel_stride
        else:
            taps = (b.y.taps, b.x.taps, b.segment)
            segment, u, v, channel = digits(column, (problem.k // expr.product(taps), *taps))
            address += (segment * b.segment + channel) * b.channel_stride
            address += (u * b.y.dilation + b.y.origin) * b.y.stride + (v * b.x.dilation + b.x.origin) * b.x.stride
        value = simplify.apply(ops.convert, dtype, Load.of(start.buffer, address))
        is_inside = simplify.apply(ops.lt, torch.bool, simplify.index(place), simplify.index(problem.k))
        return simplify.apply(ops.where, dtype, is_inside, value, simplify.constant(0, dtype))

    meta = TensorMeta((), dtype, start.buffer.meta.device, ()).like(shape)
    panels = Operand(
        data=Address(ctx.program.store(Lazy(meta, element), meta.strides)),
        type=microkernel.b_type,
        k_in_rows=True,
        batch_stride=meta.strides[0],
        image_stride=nr,
        segment=nr,
    )
    return replace(problem, b=panels, prepacked=True)
