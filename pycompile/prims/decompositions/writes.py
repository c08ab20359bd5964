"""Writes to a part of an input."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.graph import map_nodes
from pycompile.prims import ops
from pycompile.prims.core import Value
from pycompile.prims.registry import Decomposition
from pycompile.symbolic.expr import Size


def write_back(
    base: torch.Tensor, old: torch.Tensor, new: torch.Tensor, strides: Sequence[int], offset: int
) -> torch.Tensor:
    """The next version of an input, after a call has turned the view `old` of it into `new`."""
    result = ops.write.impl(base, new.shape, strides, offset, range(new.ndim), new, False)
    assert result is not None
    return result


def _write_back(base: Value, old: Value, new: Value, strides: Sequence[Size], offset: Size) -> Value:
    """If `new` is `old` with some elements put, only those are written."""
    puts = []
    source = new.node
    while source is not old.node and source.target is ops.put:
        puts.append(source)
        source = source.operand(0)
    if source is not old.node or not puts:
        return ops.write(base, new.shape, strides, offset, tuple(range(new.ndim)), new, False)
    for put in reversed(puts):
        base = ops.write(base, new.shape, strides, offset, *map_nodes(Value, put.args[1:]))
    return base


WRITE_BACK = Decomposition(_write_back, layout=None)
