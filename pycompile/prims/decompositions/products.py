"""Matrix products and convolution. A bias is split off, to fuse with whatever follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.arithmetic import scaled
from pycompile.prims.decompositions.helpers import along, aten, is_float, per_dimension
from pycompile.prims.registry import contiguous, decomposes, format_of
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import at_most, less, same_shape


def _rounds_each_step(x: Value) -> bool:
    """In 16 bits, a separate bias would round twice where eager rounds once."""
    return x.dtype != x.widened().dtype


def _products(rank: int, plain: Any, with_bias: Any) -> None:
    @decomposes(plain)
    def product(a: Value, b: Value) -> Value:
        require(a.ndim == rank)
        return ops.matmul(a, b)

    @decomposes(with_bias)
    def add_product(bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
        require(is_float(a) and bias.dtype == a.dtype and alpha != 0 and not _rounds_each_step(a))
        result: Value = scaled(product(a, b), alpha)
        bias = ops.broadcast_to(bias, result.shape)
        return result if beta == 0 else result + scaled(bias, beta)


_products(2, aten.mm.default, aten.addmm.default)
_products(3, aten.bmm.default, aten.baddbmm.default)


@decomposes(aten.mv)
def matrix_times_vector(matrix: Value, vector: Value) -> Value:
    require(matrix.ndim == 2 and vector.ndim == 1)
    return ops.select(ops.matmul(matrix, ops.unsqueeze(vector, 1)), 1, 0)


@decomposes(aten.dot)
def dot(a: Value, b: Value) -> Value:
    require(a.ndim == 1 and same_shape(a.shape, b.shape) and a.dtype == b.dtype)
    return ops.sum(a.widened() * b.widened(), (0,)).to(a.dtype)


def convolved(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    return (format_of("input", "weight") if result.ndim > 3 else contiguous)(result, arguments)


@decomposes(aten.convolution, layout=convolved)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: int,
) -> Value:
    require(is_float(x) and x.ndim in (3, 4, 5) and groups > 0 and 0 not in x.shape)
    stride, padding, dilation, output_padding = (
        per_dimension(values, x.ndim - 2) for values in (stride, padding, dilation, output_padding)
    )
    require(all(less(0, n) for n in (*stride, *dilation)) and all(at_most(0, n) for n in padding))
    inside = bias if _rounds_each_step(x) else None
    result = ops.convolution(x, weight, inside, stride, padding, dilation, transposed, output_padding, groups)
    require(all(less(0, size) for size in result.shape))
    require(bias is None or (bias.dtype == x.dtype and same_shape(bias.shape, result.shape[1:2])))
    return result if bias is inside or bias is None else result + along(bias, 1, x.ndim)


@decomposes(aten.convolution_backward, layout=convolved)
def convolution_backward(
    grad: Value, x: Value, weight: Value, bias_shape: Any, *options: Any
) -> tuple[Value | None, ...]:
    require(is_float(x) and 0 not in x.shape)
    stride, padding, dilation, transposed, output_padding, groups, mask = options
    spatial = [per_dimension(values, x.ndim - 2) for values in (stride, padding, dilation, output_padding)]
    options = (*spatial[:3], transposed, spatial[3], groups)
    gradients = (
        ops.input_gradient(grad, weight, x.shape, *options),
        ops.weight_gradient(grad, x, weight.shape, *options),
        ops.sum(grad.widened(), (0, *range(2, x.ndim))).to(grad.dtype),
    )
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True))
