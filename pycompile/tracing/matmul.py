"""`matmul` on symbolic sizes for torch 2.11, whose own way down to `mm` and `bmm` asks for concrete ones.

ATen takes that way before a dispatch mode sees the call, also from within `linear` and `einsum`. So ours is registered
under a spare dispatch key, which only a tracer turns on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.prims.ops import broadcast_shapes
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.tracing.schemas import aten

IS_NEEDED = torch.__version__ < "2.13"  # which compares as a version
KEY_NAME = "TESTING_ONLY_GenericMode"
KEY: Any = torch._C._parse_dispatch_key(KEY_NAME)


def _stacked(x: torch.Tensor, batch: Sequence[int | torch.SymInt]) -> torch.Tensor:
    return x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    is_symbolic = any(type(size) is torch.SymInt for size in (*a.shape, *b.shape))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY)):
        if not is_symbolic or max(a.ndim, b.ndim) <= 2 or min(a.ndim, b.ndim) == 0:
            return a @ b
        if b.ndim <= 2:
            rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
            return aten._unsafe_view(rows @ b, [*a.shape[:-1], *b.shape[1:]])
        batch = [*map(to_torch, broadcast_shapes(*[tuple(map(from_torch, x.shape[:-2])) for x in (a, b)]))]
        product = torch.bmm(_stacked(a if a.ndim > 1 else a[None], batch), _stacked(b, batch))
        return aten._unsafe_view(product, [*batch, *a.shape[-2:-1], b.shape[-1]])


def symbolic_matmul() -> contextlib.AbstractContextManager[object]:
    return torch._C._IncludeDispatchKeyGuard(KEY) if IS_NEEDED else contextlib.nullcontext()


if IS_NEEDED:
    _EVERY_OPERATOR, _ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _EVERY_OPERATOR.fallback(torch.library.fallthrough_kernel, KEY_NAME)
    _ATEN.impl("matmul", _matmul, KEY_NAME)
