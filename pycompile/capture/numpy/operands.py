"""What NumPy makes of the values that a function is given: arrays, scalars, nested lists and dtypes."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from pycompile.capture.guards.queries import ARRAY_DTYPES
from pycompile.capture.interpreter.numbers import is_number, peek
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import SYMBOLIC, LazyValue, TracedArray
from pycompile.capture.python_types import is_a
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.graph.literals import from_numbers
from pycompile.prims.numbers import fits
from pycompile.symbolic.expr import hint
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.symbolic.strides import order_of
from pycompile.tracing.standin import StandIn

NUMPY_DTYPES = {dtype: np.dtype(str(dtype).removeprefix("torch.")) for dtype in ARRAY_DTYPES}
TORCH_DTYPES = {theirs: ours for ours, theirs in NUMPY_DTYPES.items()}
MINIATURE_SIZE = 5  # enough to tell layouts apart, even after a few differences
MAX_STACKED = 256  # the items of a list that is not constant, each of which takes a call


def torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    if dtype not in TORCH_DTYPES:
        raise Unsupported(f"NumPy computes in {dtype}")
    return TORCH_DTYPES[dtype]


def constant_of(t: Trace, value: object) -> object:
    """Like `Trace.as_constant`, but it also takes a dtype."""
    value = t.realize(value)
    if not is_a(value, np.dtype):
        return t.as_constant(value)
    if t.heap.is_external(value):
        t.realize(t.heap.guard_call(repr, value))
    return value


def example_of(number: object) -> object:
    """A value that a symbolic number may have."""
    if type(number) is torch.SymInt:
        return hint(from_torch(number))
    return 1.0 if type(number) is torch.SymFloat else number


@dataclasses.dataclass
class Operand:
    """An argument that NumPy takes as an array."""

    value: object  # a stand-in, or one of Python's numbers, which adapts to the other operands' dtype
    is_scalar: bool = False

    def miniature(self) -> object:
        """A real value with the same type, dtype, rank and order in memory. As a matrix, it is the identity."""
        if type(self.value) is not StandIn:
            return example_of(self.value)
        meta = self.value._meta
        shape = [MINIATURE_SIZE if depends_on_data(n) else min(hint(n), MINIATURE_SIZE) for n in meta.shape]
        order = order_of(meta.strides)
        array = np.ones([shape[dim] for dim in order], NUMPY_DTYPES[meta.dtype]).transpose(np.argsort(order))
        if array.ndim > 1 and array.dtype.kind in "fc":
            array[...] = np.eye(shape[-2], shape[-1])
        if array.ndim and 0 in meta.strides and 0 not in shape:
            array = np.broadcast_to(array[tuple(slice(None if step != 0 else 1) for step in meta.strides)], shape)
        return array[()] if self.is_scalar else array

    def tensor(self, t: Trace, dtype: torch.dtype | None = None) -> StandIn:
        """`dtype` is the one that a number of Python's will be cast to."""
        if type(self.value) is StandIn:
            return self.value
        is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
        if is_integer and not fits(from_torch(self.value), dtype):  # type: ignore[arg-type]
            raise Unsupported(f"a number does not fit {dtype}")
        return _number_tensor(t, self.value, torch_dtype(np.result_type(type(example_of(self.value)))))


def _number_tensor(t: Trace, number: object, dtype: torch.dtype) -> StandIn:
    if type(number) in SYMBOLIC:
        return t.recorder.literal(from_numbers, number, dtype, None)
    tensor: StandIn = t.recorder.call(torch.tensor, (number,), {"dtype": dtype})
    return tensor


def operand_of(t: Trace, value: object) -> Operand:
    kind = t.type_of(value)
    if t.arrays.is_array(value):
        return Operand(t.arrays.tensor_of(value), kind is not np.ndarray)
    if kind in (bool, int, float, complex):
        return Operand(t.recorder.argument(value), is_scalar=True)
    if issubclass(kind, (np.number, np.bool_)):
        dtype = torch_dtype(np.dtype(kind))
        number = bool(t.realize(value)) if kind is np.bool_ else t.recorder.argument(value)
        return Operand(_number_tensor(t, number, dtype), is_scalar=True)
    if kind in (list, tuple, range, torch.Size):
        return _stacked(t, items_of(t, value))
    raise Unsupported(f"NumPy is given a {kind.__name__}", "Convert a tensor with .numpy().")


def _is_constant(t: Trace, value: object) -> bool:
    if t.type_of(value) in (list, tuple):
        return all(_is_constant(t, item) for item in items_of(t, value))
    value = peek(t, value)
    return is_number(value) and type(value) not in (LazyValue, *SYMBOLIC)


def _stacked(t: Trace, items: list[object]) -> Operand:
    if _is_constant(t, items):
        array = t.call_native(np.array, t.as_constant(items))
        if not array.size:
            return Operand(t.recorder.call(torch.empty, (array.shape,), {"dtype": torch_dtype(array.dtype)}))
        return Operand(t.recorder.call(torch.tensor, (array.tolist(),), {"dtype": torch_dtype(array.dtype)}))
    if len(items) > MAX_STACKED:
        raise Unsupported(f"an array is made of more than {MAX_STACKED} values that are not constants")
    parts = [operand_of(t, item).tensor(t) for item in items]
    dtype = torch_dtype(np.result_type(*[NUMPY_DTYPES[part.dtype] for part in parts]))
    cast = [t.recorder.call(torch.Tensor.to, (part, dtype), {}) for part in parts]
    return Operand(t.recorder.call(torch.stack, (cast,), {}))


def traced(tensor: StandIn, is_scalar: bool = False) -> TracedArray:
    return TracedArray(tensor, NUMPY_DTYPES[tensor.dtype].type if is_scalar else np.ndarray)


def assign(t: Trace, target: StandIn, value: Operand) -> None:
    """`target[...] = value`. As in NumPy, the value is read whole before any of it is written."""
    source = copied(t, value.tensor(t, target.dtype), target.dtype)
    if value.is_scalar and type(value.value) is StandIn:
        _require_in_range(t, value.value, source)
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = t.recorder.call(torch.select, (source, 0, 0), {})
    t.recorder.call(torch.Tensor.copy_, (target, source), {})


def _require_in_range(t: Trace, scalar: StandIn, cast: StandIn) -> None:
    """NumPy raises if a scalar does not fit the signed integers that it is stored in, though an array would wrap."""
    wanted = NUMPY_DTYPES[cast.dtype]
    if wanted.kind == "i" and not np.can_cast(NUMPY_DTYPES[scalar.dtype], wanted):
        whole = t.recorder.call(torch.trunc, (scalar,), {}) if scalar.is_floating_point() else scalar
        t.call(torch._assert, t.recorder.call(torch.eq, (cast, whole), {}), "")


def copied(t: Trace, tensor: StandIn, dtype: torch.dtype | None = None) -> StandIn:
    if tensor.is_complex() and dtype and not dtype.is_complex:
        raise Unsupported("complex numbers are stored in a real array")
    copy: StandIn = t.recorder.call(torch.Tensor.to, (tensor, dtype or tensor.dtype), {"copy": True})
    return copy
