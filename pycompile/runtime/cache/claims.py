"""Lets the processes that share a cache agree on which of them makes a blob.

A claim is a lock on one byte of a file, so processes with different work do not wait for each other, and the system
drops the claims of one that dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterable, Iterator

from pycompile.runtime.cache import store

PATIENCE_SECONDS = 60.0  # with a process that has been stopped. After that, the work is done twice.
POLL_SECONDS = 0.02


@contextlib.contextmanager
def claimed(names: Iterable[str]) -> Iterator[None]:
    """Waits until no other process is making any of these. Where the cache cannot be written, it does nothing."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(store.open_lock_file())
            for offset in sorted({int(store.digest(name)[:12], 16) for name in names}):  # one order, so no deadlock
                while not _try_lock(file.fileno(), offset) and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
        yield


def _try_lock(descriptor: int, offset: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True
