"""Prints a loop nest as a Triton kernel.

The parallel loops become one flat axis, of which each program takes a block. The reduced loops become a second axis,
which each program walks in blocks.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from pycompile.errors import Unsupported
from pycompile.inductor.loops import Buffer, Lookup, Nest, Op, Store, digits, extent, points
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol

ELEMENTS_PER_PROGRAM = 1024

PRELUDE = """\
import triton
import triton.language as tl


@triton.jit
def floordiv(a, b):
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0)))


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def tanh(x):
    # The quotient loses digits near zero, where the series has converged.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 1e-2, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def as_bfloat16(x):
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))


@triton.jit
def valid(value, holds, instead, mask, fault):
    tl.store(fault + tl.zeros_like(mask.to(tl.int32)), 1, mask & ~holds)
    return tl.where(holds, value, instead)
"""
OPERATORS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in dict(add="+", sub="-", mul="*", div="/").items()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in dict(eq="==", ne="!=", lt="<", le="<=").items()},
    **{f"bitwise_{name}": f"{{0}} {sign} {{1}}" for name, sign in {"and": "&", "or": "|", "xor": "^"}.items()},
    **{name: f"tl.{name}({{0}})" for name in "abs exp exp2 log log2 sqrt erf sin cos floor ceil".split()},
    **{name: f"{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "tanh": "tanh({0})",
    "from_bits": "{0}.to(tl.float64, bitcast=True)",
    "neg": "{0} * -1",
    "bitwise_not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "bitwise_right_shift": "{0} >> tl.where(({1} < 0) | ({1} >= {bits}), {bits} - 1, {1})",
    "checked": "valid({0}, ({0} >= 0) & ({0} < {1}), 0, {mask}, fault)",
}
INTEGER_OPERATORS = {
    "quotient": "{0} // valid({1}, {1} != 0, 1, {mask}, fault)",
    "fmod": "{0} % valid({1}, {1} != 0, 1, {mask}, fault)",
}
BOOLEAN_OPERATORS = {"add": "{0} | {1}", "maximum": "{0} | {1}", "mul": "{0} & {1}", "minimum": "{0} & {1}"}
BOOLEAN_OPERATORS |= {"lt": "~{0} & {1}", "le": "~{0} | {1}"}
# How a reduction takes in a block, and how it finishes. `tl.max` skips NaNs, so those are summed back in.
KEEP_NAN = "tl.sum(tl.where({0} != {0}, {0}, 0), 1)"
REDUCTIONS = {
    "sum": ("{0} + {1}", "tl.sum({0}, 1)"),
    "amax": ("maximum({0}, {1})", f"tl.max({{0}}, 1) + {KEEP_NAN}"),
    "amin": ("minimum({0}, {1})", f"tl.min({{0}}, 1) + {KEEP_NAN}"),
}


class Printed(NamedTuple):
    source: str  # a module with a function `kernel(fault, *arguments)`
    arguments: list[Buffer | Symbol]
    programs: Size


def _type(dtype: torch.dtype, in_memory: bool = False) -> str:
    """16-bit floats are computed with as float32."""
    dtype = torch.float32 if dtype.is_floating_point and dtype.itemsize == 2 and not in_memory else dtype
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def print_nest(nest: Nest) -> Printed:
    return Printer(nest).printed()


class Printer:
    def __init__(self, nest: Nest) -> None:
        self.arguments: dict[Buffer | Symbol, str] = {}
        self.rows, self.columns = points(nest.parallel), points(nest.loops[len(nest.parallel) :])
        self.row, self.column = Symbol("x", limit=self.rows), Symbol("r", limit=self.columns)
        index = [
            *digits(self.row.expr, [extent(loop) for loop in nest.parallel]),
            *digits(self.column.expr, [extent(loop) for loop in nest.loops[len(nest.parallel) :]]),
        ]
        self.nest = nest.reindexed((), dict(zip(nest.loops, index, strict=True)))
        self.names = {op: f"v{number}" for number, op in enumerate(self.nest.ops())}

    def printed(self) -> Printed:
        [store] = self.nest.stores
        width = min(1 << (expr.hint(self.columns) - 1).bit_length(), ELEMENTS_PER_PROGRAM)
        height = ELEMENTS_PER_PROGRAM // width
        inner = [op for op in self.names if self.column in op.symbols]
        lines = [
            f"x = tl.program_id(0).to(tl.int64) * {height} + tl.arange(0, {height})[:, None]",
            f"rows = x < {self.size(self.rows)}",
            *[self.definition(op, "rows") for op in self.names if op not in inner],
        ]
        value = self.names[store.value]
        if store.reduction:
            lines, value = lines + self.reduction(store, inner, height, width), "result"
        pointer = f"{self.name(store.buffer)} + ({self.size(store.address)}) + 0 * x"
        write = "tl.atomic_add" if store.accumulates else "tl.store"
        lines.append(f"{write}({pointer}, {value}.to({_type(store.value.dtype, in_memory=True)}), rows)")
        header = f"@triton.jit\ndef kernel({', '.join(['fault', *self.arguments.values()])}):"
        source = "\n\n".join([PRELUDE, "\n    ".join([header, *lines])]) + "\n"
        return Printed(source, list(self.arguments), expr.ceildiv(self.rows, height))

    def reduction(self, store: Store, inner: list[Op], height: int, width: int) -> list[str]:
        if store.reduction not in REDUCTIONS:
            raise Unsupported(f"there is no Triton code for the reduction {store.reduction}")
        (step, finish), dtype = REDUCTIONS[store.reduction], store.value.dtype
        wide = dtype if dtype.is_floating_point else torch.int64
        limit = math.inf if dtype.is_floating_point else 2**63 - 1
        start = {"sum": 0, "amax": -limit if dtype.is_floating_point else -limit - 1, "amin": limit}[store.reduction]
        body = [
            f"r = first + tl.arange(0, {width})[None, :].to(tl.int64)",
            f"inside = rows & (r < {self.size(self.columns)})",
            *[self.definition(op, "inside") for op in inner],
            f"total = tl.where(inside, {step.format('total', f'{self.names[store.value]}.to({_type(wide)})')}, total)",
        ]
        return [
            f"total = tl.full([{height}, {width}], {_literal(start)}, {_type(wide)})",
            f"for first in range(0, {self.size(self.columns)}, {width}):",
            *[f"    {line}" for line in body],
            f"result = ({finish.format('total')})[:, None]",
        ]

    def name(self, thing: Buffer | Symbol) -> str:
        if thing in (self.row, self.column):
            return str(thing)
        return self.arguments.setdefault(
            thing, f"{'size' if isinstance(thing, Symbol) else 'data'}{len(self.arguments)}"
        )

    def size(self, size: Size) -> str:
        def show(atom: Atom) -> str:
            if isinstance(atom, Lookup):
                return self.names[atom.value]
            if isinstance(atom, Symbol):
                return self.name(atom)
            assert isinstance(atom, Apply)
            a, b = f"({self.size(atom.left)})", f"({self.size(atom.right)})"
            if atom.function in ("min", "max"):
                return f"tl.{atom.function}imum({a}, {b})"
            if expr.bounds(atom.left)[0] >= 0:
                return f"({a} {'%' if atom.function == 'mod' else '//'} {b})"
            return f"({a} - floordiv({a}, {b}) * {b})" if atom.function == "mod" else f"floordiv({a}, {b})"

        return expr.render(size, show)

    def definition(self, op: Op, mask: str) -> str:
        return f"{self.names[op]} = {self.value(op, mask)}"

    def value(self, op: Op, mask: str) -> str:
        kind, everywhere = _type(op.dtype), f"tl.zeros_like({mask}.to(tl.int64))"
        if op.name == "constant":
            return f"tl.full([1, 1], {_literal(op.args[0])}, {kind})"
        if op.name == "index":
            return f"({self.size(op.args[0])} + {everywhere}).to({kind})"
        if op.name == "load":
            return f"tl.load({self.name(op.args[0])} + ({self.size(op.args[1])}) + {everywhere}, {mask}, 0).to({kind})"
        operands, source = [self.names[arg] for arg in op.args], op.args[-1].dtype
        if op.name == "convert":
            code = f"({operands[0]} != 0)" if op.dtype == torch.bool else f"{operands[0]}.to({kind})"
        else:
            special = (
                BOOLEAN_OPERATORS if source == torch.bool else {} if source.is_floating_point else INTEGER_OPERATORS
            )
            template = special.get(op.name) or OPERATORS.get(op.name)
            if template is None:
                raise Unsupported(f"there is no Triton code for the primitive {op.name}")
            code = f"({template.format(*operands, mask=mask, bits=8 * source.itemsize)}).to({kind})"
        rounding = {torch.bfloat16: "as_bfloat16({})", torch.float16: "{}.to(tl.float16).to(tl.float32)"}
        return rounding.get(op.dtype, "{}").format(code)
