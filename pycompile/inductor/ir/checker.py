"""What a valid program of loops is."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch

from pycompile.graph import TensorMeta
from pycompile.graph.assumptions import symbols_in
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.expressions import Dot, Elementwise, Load, Op
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import (
    TILE_PLACE,
    TILES,
    Call,
    GridLaunch,
    Kernel,
    Nest,
    Replica,
    Step,
    Store,
    Strided,
    Template,
    extent,
)
from pycompile.prims import ops
from pycompile.prims.core import Declined, Prim
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Symbol

# Whether the compiler checks its program after each pass. That walks every expression again, so only tests set it.
ENABLED = False


class InvalidProgram(Exception):
    """A pass has made a program that breaks the rules of `check_program`."""


def check_program(program: Program, steps: Sequence[Nest | Step] | None = None) -> None:
    """Every buffer is written before it is read, every index is bound by a loop or an input, and dtypes agree.

    `steps` stand in for the program's own after fusion. Without them, its outputs must be written too.
    """
    checker = _Checker(program)
    for position, step in enumerate(program.steps if steps is None else steps):
        checker.where = f"step {position}"
        checker.step(step)
    if steps is None:
        checker.where = "the result"
        checker.read(output.buffer for output in program.outputs if isinstance(output, Strided))


@functools.cache
def _result_dtype(prim: Prim, dtypes: tuple[torch.dtype, ...]) -> torch.dtype | None:
    """What the primitive's own rule gives for these operands, or None if it refuses them."""
    try:
        return prim.infer(*[TensorMeta((), dtype, torch.device("cpu"), ()) for dtype in dtypes]).dtype
    except Declined:
        return None


class _Checker:
    """The buffers that are written and the sizes that are known, up to some step."""

    def __init__(self, program: Program) -> None:
        self.where = ""
        self.written = {x for x in program.inputs if isinstance(x, Buffer)}
        metas = [x.meta if isinstance(x, Buffer) else x for x in program.inputs]
        self.sizes = {symbol for symbol, _, _ in symbols_in(metas)}

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise InvalidProgram(f"{self.where} {problem}")

    def read(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            has_contents = buffer in self.written or buffer.kind is BufferKind.CONSTANT or 0 in buffer.meta.shape
            self.require(has_contents, f"reads a {buffer.kind} buffer that nothing has written")

    def use(self, symbols: Iterable[Symbol], bound: Sequence[Symbol]) -> None:
        for symbol in symbols:
            self.require(symbol in bound or symbol in self.sizes, f"uses {symbol}, which no loop or input binds")

    def step(self, step: Nest | Step) -> None:
        match step:
            case Nest():
                self.nest(step, ())
            case Kernel():
                self.kernel(step, ())
            case Template():
                self.template(step)
            case Call():
                self.call(step)
            case GridLaunch():
                self.read(step.reads())
                self.written.update(step.writes())
            case Replica():
                self.written.update(step.writes())
                self.read(step.reads())
                self.written.difference_update(step.scratch)

    def call(self, call: Call) -> None:
        self.read(call.operands)
        self.written.update(call.outputs)
        self.sizes.update(symbol for symbol, _, _ in call.revealed())

    def template(self, template: Template) -> None:
        self.written.update(TILES.values())
        for kernel in template.kernels():
            self.kernel(kernel, TILE_PLACE)
        self.read(template.reads())
        self.written.difference_update(TILES.values())
        self.written.update(template.writes())

    def kernel(self, kernel: Kernel, outer: Sequence[Symbol]) -> None:
        loops = {kernel.row, *[loop for nest in kernel.nests for loop in nest.parallel]}
        self.require(kernel.shared is None or kernel.shared in loops, "shares out a loop that is not a parallel one")
        for nest in kernel.nests:
            self.written.update(nest.writes())  # a scan reads its own earlier results
            self.nest(nest, (*outer, kernel.row) if kernel.row else outer)
        self.written.difference_update(kernel.scratch)

    def nest(self, nest: Nest, outer: Sequence[Symbol]) -> None:
        self.require(len(set(nest.loops)) == len(nest.loops), "has two loops with one index")
        self.require(0 <= nest.reduced <= len(nest.loops), "reduces more loops than it has")
        self.require(nest.vector is None or 0 <= nest.vector < len(nest.loops), "vectorizes a loop that it lacks")
        for depth, loop in enumerate(nest.loops):
            self.use(expr.symbols(extent(loop)), (*outer, *nest.loops[:depth]))
        bound = [*outer, *nest.loops]
        for op in nest.ops():
            self.op(op)
            if isinstance(op, Dot):
                bound += filter(None, (op.left_depth, op.right_depth, op.tap))
        for store in nest.stores:
            self.use(store.value.symbols, bound)
            self.store(store, nest, outer)
        self.written.update(nest.writes())

    def store(self, store: Store, nest: Nest, outer: Sequence[Symbol]) -> None:
        value, buffer = store.value.dtype, store.buffer.meta.dtype
        self.require(value == buffer, f"stores {value} into a buffer of {buffer}")
        self.require(store.reduction is None or nest.reduced > 0, "has a reduction but no reduced loop")
        self.use(expr.symbols(store.address), (*outer, *(nest.parallel if store.reduction else nest.loops)))

    def op(self, op: Op) -> None:
        if isinstance(op, Load):
            self.read([op.buffer])
            self.require(op.dtype == op.buffer.meta.dtype, f"loads {op.dtype} from a buffer of {op.buffer.meta.dtype}")
        elif isinstance(op, Elementwise) and op.prim is not ops.convert:
            dtypes = tuple(operand.dtype for operand in op.inputs)
            self.require(_result_dtype(op.prim, dtypes) == op.dtype, f"takes {op.name} of {dtypes} to be {op.dtype}")
