"""What generated Triton kernels are written in. 16-bit floats are computed with as float32.

Triton's interpreter lacks libdevice, truncates when it narrows to bfloat16, and is slow at reductions other than its
own. It gets its own definitions of what that touches.
"""

import math
import types
from collections.abc import Callable

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.extra import libdevice as library
from triton.language.semantic import TritonSemantic

if triton.knobs.runtime.interpret:
    import numpy as np
    from triton.runtime.interpreter import TensorHandle

    def _stand_in(function: Callable[..., np.ndarray]) -> Callable[..., tl.tensor]:
        def call(*operands: tl.tensor) -> tl.tensor:
            arrays = np.broadcast_arrays(*[operand.handle.data for operand in operands])
            values = function(*[array.astype(np.float64) for array in arrays]).astype(arrays[0].dtype)
            return tl.tensor(
                TensorHandle(values, operands[0].dtype), tl.block_type(operands[0].dtype, list(values.shape))
            )

        return call

    def _lgamma(x: float) -> float:
        return math.inf if (x <= 0 and x % 1 == 0) or abs(x) > 1e305 else math.lgamma(x)

    _SAME = "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fmod copysign trunc rint".split()
    _FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {name: getattr(np, name) for name in _SAME} | {"pow": np.power}
    _FUNCTIONS |= {f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()}
    _FUNCTIONS |= {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc), "lgamma": np.vectorize(_lgamma)}
    library = types.SimpleNamespace(**{name: _stand_in(function) for name, function in _FUNCTIONS.items()})

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FEW_PROGRAMS = tl.constexpr(200)  # leave room on every multiprocessor


@tl.core.builtin
def _starts_early(_semantic: TritonSemantic) -> tl.constexpr:
    """Triton's own test of the target asks the current device, which may not be the one that is compiled for."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def wait_for_earlier_kernels() -> None:
    """Programmatic dependent launch: a kernel is started early, and calls this before it touches any memory.

    It returns when the kernel before has ended, and so all before that. The next one may then be started in its turn,
    unless this one fills the GPU: its programs would crowd onto the multiprocessors that are the first to have room.
    """
    if not INTERPRETED and _starts_early():
        cuda.gdc_wait()
        if tl.num_programs(0) <= FEW_PROGRAMS:
            cuda.gdc_launch_dependents()


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0)))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Along each row. `tl.max` skips NaNs."""
    if INTERPRETED:
        result = tl.max(x, 1) + tl.sum(tl.where(x != x, x, 0), 1)
    else:
        result = tl.reduce(x, 1, maximum)
    return result


@triton.jit
def smallest(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.min(x, 1) + tl.sum(tl.where(x != x, x, 0), 1)
    else:
        result = tl.reduce(x, 1, minimum)
    return result


@triton.jit
def as_bfloat16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))
    else:
        result = x.to(tl.bfloat16).to(tl.float32)
    return result


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        result = tl.dot(a.to(dtype), b.to(dtype), total, input_precision="ieee")
    return result


@triton.jit
def widened(total: tl.tensor, index_type: tl.constexpr) -> tl.tensor:
    """A kernel's wide variant, which has 64-bit indices, also sums in 64 bits."""
    if index_type == tl.int64:
        total = total.to(tl.float64)
    return total


@triton.jit
def add_exponentials(peak: tl.tensor, total: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Keeps `total` the sum of exp(x - peak) in each lane, while `peak` rises."""
    ratio = library.exp(tl.where(x == peak, 0, 0 - tl.abs(x - peak)))  # equal infinities have no difference
    more = tl.where(x > peak, total * ratio + 1, total + ratio)
    return tl.where(mask, maximum(peak, x), peak), tl.where(mask, more, total)


@triton.jit
def add_deviations(
    count: tl.tensor, mean: tl.tensor, total: tl.tensor, x: tl.tensor, mask: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Welford's update of the sum of squared deviations in each lane.

    A lane that is not masked has had a term in each step so far, so all share one division.
    """
    terms = tl.full([1, 1], step + 1, count.dtype)
    moved = mean + (x - mean) * (1 / terms)
    more = total + (x - mean) * (x - moved)
    return tl.where(mask, terms, count), tl.where(mask, moved, mean), tl.where(mask, more, total)


@triton.jit
def divisor(x: tl.tensor, mask: tl.tensor, fault: tl.tensor) -> tl.tensor:
    """Eager raises for a zero on the CPU, and lets it pass on a GPU."""
    if INTERPRETED:
        tl.store(fault + tl.zeros_like((mask & (x == 0)).to(tl.int32)), 1, mask & (x == 0))
    return tl.where(x == 0, 1, x).to(x.dtype)


@triton.jit
def bounds_check(index: tl.tensor, size: tl.tensor, mask: tl.tensor, fault: tl.tensor) -> tl.tensor:
    is_inside = (index >= 0) & (index < size)
    if INTERPRETED:
        tl.store(fault + tl.zeros_like((mask & is_inside).to(tl.int32)), 1, mask & ~is_inside)
    else:
        tl.device_assert(is_inside | ~mask, "index out of range")
    return tl.where(is_inside, index, 0)
