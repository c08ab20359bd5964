"""Random convolutions of odd shapes: narrow, strided, dilated, grouped, and padded beyond their kernels."""

import math
from typing import NamedTuple

import torch
from hypothesis import strategies as st

CHANNELS = (1, 2, 3, 8, 16, 17, 24, 40, 67)  # in a group


class Convolution(NamedTuple):
    image: tuple
    weight: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    transposed: bool
    output_padding: tuple
    groups: int

    @property
    def options(self):
        """As `torch.convolution` takes them."""
        return self[2:]

    def operands(self, dtype):
        """The result is of about unit size."""
        inputs = self.image[1] // self.groups * math.prod(self.weight[2:])
        return torch.randn(self.image).to(dtype), (torch.randn(self.weight) / inputs**0.5).to(dtype)


def _axis(random, transposed, is_plain, longest):
    while True:
        size, taps = random.choice([n for n in (1, 2, 3, 5, 9, 13, 23) if n <= longest]), random.choice((1, 2, 3, 3, 5))
        stride, dilation = random.choice((1, 1, 2, 2, 3, 4)), random.choice((1, 1, 1, 2, 3))
        if is_plain:
            taps, stride, dilation = 3, 1, 1
        padding, extra = random.choice((0, taps // 2, 1, 2, 5)), random.randrange(stride) * transposed
        reach = dilation * (taps - 1) + 1
        if (size - 1) * stride + reach + extra > 2 * padding if transposed else size + 2 * padding >= reach:
            return size, taps, stride, padding, dilation, extra


@st.composite
def convolutions(draw, ranks=(2,)):
    random = draw(st.randoms(use_true_random=True))
    rank, transposed, is_plain = random.choice(ranks), random.random() < 0.3, random.random() < 0.2
    axes = [_axis(random, transposed, is_plain, 23 if rank < 3 else 5) for _ in range(rank)]
    sizes, taps, stride, padding, dilation, extra = zip(*axes, strict=True)
    groups, inputs, outputs = random.choice((1, 1, 1, 2, 3)), random.choice(CHANNELS), random.choice(CHANNELS)
    if random.random() < 0.2:
        groups, inputs, outputs = random.choice(CHANNELS), 1, 1
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    image = (random.choice((1, 2, 3)), groups * inputs, *sizes)
    return Convolution(image, (*weight, *taps), stride, padding, dilation, transposed, extra, groups)
