"""Shares memory between buffers that are never live together: temporaries in one arena, and results in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pycompile.inductor.loops import Buffer, Kernel
from pycompile.symbolic.expr import Size, hint


class Block(NamedTuple):
    key: Any
    size: Size
    first: int  # steps
    last: int


def stack_blocks(blocks: Sequence[Block]) -> list[tuple[Block, list[Block]]]:
    """Each block with the blocks that it must lie above, lowest first.

    The packing is done for the example sizes. Only the order is kept, which makes it valid for all sizes.
    """
    live: dict[int, list[tuple[int, int, Block]]] = {}
    placed = []
    for block in sorted(blocks, key=lambda block: -hint(block.size)):
        size, start = max(hint(block.size), 1), 0
        steps = range(block.first, block.last + 1)
        neighbours = {id(entry): entry for step in steps for entry in live.get(step, ())}.values()
        for low, high, _ in sorted(neighbours, key=lambda entry: entry[0]):
            if start + size <= low:
                break
            start = max(start, high)
        placed.append((start, start + size, block))
        for step in steps:
            live.setdefault(step, []).append(placed[-1])
    return [
        (
            block,
            list(
                {
                    b.key: b for step in range(block.first, block.last + 1) for low, _, b in live[step] if low < start
                }.values()
            ),
        )
        for start, _, block in sorted(placed, key=lambda entry: entry[0])
    ]


def overwritable(kernel: Kernel, target: Buffer, candidates: Iterable[Buffer]) -> Buffer | None:
    """One of the candidates that the kernel reads only where it is about to write the target."""
    stores = [(nest, store) for nest in kernel.nests for store in nest.stores if store.buffer is target]
    if len(stores) != 1 or stores[0][1].reduction:
        return None
    [(writer, store)] = stores
    for buffer in candidates:
        reads = {(nest is writer, address) for nest in kernel.nests for read, address in nest.loads() if read is buffer}
        if reads == {(True, store.address)} and (buffer.meta.dtype, buffer.meta.numel) == (
            target.meta.dtype,
            target.meta.numel,
        ):
            return buffer
    return None
