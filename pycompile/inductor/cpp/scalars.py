"""C++ for types, numbers and elementwise operations, in the terms of `prelude.h`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from pycompile.inductor.ir.expressions import Constant, Elementwise, Op, inputs_of
from pycompile.prims import ops
from pycompile.prims.core import INTEGERS, Prim
from pycompile.symbolic.expr import Symbol

# For each dtype, its type in memory and its type in a lane.
TYPES = {
    torch.bool: ("boolean", "int"),
    torch.uint8: ("u8", "int"),
    torch.int8: ("i8", "int"),
    torch.int16: ("short", "int"),
    torch.int32: ("int", "int"),
    torch.int64: ("i64", "i64"),
    torch.float16: ("float16", "float"),
    torch.bfloat16: ("bfloat16", "float"),
    torch.float32: ("float", "float"),
    torch.float64: ("double", "double"),
    torch.complex64: ("Complex<float>", "Complex<float>"),
    torch.complex128: ("Complex<double>", "Complex<double>"),
}
COMPARISONS = {ops.eq: "==", ops.ne: "!=", ops.lt: "<", ops.le: "<="}
OPERATORS = {
    ops.add: "{0} + {1}",
    ops.sub: "{0} - {1}",
    ops.mul: "{0} * {1}",
    ops.div: "{0} / {1}",
    ops.neg: "-{0}",
    ops.real: "{0}.real",
    ops.imag: "{0}.imag",
    **{prim: f"cast<int>({{0}} {sign} {{1}})" for prim, sign in COMPARISONS.items()},
    ops.bitwise_and: "{0} & {1}",
    ops.bitwise_or: "{0} | {1}",
    ops.bitwise_xor: "{0} ^ {1}",
    ops.bitwise_not: "~{0}",
    ops.bitwise_left_shift: "shift_left<{bits}>({0}, {1})",
    ops.bitwise_right_shift: "shift_right<{bits}>({0}, {1})",
    ops.bounds_check: "bounds_check({0}, {1}, {count}, fault)",
    ops.quotient: "quotient({0}, {1}, {count}, fault)",
}
INTEGER_OPERATORS = {ops.fmod: "integer_remainder({0}, {1}, {count}, fault)"}
BOOLEAN_OPERATORS = {
    ops.add: "{0} | {1}",
    ops.maximum: "{0} | {1}",
    ops.mul: "{0} & {1}",
    ops.minimum: "{0} & {1}",
    ops.lt: "~{0} & {1}",
    ops.le: "~{0} | {1}",
}
OPERATORS_BY_DTYPE = {torch.bool: BOOLEAN_OPERATORS, **dict.fromkeys(INTEGERS, INTEGER_OPERATORS)}
LOGIC = (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not)
WIDE_FLOATS = (torch.float32, torch.float64)
BEFORE_STORE = {torch.float16: "{}", torch.bfloat16: "round_upper_half({})"}
WITH_CONSTANT_BOUND = {ops.maximum: "at_least({0}, {1})", ops.minimum: "at_most({0}, {1})"}


def lane_type(dtype: torch.dtype) -> str:
    return TYPES[dtype][1]


def literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "-1" if value else "0"
    if not dtype.is_floating_point:
        return f"{value}" if abs(value) < 2**31 else f"i64({value % 2**64}ull)"
    if math.isfinite(value):
        return repr(float(value))
    return '__builtin_nan("")' if math.isnan(value) else "-__builtin_inf()" if value < 0 else "__builtin_inf()"


def identity(prim: Prim, dtype: torch.dtype, lanes: int) -> str:
    """The vector that a reduction or a scan starts from."""
    return f"splat<{lane_type(dtype)}, {lanes}>({literal(ops.identity_of(prim, dtype), dtype)})"


def narrowed(code: str, dtype: torch.dtype) -> str:
    return f"narrowed<{TYPES[dtype][0]}>({code})" if dtype != torch.bool and dtype.itemsize < 4 else code


def _converted(code: str, source: torch.dtype, target: torch.dtype) -> str:
    if target == torch.bool:
        return f"cast<int>({code} != 0)"
    code = f"-{code}" if source == torch.bool else code
    return narrowed(code if lane_type(source) == lane_type(target) else f"cast<{lane_type(target)}>({code})", target)


def _fits_bfloat16(op: Op) -> bool:
    """Whether a float32 is known to need no rounding, as the ReLU of a widened bfloat16 does not."""
    if isinstance(op, Constant):
        return abs(op.value) <= 256 and op.value == int(op.value)
    if sources := inputs_of(op, ops.convert):
        return sources[0].dtype == torch.bfloat16
    if isinstance(op, Elementwise) and op.prim in (ops.maximum, ops.minimum, ops.where):
        return all(map(_fits_bfloat16, op.inputs[-2:]))
    return False


def to_be_stored(op: Op, name: Callable[[Op], str]) -> str:
    """Code for a value that is only stored. A conversion to a 16-bit float leaves out what the store does anyway."""
    sources = inputs_of(op, ops.convert)
    if op.dtype not in BEFORE_STORE or not sources or sources[0].dtype not in WIDE_FLOATS or _fits_bfloat16(sources[0]):
        return name(op)
    return BEFORE_STORE[op.dtype].format(f"cast<float>({name(sources[0])})")


def from_bits(code: str) -> str:
    return f"(V<double, 1>){code}"


def combine(prim: Prim, dtype: torch.dtype, operands: Sequence[str], count: str = "") -> str:
    """A primitive of operands of that dtype. One that is in no table is a function of the prelude."""
    special = OPERATORS_BY_DTYPE.get(dtype, {})
    template = special.get(prim) or OPERATORS.get(prim)
    if template is None:
        return f"{prim.name}({', '.join(operands)})"
    return template.format(*operands, count=count, bits=8 * dtype.itemsize)


def operation(op: Elementwise, operands: Sequence[str], count: str) -> str:
    """The code of an expression, given that of its operands and the number of lanes in use."""
    last = op.inputs[-1]
    if op.prim is ops.convert:
        is_exact = (last.dtype, op.dtype) == (torch.float32, torch.bfloat16) and _fits_bfloat16(last)
        return operands[0] if is_exact else _converted(operands[0], last.dtype, op.dtype)
    has_constant_bound = isinstance(last, Constant) and not math.isnan(last.value)
    if op.prim in WITH_CONSTANT_BOUND and op.dtype != torch.bool and has_constant_bound:
        return WITH_CONSTANT_BOUND[op.prim].format(*operands)
    code = combine(op.prim, last.dtype, operands, count)
    return code if op.prim.keeps_range else narrowed(code, op.dtype)


def _wide_mask(op: Op, name: Callable[[Op], str], loop: Symbol, depth: int = 2) -> str | None:
    """A boolean with 64 bits to a lane, if it comes from comparing such numbers by at most `depth` logical steps."""
    if not isinstance(op, Elementwise) or loop not in op.symbols:
        return None
    if op.prim in COMPARISONS and op.inputs[0].dtype.itemsize == 8:
        return f"({name(op.inputs[0])} {COMPARISONS[op.prim]} {name(op.inputs[1])})"
    masks = [_wide_mask(x, name, loop, depth - 1) for x in op.inputs] if op.prim in LOGIC and depth else [None]
    return f"({OPERATORS[op.prim].format(*masks)})" if all(masks) else None


def by_wide_mask(op: Elementwise, name: Callable[[Op], str], loop: Symbol) -> str | None:
    """Code for a choice among 64-bit lanes that spares narrowing its mask and widening it again, if there is any.

    `name` gives that of an operand's vector, whose lanes run along `loop`.
    """
    is_choice = op.prim in (ops.where, ops.convert) and op.inputs[0].dtype == torch.bool and op.dtype.itemsize == 8
    if not is_choice or not (mask := _wide_mask(op.inputs[0], name, loop)):
        return None
    if op.prim is ops.where:
        return f"{mask} ? {name(op.inputs[1])} : {name(op.inputs[2])}"
    return f"indicator<{lane_type(op.dtype)}>({mask})"
