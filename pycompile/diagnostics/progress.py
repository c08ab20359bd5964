"""Shows on a terminal that a long compilation is going on."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

DELAY_SECONDS = 3.0
# Gives the context in which code is compiled or loaded. `explain` sets it, to time that apart.
on_compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with on_compiling():
        yield


@contextlib.contextmanager
def progress(name: str) -> Iterator[None]:
    with compiling(), _shown(name):
        yield


@contextlib.contextmanager
def _shown(name: str) -> Iterator[None]:
    terminal = sys.stderr
    done = threading.Event()
    start = time.monotonic()
    if terminal is None or not terminal.isatty():
        yield
        return

    def show() -> None:
        if done.wait(DELAY_SECONDS):
            return
        label = "".join(filter(str.isprintable, name))
        while not done.is_set():
            line = f"pycompile: {time.monotonic() - start:.0f} s spent compiling {label}"
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}", end="", file=terminal, flush=True)
            done.wait(1)
        print("\r\x1b[K", end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
