"""The quantized layers. Pickles name this module, its classes and their attributes, so none may be renamed.

A layer is quantized by changing its class, so hooks and references to it stay good, and it is still an instance of the
class that it had.
"""

from __future__ import annotations

import functools
import math
import pkgutil
import types
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from pycompile.quantization import arithmetic
from pycompile.quantization.weights import READ_ONLY, ReadOnlyWeight

FORMAT = 1
STORED = ("weight_format", "weight_integers", "weight_scales", "weight_columns")
SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _check_format(version: float) -> None:
    if version != FORMAT:
        raise ValueError(f"these quantized weights have format {version:g}, and this pycompile reads format {FORMAT}")


class QuantizedLayer(nn.Module):
    # These are parameters, as those stay tied when they are moved, and `freezing` takes them for constants.
    weight_format: (
        nn.Parameter
    )  # FORMAT, in the dtype that the float weight would have. As the first, it is the model's.
    weight_integers: nn.Parameter
    weight_scales: nn.Parameter
    weight_columns: nn.Parameter | None  # of a head
    weight_shape: tuple[int, ...]  # of the float weight
    input_group: int
    precision: str  # as asked for
    pickle_format: int

    @staticmethod
    def as_stored(weight: Tensor) -> Tensor:
        """A view of the float weight, with its outputs first and its inputs last."""
        return weight

    def _in_float32(self) -> Tensor:
        return arithmetic.dequantize(self.weight_integers, self.weight_scales, self.weight_columns)

    def dequantized(self) -> Tensor:
        return self._in_float32().to(self.weight_format.dtype)

    @property
    def weight(self) -> Tensor:
        """For code that reads the weight and does not call the layer."""
        if torch.compiler.is_compiling():
            return self.dequantized()
        return ReadOnlyWeight.of(self, self.weight_format.new_full((), torch.nan).expand(self.weight_shape))

    @weight.setter
    def weight(self, value: Tensor) -> None:
        """Ties this layer to another quantized one."""
        other = value.source if isinstance(value, ReadOnlyWeight) else None
        if not (isinstance(other, QuantizedLayer) and other.as_stored is self.as_stored):
            raise RuntimeError(READ_ONLY)
        self._parameters.update({key: other._parameters[key] for key in STORED})
        self.weight_shape = other.weight_shape

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name == "weight":  # Module would register a parameter, and pass by the property
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Conversions move the scales, and do not round them."""

        def convert(x: Tensor) -> Tensor:
            result = fn(x)
            is_scale = x is self.weight_scales or x is self.weight_columns
            return x.to(result.device) if is_scale and result.dtype != x.dtype else result

        return super()._apply(convert, recurse)

    def __setstate__(self, state: dict[str, int]) -> None:
        _check_format(state["pickle_format"])
        super().__setstate__(state)

    def _fits(self, integers: Tensor, scales: Tensor) -> bool:
        outputs, *rest = self.as_stored(torch.empty(self.weight_shape, device="meta")).shape
        shapes = {torch.int8: (outputs, *rest), torch.uint8: (outputs, rest[0] / 2)}
        groups = scales.shape[-1] if len(rest) == 1 and scales.numel() > 1 else 1
        are_scales = (
            scales.dtype in SCALE_DTYPES and scales.shape == (outputs, groups) and math.prod(rest) % groups == 0
        )
        return are_scales and integers.shape == shapes.get(integers.dtype) and integers.ndim == 1 + len(rest)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        """Takes on the checkpoint's precision and groups, which another release may have chosen otherwise."""
        version, integers, scales, columns = (state.get(prefix + key) for key in STORED)
        if version is not None and not version.is_meta:
            _check_format(version.item())
        if integers is not None and scales is not None:
            if not self._fits(integers, scales) or (columns is None) != (self.weight_columns is None):
                found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (integers, scales, columns) if x is not None)
                raise ValueError(f"{prefix}weight has shape {list(self.weight_shape)}, which {found} do not make")
            for own, given in ((self.weight_integers, integers), (self.weight_scales, scales)):
                if (own.shape, own.dtype) != (given.shape, given.dtype):
                    own.data = own.new_empty(given.shape, dtype=given.dtype)
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        stored = "int4" if self.weight_integers.dtype == torch.uint8 else "int8"
        return ", ".join(filter(None, [super().extra_repr(), stored]))


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight_integers, self.weight_scales, self.weight_columns
        return arithmetic.linear(input, *weight, self.bias, self.input_group)


class QuantizedTransposedLinear(QuantizedLayer):
    """For a linear layer of another library, whose weight is [in, out]."""

    bias: Tensor

    @staticmethod
    def as_stored(weight: Tensor) -> Tensor:
        return weight.T

    def _in_float32(self) -> Tensor:
        return super()._in_float32().T

    def forward(self, x: Tensor) -> Tensor:
        return arithmetic.linear(x, self.weight_integers, self.weight_scales, None, self.bias, self.input_group)


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = torch.embedding(self.weight_integers, input), torch.embedding(self.weight_scales, input)
        return arithmetic.dequantize(*rows, self.weight_columns).to(self.weight_format.dtype)


class _Convolution(QuantizedLayer, _ConvNd):
    @staticmethod
    def as_stored(weight: Tensor) -> Tensor:
        return weight.movedim(1, -1)

    def _in_float32(self) -> Tensor:
        return arithmetic.dequantize_filters(self.weight_integers, self.weight_scales)

    def _convolve(self, x: Tensor, convolution: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
        dtype = arithmetic.result_dtype(x)
        with arithmetic.without_autocast(x):
            rounded = arithmetic.round_pixels(x, -1 - len(self.kernel_size))
            return convolution(rounded, self._in_float32(), None if self.bias is None else self.bias.float()).to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, self._conv_forward)


class _TransposedConvolution(_Convolution, _ConvTransposeNd):
    @staticmethod
    def as_stored(weight: Tensor) -> Tensor:
        return weight.movedim(0, -1)

    def _in_float32(self) -> Tensor:
        return super()._in_float32().transpose(0, 1)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        function = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[rank - 1]
        geometry = self.stride, self.padding, self.kernel_size, rank, self.dilation
        extra = self._output_padding(input, output_size, *geometry)  # type: ignore[arg-type]
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return self._convolve(input, lambda x, weight, bias: function(x, weight, bias, *options))  # type: ignore[arg-type]


class QuantizedConv1d(_Convolution, nn.Conv1d): ...


class QuantizedConv2d(_Convolution, nn.Conv2d): ...


class QuantizedConv3d(_Convolution, nn.Conv3d): ...


class QuantizedConvTranspose1d(_TransposedConvolution, nn.ConvTranspose1d): ...


class QuantizedConvTranspose2d(_TransposedConvolution, nn.ConvTranspose2d): ...


class QuantizedConvTranspose3d(_TransposedConvolution, nn.ConvTranspose3d): ...


QUANTIZED: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QuantizedLinear,
    nn.Embedding: QuantizedEmbedding,
    nn.Conv1d: QuantizedConv1d,
    nn.Conv2d: QuantizedConv2d,
    nn.Conv3d: QuantizedConv3d,
    nn.ConvTranspose1d: QuantizedConvTranspose1d,
    nn.ConvTranspose2d: QuantizedConvTranspose2d,
    nn.ConvTranspose3d: QuantizedConvTranspose3d,
}


@functools.cache
def quantized_class(cls: type) -> type[QuantizedLayer]:
    """A subclass of torch's layer keeps its own methods, and its `super().forward` is the quantized one."""
    if cls in QUANTIZED:
        return QUANTIZED[cls]
    base = next((QUANTIZED[base] for base in cls.__mro__ if base in QUANTIZED), None)
    path = f"{cls.__module__}:{cls.__qualname__}".replace(".", "/")  # pickle would take dots for nested classes
    return types.new_class(
        f"Quantized{cls.__name__}",
        (cls, base) if base else (QuantizedTransposedLinear, cls),
        exec_body=lambda body: body.update(__module__=__name__, __qualname__=path),
    )


def __getattr__(name: str) -> type[QuantizedLayer]:
    """Lets pickle find the classes that `quantized_class` makes, by their qualified names."""
    if ":" not in name or "<locals>" in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return quantized_class(pkgutil.resolve_name(name.replace("/", ".")))
