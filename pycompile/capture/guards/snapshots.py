"""The metadata of a tensor subclass as plain data, which a guard can hold and compare in any process."""

from __future__ import annotations

import enum
import types
from typing import Any

import torch

from pycompile.capture.guards.sources import describe
from pycompile.capture.python_types import SCALARS

NAMED = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType)


def snapshot(value: Any) -> object:
    """All that pickling would keep of a value, in nested tuples. It raises `TypeError` for what has no such form."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, NAMED):
        return describe(value)
    if isinstance(value, (list, tuple)):
        return kind.__name__, *map(snapshot, value)
    if isinstance(value, dict):
        return kind.__name__, *map(snapshot, value.items())
    if isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"it holds a {kind.__name__}")
    if kind.__module__ == "torch.distributed.device_mesh" and hasattr(value, "get_coordinate"):
        # Code that was traced for one rank is not another's, though their meshes are equal.
        place = value.device_type, value.shape, value.mesh_dim_names, value.get_coordinate()
        return snapshot((*place, getattr(value, "_dim_group_names", None)))
    reduced = value.__reduce_ex__(2)
    return reduced if isinstance(reduced, str) else snapshot(reduced[1:3])
