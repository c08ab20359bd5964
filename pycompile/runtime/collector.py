"""Python's garbage collector, which compiling and loading would set off again and again."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """With a large library imported, one full collection takes longer than loading a model's compiled code."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """What is made meanwhile goes straight to the oldest generation, and so brings no full collection nearer."""
    with collector_paused():
        if gc.get_freeze_count():  # the program's, which thawing would undo
            yield
            return
        gc.collect(1)  # the program's young garbage must not go along
        yield
        gc.freeze()
        gc.unfreeze()
