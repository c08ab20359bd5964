"""Triton for types, numbers and elementwise operations, in the terms of `prelude.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from pycompile.inductor.ir.expressions import Elementwise
from pycompile.prims import ops
from pycompile.prims.core import compute_dtype

OUT_OF_RANGE = "({1} < 0) | ({1} >= {bits})"
OPERATORS = {
    ops.add: "{0} + {1}",
    ops.sub: "{0} - {1}",
    ops.mul: "{0} * {1}",
    ops.div: "{0} / {1}",
    ops.approximate_div: "{0} / {1}",
    ops.squared_deviation: "({0} - {1}) * ({0} - {1})",
    ops.eq: "{0} == {1}",
    ops.ne: "{0} != {1}",
    ops.lt: "{0} < {1}",
    ops.le: "{0} <= {1}",
    ops.bitwise_and: "{0} & {1}",
    ops.bitwise_or: "{0} | {1}",
    ops.bitwise_xor: "{0} ^ {1}",
    ops.abs: "tl.abs({0})",
    ops.sqrt: "tl.sqrt({0})",
    ops.floor: "tl.floor({0})",
    ops.ceil: "tl.ceil({0})",
    ops.maximum: "maximum({0}, {1})",
    ops.minimum: "minimum({0}, {1})",
    ops.round: "library.rint({0})",
    ops.neg: "{0} * -1",  # Triton's minus subtracts from zero, which loses the sign of a zero
    ops.where: "tl.where({0}, {1}, {2})",
}
PAIRS = {ops.complex: "({0}, {1})", ops.real: "{0}[0]", ops.imag: "{0}[1]"}  # a complex number is a tuple
INTEGER_OPERATORS = {
    ops.neg: "0 - {0}",
    ops.bitwise_not: "0 - {0} - 1",  # the interpreter cannot invert unsigned numbers
    ops.bitwise_left_shift: f"tl.where({OUT_OF_RANGE}, 0, {{0}} << {{1}})",
    ops.bitwise_right_shift: f"tl.where({OUT_OF_RANGE}, 0 - ({{0}} < 0).to({{0}}.dtype), {{0}} >> {{1}})",
    ops.quotient: "{0} // divisor({1}, {mask}, fault)",
    ops.fmod: "{0} % divisor({1}, {mask}, fault)",
    ops.bounds_check: "bounds_check({0}, {1}, {mask}, fault)",
}
SPECIAL = {
    torch.float32: {ops.div: "tl.div_rn({0}, {1})", ops.sqrt: "tl.sqrt_rn({0})"},  # the plain ones are approximate
    torch.bool: {
        ops.add: "{0} | {1}",
        ops.maximum: "{0} | {1}",
        ops.mul: "{0} & {1}",
        ops.minimum: "{0} & {1}",
        ops.lt: "~{0} & {1}",
        ops.le: "~{0} | {1}",
        ops.bitwise_not: "~{0}",
    },
}
ROUNDING = {torch.bfloat16: "as_bfloat16({})", torch.float16: "({}).to(tl.float16).to(tl.float32)"}


def stored_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def computed_type(dtype: torch.dtype) -> str:
    return stored_type(compute_dtype(dtype))


def filled(shape: str, value: float, dtype: torch.dtype) -> str:
    if value == 0 and math.copysign(1, value) < 0:
        return f"({filled(shape, 0.0, dtype)} * -1)"
    literal = f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value + 0)
    return f"tl.full({shape}, {literal}, {computed_type(dtype)})"


def from_bits(code: str) -> str:
    return f"{code}.to(tl.float64, bitcast=True)"


def converted(code: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{code} != 0"
    if dtype == torch.uint8 and source.is_floating_point:
        code = f"{code}.to(tl.int64)"  # a negative float wraps in eager, where the GPU's own conversion gives 0
    return ROUNDING.get(dtype, "{}").format(f"{code}.to({computed_type(dtype)})")


def operation(op: Elementwise, operands: Sequence[str], mask: str) -> str:
    """The code of an expression, given that of its operands. A primitive that is in no table is libdevice's."""
    source = op.inputs[-1].dtype
    if op.prim in PAIRS:
        return PAIRS[op.prim].format(*operands)
    if op.prim is ops.convert:
        return converted(operands[0], source, op.dtype)
    special = SPECIAL.get(compute_dtype(source), {} if source.is_floating_point else INTEGER_OPERATORS)
    template = special.get(op.prim) or OPERATORS.get(op.prim)
    if template is None:
        code = f"library.{op.name}({', '.join(operands)})"
    else:
        code = template.format(*operands, mask=mask, bits=8 * source.itemsize)
    if op.dtype.is_floating_point:
        return code if op.prim.keeps_range else ROUNDING.get(op.dtype, "{}").format(code)
    return code if op.dtype == torch.bool else f"({code}).to({computed_type(op.dtype)})"
