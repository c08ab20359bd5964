"""Whether results agree with eager's, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

TOLERANCES = {8: 1e-7, 4: 1e-3}  # of the relative error, by the bytes of a float
NARROW_TOLERANCE = 5e-2
GRADIENT_SLACK = 20  # gradients through ReLU and batch norm amplify rounding
NEGLIGIBLE = 1e-2  # a gradient counts as at least this share of all together, since rounding errors leak between them


def parts(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from parts(item)
    else:
        yield value


def _size(x: torch.Tensor) -> float:
    return float(x.to_dense().abs().double().nan_to_num(0, 0, 0).norm())


@torch.no_grad()
def relative_error(got: object, want: object) -> float:
    """The largest of any floating-point tensor in nested containers."""
    pairs = zip(parts(got), parts(want), strict=False)
    floats = [(a, b) for a, b in pairs if torch.is_tensor(b) and b.is_floating_point()]
    return max((_size(a - b) / max(_size(b), 1e-30) if a.shape == b.shape else math.inf for a, b in floats), default=0)


@torch.no_grad()
def difference(got: Any, want: Any, slack: float = 1, is_narrow: bool = False) -> str | None:
    """What differs, or None. It compares the tensors, numbers and strings in nested containers.

    `is_narrow` says that they were computed with fewer bits than their dtypes have.
    """
    ours, theirs = list(parts(got)), list(parts(want))
    if len(ours) != len(theirs):
        return f"there are {len(ours)} values in place of {len(theirs)}"
    floor = NEGLIGIBLE * math.hypot(*[_size(x) for x in theirs if torch.is_tensor(x) and x.is_floating_point()])
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if type(a) is type(b) is float:
            a, b = torch.tensor(a), torch.tensor(b)
        if torch.is_tensor(a) and torch.is_tensor(b):
            found = _between_tensors(a, b, floor * (slack > 1), slack, is_narrow)
        else:
            differs = torch.is_tensor(a) or torch.is_tensor(b) or (isinstance(b, (int, str, type(None))) and a != b)
            found = f"is {a!r} in place of {b!r}" if differs else None
        if found:
            return f"value {position} {found}"
    return None


def _between_tensors(a: torch.Tensor, b: torch.Tensor, floor: float, slack: float, is_narrow: bool) -> str | None:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"is {a.dtype}{list(a.shape)} in place of {b.dtype}{list(b.shape)}"
    a = a.to_dense()
    b = b.to_dense()
    if not (b.is_floating_point() or b.is_complex()):
        return None if torch.equal(a, b) else f"differs in {int((a != b).sum())} elements"
    if not bool(((a == b) | (a.isnan() & b.isnan()) | (a.isfinite() & b.isfinite())).all()):
        return "has NaN or infinities in other places"
    error = _size(a - b) / max(_size(b), floor, 1e-30)
    tolerance = NARROW_TOLERANCE if is_narrow else TOLERANCES.get(b.dtype.to_real().itemsize, NARROW_TOLERANCE)
    return None if error <= slack * tolerance else f"has a relative error of {error:.1e}"
