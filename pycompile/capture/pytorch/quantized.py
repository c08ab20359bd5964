"""The linear layers of `quantize_dynamic`, whose weights only their library can read, as products of integers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import TailCall, handler
from pycompile.errors import Unsupported

ENGINES = ("x86", "fbgemm")  # the others round the activations in ways of their own
LEVELS = 127  # of an activation, under `reduce_range`
SMALLEST_SCALE = 6.1e-5


def _linear(x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None) -> Tensor:
    """Rounds all of `x` to one grid that holds zero, as the library does. Less the zero point, it fits an int8."""
    rows = x.reshape(-1, x.shape[-1])
    low, high = rows.amin().clamp(max=0).double(), rows.amax().clamp(min=0).double()
    scale = ((high - low) / LEVELS).float()
    scale = torch.where(scale.reciprocal().isinf(), 0.1, scale)
    widened = scale.clamp(min=SMALLEST_SCALE)
    low = low * (widened / scale)
    zero_point = (-low / widened).round().clamp(0, LEVELS).float()
    steps = ((rows * widened.reciprocal()).round() + zero_point).clamp(0, 255) - zero_point
    steps = steps.to(torch.int8)
    sums = torch._int_mm(steps, weight.t())
    if zero_points is not None:
        sums = sums - steps.sum(1, keepdim=True, dtype=torch.int32) * zero_points
    result = sums.float() * (widened * scales)
    return (result if bias is None else result + bias).view(*x.shape[:-1], weight.shape[0])


@handler(torch.ops.quantized.linear_dynamic, torch.ops.quantized.linear_dynamic.default)
def linear_dynamic(t: Trace, x: Any, packed: object, reduce_range: object = False) -> object:
    x = t.realize(x)
    is_usual = (
        t.type_of(x) is torch.Tensor and t.call(getattr, x, "dtype") is torch.float32 and x.ndim > 1 and x.numel()
    )
    engine = t.realize(t.heap.guard_call(queries.quantized_engine))
    if not (is_usual and x.is_cpu and t.as_constant(reduce_range) and engine in ENGINES):
        raise Unsupported("a dynamically quantized layer with unusual activations, or for another engine than x86")
    parts = t.realize(t.heap.guard_call(queries.unpacked_linear, packed))
    return TailCall(_linear, (t.call(Tensor.detach, x) if x.requires_grad else x, *parts))
