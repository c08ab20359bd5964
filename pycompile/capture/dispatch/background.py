"""The thread that does background work, one job at a time, and the lock that lets other threads trace in turn."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

from pycompile.graph import Modes
from pycompile.tracing.modes import flushes_denormals

T = TypeVar("T")
NOTICEABLE_SECONDS = 0.02
REST_FACTOR = 10
MAX_REST_SECONDS = 1.0


class Job(Protocol):
    """A `Future`, whatever it gives."""

    def done(self) -> bool: ...
    def exception(self) -> BaseException | None: ...


class Workers:
    """The compile lock and the background thread of this process."""

    def __init__(self) -> None:
        self.renew()
        os.register_at_fork(after_in_child=self.renew)  # a child has none of its parent's other threads

    def renew(self) -> None:
        self.lock = threading.RLock()
        self.pool = ThreadPoolExecutor(1, "pycompile")
        self.latest: Job | None = None

    @property
    def are_busy(self) -> bool:
        return self.latest is not None and not self.latest.done()

    def wait(self) -> None:
        if self.latest:
            self.latest.exception()

    def rest_after(self, seconds: float) -> None:
        """After a caller has been held up for so long, puts off the next job, which would hold up the same request."""
        if seconds >= NOTICEABLE_SECONDS:
            self.rest(min(REST_FACTOR * seconds, MAX_REST_SECONDS))

    def rest(self, seconds: float) -> None:
        self.latest = self.pool.submit(time.sleep, seconds)

    def start(self, work: Callable[[], T]) -> Future[T]:
        modes = Modes.current()
        is_inference = torch.is_inference_mode_enabled()
        flushes = flushes_denormals()

        def in_callers_modes() -> T:
            torch.set_flush_denormal(flushes)  # it belongs to a thread, and governs the constants that are folded
            with torch.inference_mode(is_inference):
                modes.apply()
                return work()

        self.latest = future = self.pool.submit(in_callers_modes)
        return future


workers = Workers()
