"""Matrix products, convolution and attention. A bias is split off, to fuse with whatever follows."""

from __future__ import annotations

import operator
from typing import Any

import torch

from pycompile.graph import TensorMeta
from pycompile.prims import ops
from pycompile.prims.core import Value, compute_dtype, require
from pycompile.prims.decompositions.arithmetic import scaled
from pycompile.prims.decompositions.helpers import along, aten, is_float, keep_dims, per_dimension, reduce, wrap_dim
from pycompile.prims.numbers import as_float, fits
from pycompile.prims.registry import decomposes, decomposes_static, format_of, in_format, is_channels_last
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, product
from pycompile.symbolic.scope import at_most, depends_on_data, equal, less, same_shape, specialize
from pycompile.symbolic.strides import channels_last_order, preserved, resembles_channels_last

SMALL_TRILINEAR = 1 << 20


def _products(rank: int, plain: Any, with_bias: Any) -> None:
    @decomposes(plain)
    def product(a: Value, b: Value) -> Value:
        require(a.ndim == rank)
        return ops.matmul(a, b).to(a.dtype)

    @decomposes(with_bias)
    def add_product(bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
        require(a.ndim == rank and bias.dtype == a.dtype)
        return _added(bias, ops.matmul(a, b), beta, alpha)


_products(2, aten.mm.default, aten.addmm.default)
_products(3, aten.bmm.default, aten.baddbmm.default)


@decomposes(aten._int_mm.default)
def integer_product(a: Value, b: Value) -> Value:
    require(a.device.type == "cpu")  # a GPU's kernel rejects many shapes
    return ops.integer_matmul(a, b)


@decomposes(aten._weight_int8pack_mm.default)
def product_with_int8_weights(x: Value, weight: Value, scales: Value) -> Value:
    require(x.ndim == weight.ndim == 2 and weight.dtype == torch.int8 and scales.dtype == x.dtype and is_float(x))
    require(same_shape(scales.shape, weight.shape[:1]) and x.dtype != torch.float64)
    return (ops.matmul(x, ops.permute(weight.to(x.dtype), (1, 0))) * scales.widened()).to(x.dtype)


@decomposes(aten.mv)
def matrix_times_vector(matrix: Value, vector: Value) -> Value:
    require(matrix.ndim == 2 and vector.ndim == 1)
    return ops.select(ops.matmul(matrix, ops.unsqueeze(vector, 1)), 1, 0).to(matrix.dtype)


@decomposes(aten.dot, aten.vdot)
def dot(a: Value, b: Value) -> Value:
    require(a.ndim == 1 and same_shape(a.shape, b.shape) and a.dtype == b.dtype)
    return ops.sum(a.widened() * b.widened(), (0,)).to(a.dtype)


@decomposes(aten._euclidean_dist.default)
def distances(a: Value, b: Value) -> Value:
    """Between the rows of two matrices, by way of their product, as in eager."""
    require(a.ndim in (2, 3) and a.ndim == b.ndim and a.dtype in (torch.float32, torch.float64))
    last = a.ndim - 1
    products = ops.matmul(a, ops.permute(b, (*range(last - 1), last, last - 1)))
    squares = reduce(ops.sum, a * a, [last]) + ops.unsqueeze(ops.sum(b * b, (last,)), last - 1)
    return ops.sqrt(ops.maximum(squares - 2 * products, 0))


def convolved(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """ATen makes a line an image of height 1. The input is made contiguous, so only the weight's layout counts."""
    if result.ndim != 3:
        return format_of("input", "weight")(result, arguments)
    (outputs, inputs, taps), steps = arguments["weight"].shape, arguments["weight"].strides
    is_last = resembles_channels_last((outputs, inputs, 1, taps), (*steps[:2], taps * steps[2], steps[2]))
    return in_format(result, is_last)


class Window(NamedTuple):
    """A convolution's arguments after its tensors, and how eager has the library compute it."""

    stride: tuple[Size, ...]
    padding: tuple[Size, ...]
    dilation: tuple[Size, ...]
    transposed: bool
    output_padding: tuple[Size, ...]
    groups: int
    is_gradient: bool = False  # of the input of a convolution that goes the other way
    channels_last: bool = False

    @classmethod
    def of(cls, x: Value, weight: Value, *options: Any) -> Window:
        """Of two or three dimensions: a line is an image of height 1."""
        require(is_float(x) and x.ndim in (3, 4, 5) and 0 not in x.shape)
        stride, padding, dilation, transposed, extra, groups = options
        stride, padding, dilation, extra = (
            (neutral,) * (x.ndim == 3) + per_dimension(values, x.ndim - 2)
            for values, neutral in ((stride, 1), (padding, 0), (dilation, 1), (extra, 0))
        )
        require(all(less(0, n) for n in (groups, *stride, *dilation)))
        require(all(at_most(0, n) for n in (*padding, *extra)) and all(map(less, extra, stride)))
        stride, dilation = tuple(map(specialize, stride)), tuple(map(specialize, dilation))
        channels_last = x.ndim > 3 and (is_channels_last(x.meta) or is_channels_last(weight.meta))
        return cls(stride, padding, dilation, transposed, extra, specialize(groups), channels_last=channels_last)


def _as_image(x: Value) -> Value:
    return ops.unsqueeze(x, 2) if x.ndim == 3 else x


def _like(result: Value, model: Value) -> Value:
    return (result if result.ndim == model.ndim else ops.select(result, 2, 0)).to(model.dtype)


def _convolve(x: Value, weight: Value, window: Window) -> Value:
    result = ops.convolution(x, weight, *window)
    may_be_empty = depends_on_data(result.shape[0]) and not window.is_gradient  # as a batch of detections often is
    require(all(less(0, size) for size in result.shape[may_be_empty:]))
    sizes, taps = x.shape[2:], weight.shape[2:]
    is_tiled = all(n == 1 or k == s for n, k, s in zip(sizes, taps, window.stride, strict=True))
    is_plain = window.groups == 1 and set(window.dilation) == {1} and {*window.padding, *window.output_padding} == {0}
    if not (window.transposed and is_tiled and is_plain):
        return result
    # Each pixel becomes a patch that no other overlaps.
    rank, pixels = len(sizes), ops.permute(x, channels_last_order(x.ndim))
    patches = ops.matmul(
        ops.reshape(pixels, (product(pixels.shape[:-1]), x.shape[1])),
        ops.reshape(weight, (x.shape[1], product(weight.shape[1:]))),
    )
    patches = ops.reshape(patches, (*pixels.shape[:-1], *weight.shape[1:]))
    interleaved = [dim for axis in range(rank) for dim in (1 + axis, rank + 2 + axis)]
    return ops.reshape(ops.permute(patches, (0, rank + 1, *interleaved)), result.shape)


@decomposes(aten.convolution, layout=convolved)
def convolution(x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    require(x.ndim == weight.ndim and 0 not in weight.shape)
    result = _convolve(_as_image(x), _as_image(weight), Window.of(x, weight, *options))
    require(bias is None or (bias.dtype == x.dtype and same_shape(bias.shape, result.shape[1:2])))
    return _like(result if bias is None else result + along(bias.widened(), 1, result.ndim), x)


@decomposes(aten.convolution_backward, layout=convolved)
def convolution_backward(
    grad: Value, x: Value, weight: Value, bias_shape: Any, *options: Any
) -> tuple[Value | None, ...]:
    """The input's gradient is the convolution the other way round."""
    window, (slope, image, kernel) = Window.of(x, weight, *options[:-1]), map(_as_image, (grad, x, weight))
    reverse = window._replace(
        transposed=not window.transposed, output_padding=(0,) * len(window.stride), is_gradient=True
    )
    if reverse.transposed:
        covered = ops.convolution(slope, kernel, *reverse).shape
        reverse = reverse._replace(output_padding=tuple(map(operator.sub, image.shape[2:], covered[2:])))
    small, large = (image, slope) if window.transposed else (slope, image)
    gradients = (
        _like(ops.reshape(_convolve(slope, kernel, reverse), image.shape), x),
        _like(
            ops.weight_gradient(small, large, kernel.shape, *window[:3], window.groups, window.channels_last), weight
        ),
        ops.sum(grad.widened(), (0, *range(2, x.ndim))).to(grad.dtype),
    )
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, options[-1], strict=True))


def attended(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """For the result of attention, and for the logarithms of its softmax's sums."""
    query = arguments["query"]
    if result.ndim < query.ndim:
        return result.like(result.shape, order=(0, 2, 1))
    return result._replace(strides=preserved(query.shape, query.strides), offset=0)


def _added(bias: Value, product: Value, beta: Any, alpha: Any) -> Value:
    require(is_float(bias) and fits(alpha, compute_dtype(bias.dtype)) and fits(beta, compute_dtype(bias.dtype)))
    alpha, beta = as_float(alpha), as_float(beta)
    require(alpha != 0)  # a factor of zero hides NaNs
    # A library may round the product before `alpha` brings it into float16's range. ATen's own call scales first.
    require(alpha == 1 or bias.dtype != torch.float16)
    result: Value = scaled(product, alpha)
    spread = ops.broadcast_to(bias.widened(), result.shape)
    return (result if beta == 0 else result + scaled(spread, beta)).to(bias.dtype)


@decomposes_static(aten.addmv)
def add_matrix_times_vector(bias: Value, matrix: Value, vector: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return _added(bias, ops.select(ops.matmul(matrix, ops.unsqueeze(vector, 1)), 1, 0), beta, alpha)


@decomposes_static(aten.addbmm)
def add_products(bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return _added(bias, ops.sum(ops.matmul(a, b), (0,)), beta, alpha)


@decomposes_static(aten.addr)
def add_outer_product(bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return _added(bias, ops.unsqueeze(a.widened(), 1) * b.widened(), beta, alpha)


@decomposes_static(aten.linalg_cross)
def cross(a: Value, b: Value, dim: int = -1) -> Value:
    dim = wrap_dim(dim, a.ndim)
    require(equal(a.shape[dim], 3) and equal(b.shape[dim], 3))
    xs, ys = ([ops.narrow(x.widened(), dim, at % 3, 1, 1) for at in range(5)] for x in (a, b))
    return ops.cat([(xs[at + 1] * ys[at + 2] - xs[at + 2] * ys[at + 1]).to(a.dtype) for at in range(3)], dim)


@decomposes_static(aten._trilinear)
def trilinear(*args: Any) -> Value:
    """The product of three tensors with dimensions inserted, summed. Past a small size, ATen's products are faster."""
    factors = [keep_dims(x.widened(), sorted(inserted)) for x, inserted in zip(args[:3], args[3:6], strict=True)]
    terms = factors[0] * factors[1] * factors[2]
    require(at_most(terms.meta.numel, SMALL_TRILINEAR))
    return reduce(ops.sum, terms, sorted(args[6]), False).to(args[0].dtype)


# Attention whose scores are any function of the products of queries and keys. The result is `softmax(scores) @ value`.
# The other operands let a template compute the scores itself, and leave out the blocks in which none is visible.
VISIBILITY_BLOCK = 32
_LIBRARY = torch.library.Library("pycompile", "DEF")
_LIBRARY.define(
    "flex_attention(Tensor scores, Tensor products, Tensor query, Tensor key, Tensor value, Tensor visible) -> Tensor"
)
_LIBRARY.impl("flex_attention", ops.flex_attention.impl, "CompositeExplicitAutograd")
flex_attention_op: Any = torch.ops.pycompile.flex_attention.default
decomposes(flex_attention_op)(ops.flex_attention)
