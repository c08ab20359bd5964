"""How many bits each weight gets, and how many elements share a scale. The rules go by shapes alone.

Each group costs a float update of the GEMM's register tile, so groups are as large as quality allows. docs/precision.md
has the figures.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]  # as stored: outputs first, inputs last

SMALLEST_GROUP = 32
WIDE_ROW = 4096  # from which an outlying input spoils little of its row, even in a group of 256
SMALL_LAYERS_SHARE = (0.02, 0.07)  # of all 4-bit weights: the least that is worth keeping in int8, and the most


class Scheme(NamedTuple):
    """The form of one weight, and of the input that it multiplies."""

    bits: int
    group: int
    input_group: int


def _group(width: int, largest: int) -> int:
    """The largest that divides the row, or else the whole row."""
    return next((size for size in (256, 128, 64, SMALLEST_GROUP) if size <= largest and width % size == 0), width)


def _small_layers(shapes: Sequence[Shape]) -> set[Shape]:
    """The smallest weights, such as those of shared keys and values, if they make up a fitting share of all.

    A small layer adds about as much error as a large one, so it is where further bits do the most.
    """
    least, most = (share * sum(map(math.prod, shapes)) for share in SMALL_LAYERS_SHARE)
    small, total = set(), 0
    for shape, count in sorted(collections.Counter(shapes).items(), key=lambda item: math.prod(item[0])):
        if total + count * math.prod(shape) > most:
            break
        small.add(shape)
        total += count * math.prod(shape)
    return small if total >= least else set()


def choose(shapes: Sequence[Shape], vocabularies: Collection[Shape], precision: str) -> dict[Shape, Scheme]:
    """`vocabularies` are the shapes of embeddings, and so of heads, whose errors reach the result undiluted."""
    small = _small_layers([shape for shape in shapes if shape not in vocabularies])

    def scheme(shape: Shape) -> Scheme:
        width = math.prod(shape[1:])
        if len(shape) > 2:
            return Scheme(8, width, shape[-1])
        # It depends only on the width, so that layers which read one input can share its rounding.
        input_group = _group(width, 256 if width >= WIDE_ROW else 128)
        if shape in vocabularies and precision == "int8":
            return Scheme(8, width, _group(width, max(input_group // 2, SMALLEST_GROUP)))
        if shape in vocabularies or shape in small or precision == "int8" or width % SMALLEST_GROUP:
            return Scheme(8, width, input_group)
        # Small layers in int8 make up for the larger groups, in quality, and take the bytes that those save.
        return Scheme(4, _group(width, 64 if small else SMALLEST_GROUP), input_group)

    return {shape: scheme(shape) for shape in shapes}
