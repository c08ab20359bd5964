"""The result of an elementwise operator. Eager says what its dtype is, and whether the call is allowed, on a probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from pycompile.graph import TensorMeta, leaves, map_leaves
from pycompile.prims import ops
from pycompile.prims.numbers import fits, limits
from pycompile.prims.registry import tensors_in
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import specialize

Numbers = dict[Expr | SymbolicFloat, float]  # a value for each symbolic one
REFUSALS = (RuntimeError, ValueError, OverflowError)


def _probe(op: OpOverload, args: Sequence[object], kwargs: dict[str, object], numbers: Numbers) -> torch.Tensor:
    """The operator's result for one element of each operand, and these values of the symbolic numbers."""

    def shrink(leaf: object) -> object:
        if isinstance(leaf, TensorMeta):
            return torch.ones((1,) * leaf.ndim, dtype=leaf.dtype, device=leaf.device)
        return numbers[leaf] if isinstance(leaf, (Expr, SymbolicFloat)) else leaf

    return op(*map_leaves(shrink, args), **map_leaves(shrink, kwargs))


def _ends(number: Expr | SymbolicFloat, dtype: torch.dtype) -> list[float]:
    """The extreme values that such a number has within the dtype. Zero is left out: kernels check their divisors."""
    low, high = limits(dtype)
    if isinstance(number, SymbolicFloat):
        return [float(low or 1), float(high)]
    return [int(max(low, -(2**63)) or 1), int(min(high, 2**63 - 1))]


def _accepted_value(
    probe: Callable[[Numbers], object], number: Expr | SymbolicFloat, dtypes: Sequence[torch.dtype]
) -> float:
    """A value that stands for all that the guards let through.

    They let through the widest range of a dtype whose ends eager accepts, or else the present value alone.
    """
    for dtype in dtypes:
        try:
            for end in _ends(number, dtype):
                probe({number: end})
        except REFUSALS:
            continue
        if fits(number, dtype):
            return 1.0 if isinstance(number, SymbolicFloat) else 1
    return float(number) if isinstance(number, SymbolicFloat) else specialize(number)


def infer_pointwise(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> TensorMeta:
    tensors = tensors_in((args, kwargs))
    numbers: Numbers = {
        leaf: 1.0 if isinstance(leaf, SymbolicFloat) else 1
        for leaf in leaves((args, kwargs))
        if isinstance(leaf, (Expr, SymbolicFloat))
    }

    def probe(changed: Numbers) -> torch.Tensor:
        return _probe(op, args, kwargs, numbers | changed)

    if numbers:
        dtypes = {torch.float64, torch.float32, *[x.dtype for x in tensors]} - {torch.bool}
        widest_first = sorted(dtypes, key=lambda dtype: -limits(dtype)[1])
        for number in numbers:
            numbers[number] = _accepted_value(probe, number, widest_first)
    result = probe({})
    return TensorMeta((), result.dtype, result.device, ()).like(ops.broadcast_shapes(*[x.shape for x in tensors]))
