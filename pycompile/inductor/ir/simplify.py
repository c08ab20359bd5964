"""Builds scalar expressions. Arithmetic on loop indices stays symbolic, so that ranges can decide comparisons."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from pycompile.inductor.ir.loops import Lookup, Op
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr, Size
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import Condition

Scalar = float | Size | SymbolicFloat

INDEX_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": expr.minimum,
    "maximum": expr.maximum,
}
INDEX_DIVISIONS = {"quotient": expr.floordiv, "fmod": expr.mod}  # for operands that are not negative
# For a comparison of `a` with `b`, the condition on `b - a`.
INDEX_COMPARISONS = {"lt": (1, ">="), "le": (0, ">="), "eq": (0, "=="), "ne": (0, "!=")}
INDEX_BITS = {torch.int32: 31, torch.int64: 63}
MAX_INDEX_WEIGHT = 40  # divisions, bounds and lookups in one index expression

LOSSLESS = {(torch.int32, torch.int64), (torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


def constant(value: Scalar, dtype: torch.dtype) -> Op:
    if isinstance(value, SymbolicFloat):
        return apply("convert", dtype, Op("from_bits", torch.float64, index(value.bits)))
    if isinstance(value, Expr):
        return apply("convert", dtype, index(value))
    if dtype.is_floating_point:
        return Op("constant", dtype, torch.tensor(float(value), dtype=torch.float64).to(dtype).item())
    if dtype == torch.bool:
        return Op("constant", dtype, bool(value))
    lowest, span = torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
    return Op("constant", dtype, (int(value) - lowest) % span + lowest)


def index(size: Size, dtype: torch.dtype = torch.int64) -> Op:
    return Op("index", dtype, size) if isinstance(size, Expr) else constant(size, dtype)


def as_size(op: Op) -> Size | None:
    return op.args[0] if op.name in ("index", "constant") and op.dtype in INDEX_BITS else None


def as_position(op: Op, limit: Size) -> Size:
    """An index expression for a value that is known to be in range."""
    size = as_size(op)
    return Lookup(op, limit).expr if size is None else size


def _fits(size: Size, dtype: torch.dtype) -> bool:
    """Whether the dtype holds every value of the size, and a kernel can compute it without wrapping."""
    return all(abs(bound) < 2 ** INDEX_BITS[dtype] for bound in expr.bounds(size)) and expr.fits(size)


def _is_light(size: Size) -> bool:
    """Unlike an index expression, an `Op` is computed once however often it is used."""
    return expr.weight(size, True) + expr.weight(size, False) <= MAX_INDEX_WEIGHT


def _on_indices(name: str, dtype: torch.dtype, sizes: Sequence[Size], rest: Sequence[Size]) -> Op | None:
    """The operation on exact integers, where that is what the dtype's wrapping arithmetic gives."""
    if name in INDEX_ARITHMETIC and _fits(result := INDEX_ARITHMETIC[name](*sizes), dtype):
        return index(result, dtype)
    is_natural_division = name in INDEX_DIVISIONS and expr.known_le(0, sizes[0]) and expr.known_le(1, sizes[1])
    if is_natural_division and expr.fits(result := INDEX_DIVISIONS[name](*sizes)):
        return index(result, dtype)
    if name == "convert" and dtype in INDEX_BITS and (dtype == torch.int64 or _fits(sizes[0], dtype)):
        return index(sizes[0], dtype)
    if name == "convert" and dtype.is_floating_point and _fits(sizes[0], torch.int32):
        return Op(name, dtype, index(sizes[0], torch.int32))
    if name == "bounds_check" and expr.known_le(0, sizes[0]) and expr.known_le(sizes[0] + 1, rest[0]):
        return index(sizes[0])
    if name in INDEX_COMPARISONS:
        margin, relation = INDEX_COMPARISONS[name]
        condition = Condition(sizes[1] - sizes[0] - margin, relation)
        if condition.is_known() or condition.negated().is_known():
            return constant(condition.is_known(), dtype)
        if all(_fits(size, torch.int32) for size in sizes):  # twice the lanes
            return Op(name, dtype, *[index(size, torch.int32) for size in sizes])
    return None


def apply(name: str, dtype: torch.dtype, *args: Op | Size | torch.dtype) -> Op:
    operands = [arg for arg in args if isinstance(arg, Op)]
    first = operands[0]
    if name == "convert" and first.dtype == dtype:
        return first
    if name == first.name == "convert" and first.args[0].dtype == dtype and (dtype, first.dtype) in LOSSLESS:
        return first.args[0]
    if (
        name == "convert"
        and first.name == "constant"
        and (dtype.is_floating_point or not first.dtype.is_floating_point)
    ):
        return constant(first.args[0], dtype)
    if name == "where" and first.name == "constant":
        return operands[1] if first.args[0] else operands[2]
    if name == "bitwise_and" and dtype == torch.bool:
        for known, other in (operands, operands[::-1]):
            if known.name == "constant":
                return other if known.args[0] else known
    sizes = [size for operand in operands if (size := as_size(operand)) is not None and _is_light(size)]
    limits = [arg for arg in args if isinstance(arg, (int, Expr))]
    if len(sizes) == len(operands) and (folded := _on_indices(name, dtype, sizes, limits)):
        return folded
    if name == "bounds_check":
        return Op(name, dtype, first, index(limits[0]))
    return Op(name, dtype, *operands)
