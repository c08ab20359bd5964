"""Random numbers inside kernels. Each is a hash of a seed and of its position, so a backward can draw it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims import ops
from pycompile.prims.core import Value, require
from pycompile.prims.decompositions.creation import placement
from pycompile.prims.decompositions.helpers import aten, is_float
from pycompile.prims.registry import decomposes, preserving
from pycompile.symbolic.expr import Size, product
from pycompile.symbolic.scope import at_most, less


def _shifted(x: Value, by: int) -> Value:
    return ops.bitwise_right_shift(x, by) & (2 ** (32 - by) - 1)


def _mixed(x: Value) -> Value:
    """MurmurHash3's finalizer: every input bit flips every output bit half of the time."""
    x = (x ^ _shifted(x, 16)) * 0x85EBCA6B
    x = (x ^ _shifted(x, 13)) * 0xC2B2AE35
    return x ^ _shifted(x, 16)


def uniform(shape: Sequence[Size], device: torch.device, generator: Any = None) -> Value:
    """float32 in [0, 1), with 24 random bits."""
    require(generator is None and all(at_most(0, size) for size in shape) and less(product(shape), 2**31))
    seed = ops.seed(device)
    position = ops.reshape(ops.iota(product(shape), torch.int32, device), tuple(shape))
    bits = _mixed(_mixed(position + ops.select(seed, 0, 0)) ^ ops.select(seed, 0, 1))
    return _shifted(bits, 8).to(torch.float32) * 2.0**-24


@decomposes(aten.rand.default)
def rand(shape: Sequence[Size], **options: Any) -> Value:
    dtype, device = placement(options, torch.get_default_dtype())
    require(dtype == torch.float32)
    return uniform(shape, device)


@decomposes(aten.rand_like.default, layout=preserving)
def rand_like(x: Value, **options: Any) -> Value:
    dtype, device = placement(options, x.dtype, x)
    return rand(x.shape, dtype=dtype, device=device)


@decomposes(aten.bernoulli.p)
def bernoulli(x: Value, probability: float, generator: Any = None) -> Value:
    require(0 <= probability <= 1)
    return (uniform(x.shape, x.device, generator) < probability).to(x.dtype)


decomposes(StridedDraw(aten.bernoulli_.float))(
    lambda x, strides, probability=0.5, generator=None: bernoulli(x, probability, generator)
)


@decomposes(aten.native_dropout, layout=preserving)
def dropout(x: Value, probability: float, training: bool | None) -> tuple[Value, Value]:
    require(is_float(x) and training is not False and 0 <= probability < 1)
    kept = uniform(x.shape, x.device) < 1 - probability
    return dropout_backward(x, kept, 1 / (1 - probability)), kept


@decomposes(aten.native_dropout_backward, layout=preserving)
def dropout_backward(grad: Value, kept: Value, scale: float) -> Value:
    require(is_float(grad))
    return (grad.widened() * kept.to(grad.widened().dtype) * scale).to(grad.dtype)
