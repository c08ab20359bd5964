"""Runs a function in a copy of this process.

The copy has the program's objects as they are now, however the program goes on to change them, and a GIL of its own.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from pycompile.diagnostics import log
from pycompile.records import NamedTuple

T = TypeVar("T")
NICENESS = 10  # so that the program's own threads come first
MIN_SHARE = 0.1  # of a core, which is about what that niceness gets on a busy machine
CHECK_SECONDS = 3.0
PATIENCE_SECONDS = 600  # a copy can wait for ever for a lock that another thread held at the fork


def in_child(work: Callable[[], T]) -> Callable[[], T | None]:
    """Starts the work. What it gives waits for the result, which is None after any failure."""

    def detached(writer: int) -> bytes:
        _detach(writer)
        return _in_idle_time(lambda: pickle.dumps(work()))

    child = _Child.start(detached)

    def result() -> T | None:
        try:
            return pickle.loads(child.output())
        except (EOFError, pickle.UnpicklingError):
            return None

    return result


class _Child(NamedTuple):
    pid: int
    reader: int

    @classmethod
    def start(cls, work: Callable[[int], bytes]) -> _Child:
        """`work` is given the descriptor that its result will be written to."""
        reader, writer = os.pipe()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of a deadlock, which the child's alarm ends
                pid = os.fork()
            if not pid:
                _run(work, writer)
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        return cls(pid, reader)

    def output(self) -> bytes:
        """Waits for its end."""
        with open(self.reader, "rb") as pipe:
            data = pipe.read()
        with contextlib.suppress(ChildProcessError):  # the program may reap children itself
            os.waitpid(self.pid, 0)
        return data

    def cpu_seconds(self) -> float:
        """Its own, and those of the compilers that it has waited for."""
        fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def _run(work: Callable[[int], bytes], writer: int) -> NoReturn:
    try:
        data = work(writer)
        with open(writer, "wb") as pipe:
            pipe.write(data)
    except BaseException:
        log.stage("failures", traceback.format_exc)
    finally:
        os._exit(0)


def _in_idle_time(work: Callable[[], bytes]) -> bytes:
    """Has a further copy do the work on cores that nothing else wants. Even a nice process holds up parallel regions.

    A process cannot leave that class again. So if the copy starves, this one does the work itself.
    """

    def idly(writer: int) -> bytes:
        signal.alarm(PATIENCE_SECONDS)
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return work()

    start = time.monotonic()
    child = _Child.start(idly)
    with selectors.PollSelector() as selector:
        selector.register(child.reader, selectors.EVENT_READ)
        while not selector.select(CHECK_SECONDS):
            if child.cpu_seconds() < MIN_SHARE * (time.monotonic() - start):
                os.kill(child.pid, signal.SIGKILL)
                return work()
    return child.output()


def _detach(kept: int) -> None:
    """Lets go of all that is the parent's. A connection that it closes must not stay open here."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {2, kept, nothing}:
        os.dup2(nothing, descriptor)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(PATIENCE_SECONDS)
    os.nice(NICENESS)
    torch.set_num_threads(1)  # OpenMP's threads are not copied, and it would wait for them
