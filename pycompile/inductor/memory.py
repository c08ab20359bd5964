"""Places temporary buffers in one arena, so that those which are never live together share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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
