"""`torch.tensor` and `linspace`, whose arguments torch would fix at their present values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import SYMBOLIC, TracedArray
from pycompile.capture.python_types import is_numpy_scalar
from pycompile.capture.pytorch.arrays import tensor_from_array
from pycompile.capture.registry import handler
from pycompile.graph import leaves_of
from pycompile.graph.literals import from_numbers, spaced

MAX_NUMBERS = 64  # each becomes a call of its own
REALS = (int, float, *SYMBOLIC)


def _inferred_dtype(t: Trace, data: object) -> torch.dtype | None:
    """That of a tensor of these numbers, or None if there is more to the data. NumPy's scalars keep their own.

    The recorder guards their types when it is given them.
    """
    real = t.heap.real(data)
    kind = real.kind if type(real) is TracedArray else type(real)
    if kind in (list, tuple):
        dtypes = {_inferred_dtype(t, item) for item in t.heap.contents(t.realize(data))}
        known = [dtype for dtype in dtypes if dtype]
        return functools.reduce(torch.promote_types, known) if known and None not in dtypes else None
    if is_numpy_scalar(kind):
        return getattr(torch, kind.__name__, None)
    if kind in (float, torch.SymFloat):
        return torch.get_default_dtype()
    return {bool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}.get(kind)


def _is_symbolic(given: object) -> bool:
    numbers = leaves_of(object, given)
    kinds = set(map(type, numbers))
    return len(numbers) <= MAX_NUMBERS and kinds <= {bool, *REALS} and not kinds.isdisjoint(SYMBOLIC)


def _tensor(function: Callable[..., object], t: Trace, /, *args: object, **kwargs: object) -> object:
    is_method = function is torch.Tensor.new_tensor
    like = t.realize(args[0]) if is_method and args else None
    options = t.recorder.arguments(kwargs)
    if len(args) == 1 and not is_method and options is not None and t.arrays.is_array(args[0]):
        return tensor_from_array(t, args[0], options, may_share=function is torch.as_tensor)
    if len(args) != 1 + is_method or options is None or (inferred := _inferred_dtype(t, args[-1])) is None:
        return t.recorder.call(function, args, kwargs)
    dtype = options.get("dtype") or getattr(like, "dtype", inferred)
    data = t.recorder.argument(args[-1])
    has_floats = any(type(number) in (float, torch.SymFloat) for number in leaves_of(object, data))
    is_exact = isinstance(dtype, torch.dtype) and (dtype.is_floating_point or (dtype == torch.int64 and not has_floats))
    if not (is_exact and _is_symbolic(data) and options.keys() <= {"dtype", "device"}):
        return t.recorder.call(function, args, options | {"dtype": dtype})
    return t.recorder.literal(from_numbers, data, dtype, options.get("device") or getattr(like, "device", None))


for _function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
    handler(_function)(functools.partial(_tensor, _function))


def _spaced(function: Callable[..., object], t: Trace, /, *args: object, **kwargs: object) -> object:
    positional = dict(zip(("start", "end", "steps", "base"), args, strict=False))
    given = t.recorder.arguments(positional | kwargs) or {}
    numbers = start, end, steps = [given.pop(name, None) for name in ("start", "end", "steps")]
    base = given.pop("base", 10.0) if function is torch.logspace else None
    dtype, device = given.pop("dtype", None) or torch.get_default_dtype(), given.pop("device", None)
    is_usual = len(args) <= 4 and positional.keys().isdisjoint(kwargs) and type(steps) in (int, torch.SymInt)
    is_usual &= not given and dtype in (torch.float32, torch.float64) and all(type(x) in REALS for x in numbers)
    if not (is_usual and _is_symbolic(numbers) and t.call(operator.gt, steps, 1)):
        return t.recorder.call(function, args, kwargs)
    if base is None:
        return t.recorder.literal(spaced, start, end, steps, dtype, device)
    exponents = t.recorder.literal(spaced, start, end, steps, torch.float64, device)
    return t.recorder.call(torch.Tensor.to, (t.recorder.call(torch.pow, (base, exponents), {}), dtype), {})


for _factory in (torch.linspace, torch.logspace):
    handler(_factory)(functools.partial(_spaced, _factory))
