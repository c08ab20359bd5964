"""The ATen calls that can raise because of the values in their tensors. They run even if their result is unused."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

# Tensors of positions, by their names in the schemas.
POSITION_ARGUMENTS = frozenset("index indices offsets pivots LU_pivots sorter lengths targets".split())
# Other operators that refuse some values.
VALIDATING = frozenset(
    "nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward binary_cross_entropy "
    "masked_fill masked_scatter multinomial repeat_interleave histc histogram cholesky cholesky_inverse linalg_eig "
    "_linalg_eigvals _linalg_eigh _linalg_svd linalg_pinv linalg_lstsq "
    "fake_quantize_per_channel_affine_cachemask".split()
)
DIVISIONS = frozenset("div floor_divide fmod remainder".split())


def _name(op: torch._ops.OpOverload) -> str:
    return op._schema.name.removeprefix("aten::").removesuffix("_")


@functools.cache
def validates_values(op: torch._ops.OpOverload) -> bool:
    """Whether the operator refuses some values of its tensors, whatever their dtypes."""
    tensors = {
        argument.name for argument in op._schema.arguments if "Tensor" in str(argument.type) and not argument.is_out
    }
    return _name(op) in VALIDATING or not op._schema.returns or not POSITION_ARGUMENTS.isdisjoint(tensors)


def refuses_zeros(op: torch._ops.OpOverload) -> bool:
    """Whether the operator asserts that a tensor is true, or takes pivots, which count from one."""
    return "assert" in _name(op) or any(argument.name.endswith("pivots") for argument in op._schema.arguments)


def may_fail(op: torch._ops.OpOverload, args: Sequence[object], result: object) -> bool:
    """Whether a call can raise for some values of its tensors. `result` is its metadata."""
    if _name(op) in DIVISIONS:
        is_integer = hasattr(result, "dtype") and not (result.dtype.is_floating_point or result.dtype.is_complex)
        return is_integer and not isinstance(args[1], int)  # a constant zero is refused while tracing
    return validates_values(op)
