"""Runs a function in a copy of this process.

The copy has the program's objects as they are now, however the program goes on to change them, and a GIL of its own.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from pycompile.diagnostics import log

T = TypeVar("T")
NICENESS = 10  # so that the program's own threads come first
PATIENCE_SECONDS = 600  # a copy can wait for ever for a lock that another thread held at the fork


def in_child(work: Callable[[], T]) -> Callable[[], T | None]:
    """Starts the work. What it gives waits for the result, which is None after any failure."""
    reader, writer = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of a deadlock, which the child's alarm ends
            child = os.fork()
        if not child:
            _run(work, writer)
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)

    def result() -> T | None:
        with open(reader, "rb") as pipe:
            data = pipe.read()
        with contextlib.suppress(ChildProcessError):  # the program may reap children itself
            os.waitpid(child, 0)
        try:
            return pickle.loads(data)
        except (EOFError, pickle.UnpicklingError):
            return None

    return result


def _run(work: Callable[[], object], writer: int) -> NoReturn:
    try:
        _detach(writer)
        with open(writer, "wb") as pipe:
            pickle.dump(work(), pipe)
    except BaseException:
        log.stage("failures", traceback.format_exc)
    finally:
        os._exit(0)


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
