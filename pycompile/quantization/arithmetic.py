"""What the stored integers and scales mean, and the products that use them.

Both operands of a product are float32 tensors written as integers times scales, which the compiler turns into an
integer GEMM. Gradients pass straight through the rounding of inputs.
"""

from __future__ import annotations

import contextlib
from typing import Protocol

import torch
from torch import Tensor

INT8_LIMIT = 127
INT4_OFFSET = 8  # what is added to a 4-bit integer to store it
LEAST_SCALE = torch.finfo(torch.float32).tiny  # its reciprocal is finite, so zeros round to zeros


def pack(integers: Tensor) -> Tensor:
    """Two integers in [-8, 7] to a byte, the first in the low half."""
    return (integers[..., 0::2] + 16 * integers[..., 1::2] + 17 * INT4_OFFSET).to(torch.uint8)


def dequantize(integers: Tensor, scales: Tensor, columns: Tensor | None = None) -> Tensor:
    """Rows in float32. Each of a row's scales serves an equal run of its elements.

    `columns` holds a further scale for each column, and then an offset.
    """
    if columns is not None:
        return dequantize(integers, scales) * columns[0] + columns[1]
    if integers.dtype == torch.uint8:
        values = torch.stack((integers & 15, integers >> 4), -1).flatten(-2).float() - INT4_OFFSET
    else:
        values = integers.float()
    if scales.shape[-1] == 1:
        return values * scales.float()
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float().unsqueeze(-1)).flatten(-2)


def dequantize_filters(integers: Tensor, scales: Tensor) -> Tensor:
    """[out, in, *kernel] from [out, *kernel, in]. It is contiguous, or the convolution's result would not be."""
    values = integers.movedim(-1, 1).to(torch.float32, memory_format=torch.contiguous_format)
    return values * scales.float().view(-1, *[1] * (values.ndim - 1))


def round_to_int8(x: Tensor, dim: int) -> Tensor:
    """The nearest multiples of a scale that `dim` shares. A NaN or an infinity makes all that share its scale NaN."""
    largest = x.abs().amax(dim, keepdim=True)
    scale = (largest / INT8_LIMIT + (largest - largest)).clamp_min(LEAST_SCALE)
    return (x * scale.reciprocal()).round().to(torch.int8).float() * scale


def _product(x: Tensor, integers: Tensor, scales: Tensor, group: int) -> Tensor:
    if group == x.shape[-1]:
        rounded = round_to_int8(x, -1)
    else:
        rounded = round_to_int8(x.unflatten(-1, (x.shape[-1] // group, group)), -1).flatten(-2)
    return torch.nn.functional.linear(rounded, dequantize(integers, scales))


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Product(torch.autograd.Function):
    """Keeps the integers for the backward, where autograd would keep the weight in float32."""

    generate_vmap_rule = True
    forward = staticmethod(_product)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1], inputs[2])

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad @ dequantize(*ctx.saved_tensors), None, None, None


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(round_to_int8)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, int], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a float layer gives for this input."""
    if not x.is_floating_point():
        raise RuntimeError(f"a quantized layer takes floating-point inputs, and was given {x.dtype}")
    return torch.get_autocast_dtype(x.device.type) if _is_autocast(x) and x.dtype != torch.float64 else x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else contextlib.nullcontext()


def linear(
    x: Tensor, integers: Tensor, scales: Tensor, columns: Tensor | None, bias: Tensor | None, group: int
) -> Tensor:
    """The input is rounded to int8, with a scale for each `group` of its features."""
    dtype = result_dtype(x)
    product = _Product.apply if x.requires_grad else _product
    # With more dimensions, ATen would multiply a transposed input as a batch, and repeat the weight.
    rows = x.float().reshape(-1, x.shape[-1])
    with without_autocast(x):
        result = product(rows if columns is None else rows * columns[0], integers, scales, group)
    if columns is not None:
        result = result + (rows * columns[1]).sum(1, keepdim=True)
    if bias is not None:
        result = result + bias.float()
    return result.to(dtype).view(*x.shape[:-1], result.shape[1])


def round_pixels(x: Tensor, channels: int) -> Tensor:
    """An image in float32, rounded to int8 with a scale for each pixel. `channels` is their dimension."""
    return (_StraightThrough.apply if x.requires_grad else round_to_int8)(x.float(), channels)
