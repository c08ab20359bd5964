"""Triton for types, numbers and elementwise operations, in the terms of `prelude.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.inductor.ir.loops import Op
from pycompile.prims.core import compute_dtype

SIGNS = dict(add="+", sub="-", mul="*", div="/", eq="==", ne="!=", lt="<", le="<=")
SIGNS |= dict(bitwise_and="&", bitwise_or="|", bitwise_xor="^")
OUT_OF_RANGE = "({1} < 0) | ({1} >= {bits})"
OPERATORS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in SIGNS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "floor", "ceil")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "round": "library.rint({0})",
    "neg": "{0} * -1",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "from_bits": "{0}.to(tl.float64, bitcast=True)",
    "where": "tl.where({0}, {1}, {2})",
}
INTEGER_OPERATORS = {
    "neg": "0 - {0}",
    "bitwise_not": "0 - {0} - 1",  # the interpreter cannot invert unsigned numbers
    "bitwise_left_shift": f"tl.where({OUT_OF_RANGE}, 0, {{0}} << {{1}})",
    "bitwise_right_shift": f"tl.where({OUT_OF_RANGE}, 0 - ({{0}} < 0).to({{0}}.dtype), {{0}} >> {{1}})",
    "quotient": "{0} // divisor({1}, {mask}, fault)",
    "fmod": "{0} % divisor({1}, {mask}, fault)",
    "bounds_check": "bounds_check({0}, {1}, {mask}, fault)",
}
SPECIAL = {
    torch.float32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},  # the plain ones are approximate
    torch.bool: {
        **dict.fromkeys(("add", "maximum"), "{0} | {1}"),
        **dict.fromkeys(("mul", "minimum"), "{0} & {1}"),
        **{"lt": "~{0} & {1}", "le": "~{0} | {1}", "bitwise_not": "~{0}"},
    },
}
ROUNDING = {torch.bfloat16: "as_bfloat16({})", torch.float16: "({}).to(tl.float16).to(tl.float32)"}
KEEPS_RANGE = {"where", "maximum", "minimum"}


def stored_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def computed_type(dtype: torch.dtype) -> str:
    return stored_type(compute_dtype(dtype))


def filled(shape: str, value: Any, dtype: torch.dtype) -> str:
    if value == 0 and math.copysign(1, value) < 0:
        return f"({filled(shape, 0.0, dtype)} * -1)"
    literal = f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value + 0)
    return f"tl.full({shape}, {literal}, {computed_type(dtype)})"


def identity(reduction: str, dtype: torch.dtype) -> Any:
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduction == "amax" else math.inf
    return torch.iinfo(dtype).min if reduction == "amax" else torch.iinfo(dtype).max


def converted(code: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{code} != 0"
    return ROUNDING.get(dtype, "{}").format(f"{code}.to({computed_type(dtype)})")


def operation(op: Op, operands: Sequence[str], mask: str) -> str:
    if op.name == "convert":
        return converted(operands[0], op.dtype)
    source = op.args[-1].dtype
    special = SPECIAL.get(compute_dtype(source), {} if source.is_floating_point else INTEGER_OPERATORS)
    template = special.get(op.name) or OPERATORS.get(op.name)
    if template is None:
        code = f"library.{op.name}({', '.join(operands)})"
    else:
        code = template.format(*operands, mask=mask, bits=8 * source.itemsize)
    if op.dtype.is_floating_point:
        return code if op.name in KEEPS_RANGE else ROUNDING.get(op.dtype, "{}").format(code)
    return code if op.dtype == torch.bool else f"({code}).to({computed_type(op.dtype)})"
