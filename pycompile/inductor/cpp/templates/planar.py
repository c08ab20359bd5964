"""Which convolutions on the CPU are computed on planar images, and not with channels last."""

from __future__ import annotations

import torch

from pycompile.graph import Node, leaves
from pycompile.inductor.cpp.templates.choices import is_library_faster
from pycompile.inductor.cpp.templates.im2col import FEW_CHANNELS, MAX_PHASES
from pycompile.inductor.cpp.templates.structs import FLOAT_DTYPES, MAX_DIRECT_K
from pycompile.inductor.lowering.contractions import is_channels_last_safe
from pycompile.prims import ops
from pycompile.prims.arguments import integer_at, integers_at
from pycompile.prims.decompositions.products import Window
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host
from pycompile.symbolic.expr import Expr, hint, product

FEW_LANES = 8  # with channels last, fewer channels leave most of a vector idle
FEW_VOLUME_CHANNELS = 32
THIN_CHANNELS = 32
MIN_PLANE = 16  # pixels, which are to fill vectors


class Shapes(NamedTuple):
    """What the choice goes by, for a convolution or the gradient of its weights. Channels are those of one group."""

    dtype: torch.dtype
    rank: int
    groups: int
    inputs: int
    outputs: int
    taps: int
    plane: int  # pixels that one phase of the stride has in the last two dimensions
    fits_direct: bool
    is_narrow: bool  # whether the window is longer than both the image and the result in some dimension

    @classmethod
    def of(cls, node: Node) -> Shapes:
        first, second = node.operand(0).tensor, node.operand(1).tensor
        if node.target is ops.weight_gradient:
            x, weight, result, groups, spacing = second, node.tensor, first, integer_at(node, 6), [1]
        else:
            window = Window._make(node.args[2:])
            x, weight, result, groups = first, second, node.tensor, window.groups
            spacing = integers_at(node, 2) if window.transposed else [1]
        inputs, outputs = hint(x.shape[1]) // groups, hint(result.shape[1]) // groups
        taps = hint(product(weight.shape[2:]))
        numbers = leaves((x.shape[1], result.shape[1], weight.shape, node.args[2:4], node.args[4]))
        is_static = not any(isinstance(number, Expr) for number in numbers)
        fits = is_static and inputs * taps <= MAX_DIRECT_K and hint(product(spacing)) <= MAX_PHASES
        plane = hint(product(result.shape[-2:]) // product(spacing[-2:]))
        sides = zip(x.shape[2:], result.shape[2:], weight.shape[2:], strict=True)
        is_narrow = any(max(hint(before), hint(after)) < hint(window) for before, after, window in sides)
        return cls(x.dtype, x.ndim - 2, groups, inputs, outputs, taps, plane, fits, is_narrow)

    @property
    def is_thin(self) -> bool:
        """Whether it mixes so few channels of single pixels that a change of layout would cost more than that."""
        counts = (self.inputs, self.outputs)
        is_mixing = self.taps == self.groups == 1 and min(counts) >= FEW_LANES and max(counts) <= THIN_CHANNELS
        return self.fits_direct and self.plane >= MIN_PLANE and is_mixing

    @property
    def is_planar(self) -> bool:
        fewer, more = sorted((self.inputs, self.outputs))
        if not self.fits_direct or self.plane < MIN_PLANE:
            return False
        if self.dtype == torch.float64:
            return True
        if self.rank == 3:
            return fewer < FEW_VOLUME_CHANNELS
        if self.groups == 1:
            return more < FEW_CHANNELS
        return (self.groups if more == 1 else fewer) < FEW_LANES


def prefers_channels_last(isa: Host, node: Node) -> bool:
    """Whether a convolution wants its operands so, be it a template or a call of the library."""
    meta = node.operand(0).tensor
    has_templates = not is_library_faster(isa, meta.dtype, {})
    if has_templates and Shapes.of(node).is_planar:
        return False
    return is_channels_last_safe(isa, meta) or (meta.dtype in FLOAT_DTYPES and has_templates)


def folds_depth(isa: Host, node: Node) -> bool:
    """Whether a convolution of volumes has channels enough for the templates that take images."""
    shapes = Shapes.of(node)
    has_templates = shapes.dtype in FLOAT_DTYPES and not is_library_faster(isa, shapes.dtype, {})
    return has_templates and shapes.fits_direct and shapes.groups == 1 and not shapes.is_planar
