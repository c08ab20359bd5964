"""C++ for types, numbers and elementwise operations, in the terms of `prelude.h`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.inductor.ir.loops import Op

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
}
OPERATORS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "from_bits": "(V<double, 1>){0}",
    "eq": "cast<int>({0} == {1})",
    "ne": "cast<int>({0} != {1})",
    "lt": "cast<int>({0} < {1})",
    "le": "cast<int>({0} <= {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "shift_left<{bits}>({0}, {1})",
    "bitwise_right_shift": "shift_right<{bits}>({0}, {1})",
    "bounds_check": "bounds_check({0}, {1}, {count}, fault)",
    "quotient": "quotient({0}, {1}, {count}, fault)",
}
INTEGER_OPERATORS = {"fmod": "integer_remainder({0}, {1}, {count}, fault)"}
BOOLEAN_OPERATORS = {
    "add": "{0} | {1}",
    "maximum": "{0} | {1}",
    "mul": "{0} & {1}",
    "minimum": "{0} & {1}",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
}
WITH_CONSTANT_BOUND = {"maximum": "at_least({0}, {1})", "minimum": "at_most({0}, {1})"}
KEEPS_RANGE = {"where", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"}


def lane_type(dtype: torch.dtype) -> str:
    return TYPES[dtype][1]


def literal(value: Any, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "-1" if value else "0"
    if not dtype.is_floating_point:
        return f"{value}" if abs(value) < 2**31 else f"i64({value % 2**64}ull)"
    if math.isfinite(value):
        return repr(float(value))
    return '__builtin_nan("")' if math.isnan(value) else "-__builtin_inf()" if value < 0 else "__builtin_inf()"


def identity(reduction: str, dtype: torch.dtype) -> str:
    if reduction in ("sum", "prod") or dtype == torch.bool:
        return literal(int(reduction in ("prod", "amin")), dtype)
    if dtype.is_floating_point:
        return literal(-math.inf if reduction == "amax" else math.inf, dtype)
    return literal(torch.iinfo(dtype).min if reduction == "amax" else torch.iinfo(dtype).max, dtype)


def narrowed(code: str, dtype: torch.dtype) -> str:
    return f"narrowed<{TYPES[dtype][0]}>({code})" if dtype != torch.bool and dtype.itemsize < 4 else code


def _converted(code: str, source: torch.dtype, target: torch.dtype) -> str:
    if target == torch.bool:
        return f"cast<int>({code} != 0)"
    code = f"-{code}" if source == torch.bool else code
    return narrowed(code if lane_type(source) == lane_type(target) else f"cast<{lane_type(target)}>({code})", target)


def combine(name: str, dtype: torch.dtype, operands: Sequence[str], count: str = "") -> str:
    special = BOOLEAN_OPERATORS if dtype == torch.bool else {} if dtype.is_floating_point else INTEGER_OPERATORS
    template = special.get(name) or OPERATORS.get(name)
    if template is None:
        return f"{name}({', '.join(operands)})"
    return template.format(*operands, count=count, bits=8 * dtype.itemsize)


def operation(op: Op, operands: Sequence[str], count: str) -> str:
    """`count` is the number of lanes in use."""
    last = op.args[-1]
    if op.name == "convert":
        return _converted(operands[0], last.dtype, op.dtype)
    if (
        op.name in WITH_CONSTANT_BOUND
        and op.dtype != torch.bool
        and last.name == "constant"
        and last.args[0] == last.args[0]
    ):
        return WITH_CONSTANT_BOUND[op.name].format(*operands)
    code = combine(op.name, last.dtype, operands, count)
    return code if op.name in KEEPS_RANGE else narrowed(code, op.dtype)
