"""New tensors, and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import DTYPES, ELEMENTS, FLOATS, INEXACT, Value, require
from pycompile.prims.decompositions.helpers import aten, fill_value, on_device
from pycompile.prims.numbers import fits
from pycompile.prims.registry import decomposes, decomposes_static, preserving
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size, ceildiv
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import at_most, equal, less, specialize


def placement(options: dict[str, Any], dtype: torch.dtype, like: Value | None = None) -> tuple[Any, torch.device]:
    """The dtype and device that a factory's keyword arguments ask for."""
    require(options.get("layout") in (None, torch.strided) and not options.get("pin_memory"))
    device = options.get("device") or (like.device if like else torch.device("cpu"))
    require(device.type == "cpu" or device.index is not None)
    dtype = options.get("dtype") or dtype
    require(dtype in ELEMENTS)
    return dtype, device


def _dtype_of(value: Any) -> torch.dtype:
    if isinstance(value, complex):
        return torch.result_type(value, value)
    return (
        torch.get_default_dtype()
        if isinstance(value, (float, SymbolicFloat))
        else torch.bool
        if isinstance(value, bool)
        else torch.int64
    )


def _full(shape: Sequence[Size], value: Any, dtype: torch.dtype, device: torch.device) -> Value:
    require(fits(value, dtype) and all(at_most(0, size) for size in shape))
    return ops.full(tuple(shape), value, dtype, device)


@decomposes(aten.full.default)
def full(shape: Sequence[Size], value: Any, **options: Any) -> Value:
    return _full(shape, value, *placement(options, _dtype_of(value)))


@decomposes(aten.new_full)
def new_full(x: Value, shape: Sequence[Size], value: Any, **options: Any) -> Value:
    return _full(shape, value, *placement(options, x.dtype, x))


@decomposes(aten.full_like, aten.fill, layout=preserving)
def full_like(x: Value, value: Any, **options: Any) -> Value:
    if isinstance(value, Value):
        require(value.ndim == 0)
        if value.device != x.device:  # eager then takes it as a number
            value = on_device(fill_value(value, x), x.device)
        return ops.broadcast_to(value.to(x.dtype), x.shape)
    return new_full(x, x.shape, value, **options)


def _strided(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    require(len(arguments["stride"]) == result.ndim and layouts.is_dense(result.shape, arguments["stride"]))
    return result._replace(strides=tuple(arguments["stride"]))


def _uninitialized(dtype: torch.dtype) -> float:
    """What `empty` holds. With deterministic algorithms, eager fills it with a value that shows if it is read."""
    if not (torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory()):
        return 0
    return math.nan if dtype in INEXACT else True if dtype == torch.bool else torch.iinfo(dtype).max


def _constant_factories(value_for: Callable[[torch.dtype], float], plain: Any, new: Any, like: Any) -> None:
    @decomposes(plain)
    def factory(shape: Sequence[Size], **options: Any) -> Value:
        require(options.get("memory_format") in (None, torch.contiguous_format))
        dtype, device = placement(options, torch.get_default_dtype())
        return _full(shape, value_for(dtype), dtype, device)

    @decomposes(new)
    def new_factory(x: Value, shape: Sequence[Size], **options: Any) -> Value:
        dtype, device = placement(options, x.dtype, x)
        return _full(shape, value_for(dtype), dtype, device)

    decomposes(like, layout=preserving)(lambda x, **options: new_factory(x, x.shape, **options))


_constant_factories(_uninitialized, aten.empty.memory_format, aten.new_empty, aten.empty_like)
_constant_factories(lambda dtype: 0, aten.zeros.default, aten.new_zeros, aten.zeros_like)
_constant_factories(lambda dtype: 1, aten.ones.default, aten.new_ones, aten.ones_like)


@decomposes(aten.empty_strided, layout=_strided)
def empty_strided(shape: Sequence[Size], strides: Sequence[Size], **options: Any) -> Value:
    dtype, device = placement(options, torch.get_default_dtype())
    return _full(shape, _uninitialized(dtype), dtype, device)


@decomposes(aten.new_empty_strided, layout=_strided)
def new_empty_strided(x: Value, shape: Sequence[Size], strides: Sequence[Size], **options: Any) -> Value:
    dtype, device = placement(options, x.dtype, x)
    return _full(shape, _uninitialized(dtype), dtype, device)


decomposes(aten._efficientzerotensor)(lambda shape, **options: full(shape, 0.0, **options))
decomposes(aten.zero, layout=preserving)(lambda x: full_like(x, 0))
decomposes(aten.lift_fresh_copy)(lambda t: ops.constant(t) if t.ndim else ops.full((), t.item(), t.dtype, t.device))


@decomposes(aten.scalar_tensor)
def scalar_tensor(value: Any, **options: Any) -> Value:
    return _full((), value, *placement(options, torch.get_default_dtype()))


@decomposes(aten.arange)
def arange(*bounds: Any, **options: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if options.get("dtype") == torch.int64:
        start, end, step = (
            int(x) if isinstance(x, float) and x % 1 == 0 and abs(x) < 2**53 else x for x in (start, end, step)
        )
    whole = not any(isinstance(bound, float) for bound in (start, end, step))
    dtype, device = placement(options, torch.int64 if whole else torch.get_default_dtype())
    require(step != 0 and dtype in DTYPES - {torch.bool} and (whole or dtype in FLOATS))
    if whole:
        span, stride = (end - start, step) if less(0, step) else (start - end, -step)
        require(at_most(0, span))
        steps = ops.iota(ceildiv(span, stride), torch.int64, device)
    else:
        start, end, step = (specialize(bound) if isinstance(bound, Expr) else bound for bound in (start, end, step))
        require(0 <= (end - start) / step < math.inf)
        steps = ops.iota(math.ceil((end - start) / step), torch.int64, device).to(torch.float64)
    steps = steps if step == 1 else steps * step
    return (steps if start == 0 else steps + start).to(dtype)


def _spaced(start: Any, end: Any, steps: Size, options: dict[str, Any]) -> tuple[Value, torch.dtype]:
    """In float64. Each half counts from its own end, so that both ends are exact."""
    dtype, device = placement(options, torch.get_default_dtype())
    require(dtype in FLOATS and not any(isinstance(x, complex) for x in (start, end)))
    start, end = (
        x.to(torch.float64) if isinstance(x, Value) else ops.full((), x, torch.float64, device) for x in (start, end)
    )
    require(at_most(0, steps))
    if equal(steps, 1):
        return ops.reshape(start, (1,)), dtype
    place, step = ops.iota(steps, torch.int64, device), (end - start) / (steps - 1)
    from_end = end - (steps - 1 - place).to(torch.float64) * step
    return ops.where(place < steps // 2, start + place.to(torch.float64) * step, from_end), dtype


@decomposes_static(aten.linspace)
def linspace(start: Any, end: Any, steps: Size, **options: Any) -> Value:
    points, dtype = _spaced(start, end, steps, options)
    return points.to(dtype)


@decomposes_static(aten.logspace)
def logspace(start: Any, end: Any, steps: Size, base: float = 10.0, **options: Any) -> Value:
    points, dtype = _spaced(start, end, steps, options)
    return ops.pow(base, points).to(dtype)


@decomposes(aten.eye)
def eye(rows: Size, columns: Size | None = None, **options: Any) -> Value:
    dtype, device = placement(options, torch.get_default_dtype())
    columns = rows if columns is None else columns
    require(at_most(0, rows) and at_most(0, columns))
    return ops.eq(ops.unsqueeze(ops.iota(rows, torch.int64, device), 1), ops.iota(columns, torch.int64, device)).to(
        dtype
    )


@decomposes(aten._to_copy, layout=preserving)
def to_copy(x: Value, **options: Any) -> Value:
    dtype, device = placement(options, x.dtype, x)
    return on_device(x, device).to(dtype)
