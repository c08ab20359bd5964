"""What generated Triton kernels are written in. 16-bit floats are computed with as float32.

Triton's interpreter lacks libdevice, truncates when it narrows to bfloat16, and is slow at reductions other than its
own. It gets its own definitions of what that touches.
"""

import types
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice as library

if triton.knobs.runtime.interpret:
    from triton.runtime.interpreter import TensorHandle

    def _through_torch(function: Any) -> Any:
        def call(*operands: Any) -> Any:
            like = operands[0] + sum(tl.zeros_like(other) for other in operands[1:])
            values = function(*[torch.from_numpy(operand.handle.data.copy()) for operand in operands])
            return tl.tensor(TensorHandle(values.numpy(), like.handle.dtype), like.type)

        return call

    _NAMES = (
        "exp exp2 expm1 log log2 log10 log1p erf erfc lgamma sin cos tan asin acos atan atan2 sinh cosh tanh".split()
    )
    _NAMES += "asinh acosh atanh hypot pow fmod copysign trunc".split()
    library = types.SimpleNamespace(
        rint=_through_torch(torch.round), **{name: _through_torch(getattr(torch, name)) for name in _NAMES}
    )

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def floordiv(a: Any, b: Any) -> Any:
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0)))


@triton.jit
def maximum(a: Any, b: Any) -> Any:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: Any, b: Any) -> Any:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a: Any, b: Any) -> Any:
    return a * b


@triton.jit
def largest(x: Any) -> Any:
    """Along each row. `tl.max` skips NaNs."""
    if INTERPRETED:
        result = tl.max(x, 1) + tl.sum(tl.where(x != x, x, 0), 1)
    else:
        result = tl.reduce(x, 1, maximum)
    return result


@triton.jit
def smallest(x: Any) -> Any:
    if INTERPRETED:
        result = tl.min(x, 1) + tl.sum(tl.where(x != x, x, 0), 1)
    else:
        result = tl.reduce(x, 1, minimum)
    return result


@triton.jit
def as_bfloat16(x: Any) -> Any:
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))
    else:
        result = x.to(tl.bfloat16).to(tl.float32)
    return result


@triton.jit
def add_product(total: Any, a: Any, b: Any, dtype: tl.constexpr) -> Any:
    if INTERPRETED:
        result = tl.dot(a, b, total)
    else:
        result = tl.dot(a.to(dtype), b.to(dtype), total, input_precision="ieee")
    return result


@triton.jit
def add_exponentials(peak: Any, total: Any, x: Any, mask: Any) -> Any:
    """Keeps `total` the sum of exp(x - peak) in each lane, while `peak` rises."""
    higher = maximum(peak, x)
    shift = tl.where(tl.abs(higher) == float("inf"), 0, higher)
    more = total * library.exp(tl.where(peak == higher, 0, peak - shift)) + library.exp(x - shift)
    return tl.where(mask, higher, peak), tl.where(mask, more, total)


@triton.jit
def add_deviations(count: Any, mean: Any, total: Any, x: Any, mask: Any) -> Any:
    """Welford's update of the sum of squared deviations in each lane."""
    moved = mean + (x - mean) / (count + 1)
    more = total + (x - mean) * (x - moved)
    return tl.where(mask, count + 1, count), tl.where(mask, moved, mean), tl.where(mask, more, total)


@triton.jit
def divisor(x: Any, mask: Any, fault: Any) -> Any:
    """Eager raises for a zero on the CPU, and lets it pass on a GPU."""
    if INTERPRETED:
        tl.store(fault + tl.zeros_like((mask & (x == 0)).to(tl.int32)), 1, mask & (x == 0))
    return tl.where(x == 0, 1, x).to(x.dtype)


@triton.jit
def checked(index: Any, size: Any, mask: Any, fault: Any) -> Any:
    is_inside = (index >= 0) & (index < size)
    if INTERPRETED:
        tl.store(fault + tl.zeros_like((mask & is_inside).to(tl.int32)), 1, mask & ~is_inside)
    else:
        tl.device_assert(is_inside | ~mask, "index out of range")
    return tl.where(is_inside, index, 0)
