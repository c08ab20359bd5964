"""Eager's rules for strides. An `order` lists dimensions from the outermost in memory to the innermost."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.symbolic.expr import Size, hint, maximum, product
from pycompile.symbolic.scope import at_most, equal, less

Sizes = Sequence[Size]

# 16-bit elements in the 16 bytes that a GPU's thread loads at once. Tensor cores and attention want rows of whole ones.
GPU_VECTOR_LENGTH = 8


def dense(shape: Sizes, order: Sequence[int] | None = None) -> tuple[Size, ...]:
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (maximum(shape[dim], 1) if isinstance(shape[dim], int) else shape[dim])
    return tuple(strides)


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def order_of(strides: Sizes) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def _is_dense_in(shape: Sizes, strides: Sizes, order: Sequence[int]) -> bool:
    wanted = dense(shape, order)
    return all(strides[dim] == wanted[dim] or equal(shape[dim], 1) or equal(strides[dim], wanted[dim]) for dim in order)


def is_contiguous(shape: Sizes, strides: Sizes) -> bool:
    return 0 in shape or _is_dense_in(shape, strides, range(len(shape)))


def is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    return len(shape) in (4, 5) and _is_dense_in(shape, strides, channels_last_order(len(shape)))


def is_dense(shape: Sizes, strides: Sizes) -> bool:
    """Whether the elements fill a block of memory, each place once."""
    return 0 in shape or _is_dense_in(shape, strides, order_of(strides))


def may_overlap(shape: Sizes, strides: Sizes) -> bool:
    reach: Size = 1
    for dim in reversed(order_of(strides)):
        if shape[dim] not in (0, 1):
            if less(strides[dim], reach) and not equal(shape[dim], 1):
                return True
            reach = reach + strides[dim] * (shape[dim] - 1)
    return False


def resembles_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """Whether `suggest_memory_format` says channels last. The order of strides counts, and ties go to contiguous."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    reach: Size = 0
    for dim in reversed(channels_last_order(len(shape))):
        if less(strides[dim], reach) or (dim == 0 and equal(reach, strides[1])):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _sorted_like(shape: Sizes, operands: Sequence[Sizes]) -> list[int]:
    """The order that the operands agree on. The first to tell two dimensions apart wins; stride 0 has no say."""

    def compare(inner: int, outer: int) -> int:
        for strides in operands:
            a = strides[inner]
            b = strides[outer]
            if a == 0 or b == 0:
                continue
            if not equal(a, b):
                return -1 if less(a, b) else 1
            if not at_most(shape[inner], shape[outer]):
                return 1
        return 0

    inside_out = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for place in reversed(range(start)):
            verdict = compare(inside_out[place], inside_out[moving])
            if verdict > 0:
                inside_out[place], inside_out[moving] = inside_out[moving], inside_out[place]
                moving = place
            elif verdict < 0:
                break
    return inside_out[::-1]


def preserved(shape: Sizes, strides: Sizes) -> tuple[Size, ...]:
    """The strides of a copy made with `torch.preserve_format`."""
    return tuple(strides) if is_dense(shape, strides) else dense(shape, _sorted_like(shape, [strides]))


def elementwise(shape: Sizes, operands: Sequence[tuple[Sizes, Sizes]]) -> tuple[Size, ...]:
    """The strides of an elementwise result, from its operands' shapes and strides."""
    if all(tuple(own) == tuple(shape) for own, _ in operands):
        if all(is_contiguous(*operand) for operand in operands):
            return dense(shape)
        if len(shape) == 4 and all(is_channels_last(*operand) for operand in operands):
            return dense(shape, channels_last_order(4))
        if is_dense(*operands[0]) and all(strides == operands[0][1] for _, strides in operands):
            return tuple(operands[0][1])
    return dense(shape, _sorted_like(shape, [broadcast(own, strides, shape) for own, strides in operands]))


def broadcast(shape: Sizes, strides: Sizes, wider: Sizes) -> tuple[Size, ...]:
    added = len(wider) - len(shape)
    repeated = [n != wide and not equal(n, wide) for n, wide in zip(shape, wider[added:], strict=True)]
    return (0,) * added + tuple(0 if is_repeated else step for is_repeated, step in zip(repeated, strides, strict=True))


def viewed(shape: Sizes, strides: Sizes, new_shape: Sizes) -> tuple[Size, ...] | None:
    """The strides of a view with another shape, or None where eager would have to copy."""
    if not shape or 0 in shape:
        return tuple(strides) if tuple(shape) == tuple(new_shape) else dense(new_shape)
    result: list[Size] = [0] * len(new_shape)
    free, run_end = len(new_shape), len(shape)
    for dim in reversed(range(len(shape))):
        run = product(shape[dim:run_end])
        unit = strides[run_end - 1]
        if dim and (equal(shape[dim - 1], 1) or equal(strides[dim - 1], run * unit)):
            continue
        covered: Size = 1
        while free and (new_shape[free - 1] == 1 or not equal(covered, run)):
            free -= 1
            result[free] = covered * unit
            covered = covered * new_shape[free]
        if not equal(covered, run):
            return None
        run_end = dim
    return None if free else tuple(result)
