"""A product whose result has unaligned rows, computed at the library's full rate and without a copy.

Every eighth row of such a result, or every fourth or second, is equally far from alignment. So each such set of rows is
an aligned matrix, if it starts a few columns in. One batched product computes the sets, and thin ones the margins.
"""

from __future__ import annotations

import math

import torch

from pycompile.symbolic.strides import GPU_VECTOR_LENGTH

MIN_ROWS = 192  # in a set. Each reads all of the right operand, which takes longer than computing fewer.


def period(columns: int) -> int:
    return GPU_VECTOR_LENGTH // math.gcd(columns, GPU_VECTOR_LENGTH)


def interleaved_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Both operands are dense, and contiguous along their depth."""
    (rows, depth), columns = a.shape, b.shape[1]
    sets, shift = period(columns), -columns % GPU_VECTOR_LENGTH
    height, margin = rows // sets, (sets - 1) * shift
    width = (columns - margin) // GPU_VECTOR_LENGTH * GPU_VECTOR_LENGTH
    if height < MIN_ROWS or width <= 0:
        return torch.mm(a, b)
    result = a.new_empty(rows, columns)
    torch.mm(a, b[:, :margin], out=result[:, :margin])
    torch.mm(a, b[:, width:], out=result[:, width:])
    if rows % sets:
        torch.mm(a[sets * height :], b, out=result[sets * height :])
    torch.bmm(
        a.as_strided((sets, height, depth), (depth, sets * depth, 1)),
        b.as_strided((sets, depth, width), (shift * depth, 1, depth)),
        out=result.as_strided((sets, height, width), (columns + shift, sets * columns, 1)),
    )
    return result
