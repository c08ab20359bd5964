"""Room on CPython's stack of frames, for the compiler's deep recursions."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

FRAME_WORDS = 2**15


def with_headroom(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls the function.

    CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a call crosses a chunk's end. That was a
    sixth of capture's time. This frame claims to be huge, so it gets a chunk of twice its size, which the callees fill.
    """
    return function(*args, **kwargs)


with_headroom.__code__ = with_headroom.__code__.replace(co_stacksize=FRAME_WORDS)
