"""NumPy's functions, written with tensors. Parameters have NumPy's names and order, and any other is a break.

An entry gives only values. NumPy itself says what the dtype and layout of a result are (see `rehearsal.py`).
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from pycompile.errors import Unsupported
from pycompile.graph import map_leaves
from pycompile.graph.literals import Real, from_numbers
from pycompile.graph.operators import Kind, Operator
from pycompile.records import NamedTuple

Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = int | Sequence[int]
Function: TypeAlias = Callable[..., object]

# The parameters that take an array, or anything that NumPy makes one of, and those that take several.
ARRAYS = frozenset("a b m v x y x1 x2 A arr array condition a_min a_max fill_value indices values prototype".split())
SEQUENCES = frozenset("arrays tup operands".split())


class Operands(enum.Enum):
    """What a function's array operands are cast to."""

    RESULT = enum.auto()  # the result's dtype
    COMMON = enum.auto()  # that which they promote to
    OWN = enum.auto()  # nothing
    VIEWED = enum.auto()  # nothing, and the result is a view wherever NumPy's is
    MIRRORED = enum.auto()  # nothing, and the result is a copy where NumPy's is a view that no tensor can be


class Entry(NamedTuple):
    """A function of the table. One that has a `dtype` parameter is always given the result's."""

    function: Function
    operands: Operands


TABLE: dict[str, Entry] = {}  # by the name under `numpy`


def _add(operands: Operands, functions: Mapping[str, Function]) -> None:
    for names, function in functions.items():
        TABLE.update(dict.fromkeys(names.split(), Entry(function, operands)))


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"NumPy is asked for {what}")


def _each(value: Shape) -> list[int]:
    return list(value) if isinstance(value, Sequence) else [value]


def _inexact(a: Tensor) -> Tensor:
    return a if a.is_floating_point() or a.is_complex() else a.double()


def _floats(a: Tensor) -> Tensor:
    _require(a.is_floating_point() or a.is_complex(), "a function of floats on integers")
    return a


# Elementwise functions.


def _unary(function: Function) -> Function:
    return lambda x, /: function(x)


def _binary(function: Function) -> Function:
    return lambda x1, x2, /: function(x1, x2)


def _power(x1: Tensor, exponent: Tensor | Real, /) -> Tensor:
    """A constant exponent stays a number, since squares and roots are much cheaper than the general power."""
    is_natural = type(exponent) is int and exponent >= 0
    _require(x1.is_floating_point() or x1.is_complex() or is_natural, "a power of integers that may be negative")
    if type(exponent) is float and exponent == -0.5 and not x1.is_complex():  # for torch it is `rsqrt`
        x1 = torch.where(x1.isinf() | (x1 == 0), x1.abs(), x1)
    return torch.pow(x1, exponent)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if not a.is_floating_point():
        _require(decimals >= 0 and not a.is_complex(), "the rounding of integers or complex numbers")
        return a
    scale = torch.scalar_tensor(10.0 ** abs(decimals), dtype=a.dtype)
    return (a * scale).round() / scale if decimals >= 0 else (a / scale).round() * scale


def _clip(a: Tensor, a_min: Tensor | None = None, a_max: Tensor | None = None) -> Tensor:
    a = a if a_min is None else torch.maximum(a, a_min)
    return a if a_max is None else torch.minimum(a, a_max)


def _nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    return x.nan_to_num(nan, posinf, neginf)


def _is_close(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    a, b = _inexact(a), _inexact(b)
    return ((a - b).abs() <= atol + rtol * b.abs()) & b.isfinite() | (a == b)


SAME_NAME = (
    "negative positive square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh "
    "arcsinh arccosh arctanh floor ceil trunc deg2rad rad2deg sinc"
)
SAME_NAME_BINARY = (
    "add subtract multiply divide floor_divide remainder fmod maximum minimum fmax fmin arctan2 hypot logaddexp "
    "copysign bitwise_and bitwise_or bitwise_xor matmul"
)
COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}

_add(Operands.RESULT, {name: _unary(getattr(torch, name)) for name in SAME_NAME.split()})
_add(Operands.RESULT, {name: _binary(getattr(torch, name)) for name in SAME_NAME_BINARY.split()})
_add(Operands.COMMON, {name: _binary(getattr(torch, ours)) for name, ours in COMPARISONS.items()})
_add(Operands.OWN, {name: _unary(getattr(torch, name)) for name in "absolute isnan isinf isfinite logical_not".split()})
_add(Operands.OWN, {name: _binary(getattr(torch, name)) for name in "logical_and logical_or logical_xor".split()})
_add(
    Operands.RESULT,
    {
        "fabs": _unary(torch.abs),
        "rint": _unary(torch.round),
        "invert": _unary(torch.bitwise_not),
        "radians": _unary(torch.deg2rad),
        "degrees": _unary(torch.rad2deg),
        "conjugate": _unary(torch.conj_physical),
        "reciprocal": lambda x, /: _floats(x).reciprocal(),
        "sign": lambda x, /: torch.where(x.isnan(), x, x.sign()),
        "left_shift": _binary(torch.bitwise_left_shift),
        "right_shift": _binary(torch.bitwise_right_shift),
        "power": lambda x1, x2, /: _power(x1, x2),
        "constant_power": _power,
        "round around": _round,
        "clip": _clip,
        "nan_to_num": _nan_to_num,
    },
)
_add(Operands.COMMON, {"isclose": _is_close})
_add(Operands.OWN, {"where": lambda condition, x, y, /, *, dtype: x.to(dtype).where(condition.bool(), y.to(dtype))})


# Reductions and scans.


def _reduce(function: Callable[[Tensor, list[int]], Tensor], a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """`function` must keep the dimensions. It gets a spare one too, since to torch no dimensions mean all."""
    axes = [*range(a.ndim)] if axis is None or not a.ndim else [dim % a.ndim for dim in _each(axis)]
    result = function(a, axes) if axes else function(a[..., None], [a.ndim])[..., 0]
    return result if keepdims or not axes else result.squeeze(axes)


def _reduction(function: Function) -> Function:
    """From one of torch's that takes the dimensions and `keepdim`."""

    def reduce(a: Tensor, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
        return _reduce(functools.partial(function, keepdim=True), a, axis, keepdims)  # type: ignore[arg-type]

    return reduce


def _product(a: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return functools.reduce(lambda x, dim: x.prod(dim, keepdim), axes, a)


def _median(a: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    rows = a.movedim(tuple(axes), tuple(range(-len(axes), 0))).flatten(-len(axes)).sort().values
    count = rows.shape[-1]
    middle, last = rows.narrow(-1, (count - 1) // 2, 2 - count % 2).mean(-1), rows.select(-1, -1)
    return torch.where(last.isnan(), last, middle).reshape([1 if dim in axes else n for dim, n in enumerate(a.shape)])


def _spread(function: Callable[..., Tensor]) -> Function:
    def spread(a: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return _reduce(functools.partial(function, correction=ddof, keepdim=True), a, axis, keepdims)

    return spread


def _position(function: Callable[..., Tensor]) -> Function:
    def position(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return function(a.byte() if a.dtype == torch.bool else a, axis, keepdims)

    return position


def _along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Without an axis, NumPy works on the flattened array."""
    return (a.reshape(-1), 0) if axis is None or not a.ndim else (a, axis)


def _argsort(a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool = False) -> Tensor:
    _require(stable or kind in ("stable", "mergesort"), "an order that leaves ties open")
    a, axis = _along(a, axis)
    return a.argsort(dim=axis, stable=True)


def _search(a: Tensor, v: Tensor, side: str = "left") -> Tensor:
    """To NumPy a NaN is above all numbers, while torch's search loses its way at one."""
    if not a.is_floating_point():
        return torch.searchsorted(a, v.contiguous(), side=side)
    numbers = (~a.isnan()).sum()
    places = torch.searchsorted(a.masked_fill(a.isnan(), torch.inf), v.contiguous(), side=side).minimum(numbers)
    return torch.where(v.isnan(), numbers if side == "left" else a.shape[0], places)


def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return a.diagonal(offset, axis1, axis2).sum(-1)


def _norm(x: Tensor, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    is_of_vectors = ord is None or len(x.shape if axis is None else _each(axis)) == 1
    _require(is_of_vectors or ord == "fro", "an operator norm")
    norm = functools.partial(torch.linalg.vector_norm, ord=2 if ord in (None, "fro") else ord, keepdim=True)
    return _reduce(lambda a, axes: norm(a, dim=axes), _inexact(x), axis, keepdims)


_add(Operands.RESULT, {name: _reduction(getattr(torch, name)) for name in "sum mean all any nansum nanmean".split()})
_add(
    Operands.RESULT,
    {
        "max amax": _reduction(torch.amax),
        "min amin": _reduction(torch.amin),
        "ptp": _reduction(lambda a, axes, keepdim: a.amax(axes, keepdim) - a.amin(axes, keepdim)),
        "prod": _reduction(_product),
        "median": _reduction(_median),
        "var": _spread(torch.var),
        "std": _spread(torch.std),
        "cumsum": lambda a, axis=None, dtype=None: torch.cumsum(*_along(a, axis)),
        "cumprod": lambda a, axis=None, dtype=None: torch.cumprod(*_along(a, axis)),
        "diff": lambda a, n=1, axis=-1: torch.diff(a, n, axis),
        "sort": lambda a, axis=-1, kind=None: torch.sort(*_along(a, axis)).values,
        "trace": _trace,
    },
)
_add(
    Operands.OWN,
    {
        "argmax": _position(torch.argmax),
        "argmin": _position(torch.argmin),
        "argsort": _argsort,
        "count_nonzero": _reduction(lambda a, axes, keepdim: (a != 0).sum(axes, keepdim)),
        "nonzero": lambda a: a.nonzero(as_tuple=True),
        "linalg.norm": _norm,
    },
)
_add(Operands.COMMON, {"searchsorted": _search})


# Products, linear algebra and Fourier transforms.


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else torch.tensordot(a, b, ([-1], [-2]))


def _solve(a: Tensor, b: Tensor) -> Tensor:
    _require(b.ndim == 1 or b.ndim >= a.ndim, "a solution for what torch would take for a batch of vectors")
    return torch.linalg.solve(a, b)


def _fourier(function: Function) -> Function:
    return lambda a, n=None, axis=-1, norm=None: function(_inexact(a), n, axis, norm)


def _fourier_2d(function: Function) -> Function:
    return lambda a, s=None, axes=(-2, -1), norm=None: function(_inexact(a), s, axes, norm)


_add(
    Operands.RESULT,
    {
        "dot": _dot,
        "outer": lambda a, b: a.reshape(-1, 1) * b.reshape(-1),
        "cross": lambda a, b: torch.linalg.cross(*torch.broadcast_tensors(a, b)),
        "einsum": lambda subscripts, /, *operands, optimize=False: torch.einsum(subscripts, *operands),
        "linalg.inv": lambda a: torch.linalg.inv(a),
        "linalg.det": lambda a: torch.linalg.det(a),
        "linalg.cholesky": lambda a: torch.linalg.cholesky(a),
        "linalg.solve": _solve,
        "fft.fftshift": lambda x, axes=None: torch.fft.fftshift(x, axes),
        "fft.ifftshift": lambda x, axes=None: torch.fft.ifftshift(x, axes),
    },
)
_add(Operands.OWN, {f"fft.{name}": _fourier(getattr(torch.fft, name)) for name in "fft ifft rfft irfft".split()})
_add(Operands.OWN, {f"fft.{name}": _fourier_2d(getattr(torch.fft, name)) for name in "fft2 ifft2".split()})


# New arrays, and copies that are rearranged.


def _arange(*bounds: Real, dtype: torch.dtype) -> Tensor:
    is_whole = all(isinstance(bound, (int, torch.SymInt)) for bound in bounds)
    _require(is_whole or dtype.is_floating_point, "integers in fractional steps")
    return torch.arange(*bounds, dtype=torch.int64 if is_whole else torch.float64)


def _linspace(start: Real, stop: Real, num: int = 50, endpoint: bool = True, *, dtype: torch.dtype) -> Tensor:
    _require(dtype.is_floating_point and num > 1, "evenly spaced integers, or fewer than two numbers")
    first, last, gaps = (from_numbers(number, torch.float64, None) for number in (start, stop, num - bool(endpoint)))
    place = torch.arange(num)
    return torch.where(place == gaps, last, place * ((last - first) / gaps) + first)


def _eye(N: int, M: int | None = None, k: int = 0, dtype: object = None) -> Tensor:
    return torch.arange(N)[:, None] + k == torch.arange(N if M is None else M)


def _filled(value: int) -> Function:
    return lambda shape, dtype=None: torch.full(_each(shape), value)


def _pad(array: Tensor, pad_width: Shape, mode: str = "constant", *, constant_values: float = 0) -> Tensor:
    _require(mode == "constant" and type(constant_values) in (int, float), "padding with anything but one number")
    _require(type(constant_values) is float or abs(constant_values) <= 2**53, "padding with too long an integer")
    widths = _each(pad_width)
    pairs = [_each(width) for width in widths] if isinstance(widths[0], Sequence) else [widths]
    ends = [(pair[0], pair[-1]) for pair in pairs * (array.ndim // len(pairs))]
    return F.pad(array, [amount for pair in reversed(ends) for amount in pair], value=constant_values)


def _concatenate(arrays: Sequence[Tensor], /, axis: int | None = 0) -> Tensor:
    return torch.cat([x.reshape(-1) for x in arrays]) if axis is None else torch.cat(list(arrays), axis)


def _repeat(a: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    _require(not isinstance(repeats, Sequence), "a different number of repeats for each element")
    a, axis = _along(a, axis)
    return a.repeat_interleave(repeats, axis)


def _roll(a: Tensor, shift: Shape, axis: Axes = None) -> Tensor:
    return a.roll(_each(shift), [] if axis is None else _each(axis))


def _meshgrid(*operands: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    dims = [*range(len(operands))]
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    shape = [operands[dim].numel() for dim in dims]
    lines = (
        x.reshape([-1 if other == dim else 1 for other in range(len(dims))])
        for x, dim in zip(operands, dims, strict=True)
    )
    return tuple(line.expand(shape) for line in lines)


def _take(a: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    a, axis = _along(a, axis)
    taken: Tensor = torch.ops.aten.index(a, [*[None] * (axis % a.ndim), indices.long()])
    return taken


def _take_along(arr: Tensor, indices: Tensor, axis: int) -> Tensor:
    indices = indices.long()
    shapes = ([*x.shape[: axis % x.ndim], 1, *x.shape[axis % x.ndim + 1 :]] for x in (arr, indices))
    _require(next(shapes) == next(shapes), "indices that are broadcast")
    return arr.gather(axis, torch.where(indices < 0, indices + arr.shape[axis], indices))


_add(
    Operands.RESULT,
    {
        "zeros empty": _filled(0),
        "ones": _filled(1),
        "full": lambda shape, fill_value, dtype=None: fill_value.expand(_each(shape)),
        "zeros_like": lambda a, dtype=None: torch.zeros_like(a),
        "empty_like": lambda prototype, dtype=None: torch.zeros_like(prototype),
        "ones_like": lambda a, dtype=None: torch.ones_like(a),
        "full_like": lambda a, fill_value, dtype=None: fill_value.expand(a.shape),
        "arange": _arange,
        "linspace": _linspace,
        "eye": _eye,
        "identity": lambda n, dtype=None: _eye(n),
        "array": lambda a, /, dtype=None, *, order="K": a,
        "copy": lambda a, order="K": a,
        "astype": lambda a, dtype: a,
        "flatten": lambda a: a.reshape(-1),
        "concatenate": _concatenate,
        "append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
        "stack": lambda arrays, axis=0: torch.stack(list(arrays), axis),
        "vstack": lambda tup: torch.vstack(list(tup)),
        "hstack": lambda tup: torch.hstack(list(tup)),
        "column_stack": lambda tup: torch.column_stack(list(tup)),
        "tile": lambda A, reps: A.tile(_each(reps)),
        "repeat": _repeat,
        "roll": _roll,
        "pad": _pad,
        "tril": lambda m, k=0: m.tril(k),
        "triu": lambda m, k=0: m.triu(k),
        "diag": lambda v, k=0: v.diag_embed(k),
    },
)
_add(Operands.OWN, {"take": _take, "take_along_axis": _take_along, "meshgrid": _meshgrid})


# Views.


def _reshape(a: Tensor, /, shape: Shape) -> Tensor:
    return a.reshape(_each(shape))


def _transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return a.permute([*reversed(range(a.ndim))] if axes is None else list(axes))


def _checked(a: Tensor, axis: Shape) -> list[int]:
    """The axes, counted from the first. torch would let a tensor without dimensions have one."""
    axes = _each(axis)
    _require(all(-a.ndim <= dim < a.ndim for dim in axes), "an axis that is out of range")
    return [dim % a.ndim for dim in axes]


def _squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    if axis is None:
        return a.squeeze()
    _require(all(a.shape[dim] == 1 for dim in _checked(a, axis)), "the removal of an axis whose size is not 1")
    return a.squeeze(_each(axis))


def _split(array: Tensor, indices_or_sections: Shape, axis: int = 0) -> list[Tensor]:
    is_even = isinstance(indices_or_sections, Sequence) or array.shape[axis] % indices_or_sections == 0
    _require(is_even, "equal parts of a size that does not divide")
    return list(array.tensor_split(indices_or_sections, axis))


_add(
    Operands.VIEWED,
    {
        "reshape": _reshape,
        "ravel": lambda a: a.contiguous().view(-1),
        "transpose": _transpose,
        "swapaxes": lambda a, axis1, axis2: a.transpose(*_checked(a, (axis1, axis2))),
        "moveaxis": lambda a, source, destination: a.movedim(_checked(a, source), _checked(a, destination)),
        "squeeze": _squeeze,
        "expand_dims": lambda a, axis: a.unsqueeze(axis),
        "atleast_1d": lambda a, /: torch.atleast_1d(a),
        "atleast_2d": lambda a, /: torch.atleast_2d(a),
        "split": _split,
        "array_split": lambda array, indices_or_sections, axis=0: list(array.tensor_split(indices_or_sections, axis)),
    },
)
_add(
    Operands.MIRRORED,
    {
        "flip": lambda m, axis=None: m.flip([*range(m.ndim)] if axis is None else _checked(m, axis)),
        "flipud": lambda m: m.flipud(),
        "fliplr": lambda m: m.fliplr(),
        "diagonal": lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2).clone(),
        "broadcast_to": lambda array, shape: array.expand(_each(shape)).clone(),
    },
)


class Form(NamedTuple):
    """What NumPy says of one result."""

    dtype: torch.dtype
    order: tuple[int, ...]  # of its dimensions in memory, from the outermost

    def impose(self, tensor: Tensor) -> Tensor:
        """A new tensor of this form."""
        _require(tensor.ndim == len(self.order), "a result whose rank torch sees otherwise")
        if list(self.order) == sorted(self.order):
            return tensor.to(self.dtype).clone(memory_format=torch.contiguous_format)
        dense = tensor.to(self.dtype).permute(self.order).clone(memory_format=torch.contiguous_format)
        return dense.permute([self.order.index(dim) for dim in range(tensor.ndim)])


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class ArrayCall(Operator):
    """The call of a function in the table, as a node of the graph."""

    key: str
    cast: torch.dtype | None = None  # of the operands
    forms: tuple[Form, ...] = ()  # none for a view

    def __post_init__(self) -> None:
        self.name = f"numpy.{self.key}"
        self.kind = Kind.FUNCTION

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.cast:
            args, kwargs = map_leaves(lambda x: x.to(self.cast) if isinstance(x, Tensor) else x, (args, kwargs))
        with torch._C._DisableAutocast():
            result = TABLE[self.key].function(*args, **kwargs)
        forms = iter(self.forms)
        return map_leaves(lambda x: next(forms).impose(x), result) if self.forms else result  # type: ignore[arg-type]


@functools.cache
def signature_of(key: str) -> inspect.Signature:
    return inspect.signature(TABLE[key].function)
