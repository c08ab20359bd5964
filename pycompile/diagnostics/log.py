"""What each stage reports. `PYCOMPILE_LOG` names the stages to print, separated by commas, or is `all`."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Sequence

from pycompile.errors import CompileWarning
from pycompile.graph import Origin
from pycompile.records import NamedTuple

STAGES = (
    *("capture", "frames", "guards", "breaks", "recompiles", "eager", "aten", "prims", "fallbacks"),
    *("autotune", "loops", "kernels", "plan", "cudagraphs", "cache", "failures"),
)


class Event(NamedTuple):
    """One entry of the log."""

    stage: str
    text: str
    origins: Sequence[Origin] = ()  # the user's lines that it concerns
    name: str = ""


_warned: set[str] = set()
_listeners: list[tuple[Callable[[Event], None], Container[str]]] = []  # each with the stages that it wants


def wanted_stages() -> set[str]:
    names = {name.strip() for name in os.environ.get("PYCOMPILE_LOG", "").split(",")} - {"", "0"}
    if unknown := names - {*STAGES, "all", "1"}:
        raise ValueError(f"PYCOMPILE_LOG names {sorted(unknown)}; valid stages are {', '.join(STAGES)} and all")
    return set(STAGES) if names & {"all", "1"} else names


def stage(name: str, text: Callable[[], str], origins: Sequence[Origin | None] = (), title: str = "") -> None:
    if name in wanted_stages():
        print(f"[pycompile {name}] {title}\n{text()}\n", file=sys.stderr)
    for listener, stages in _listeners:
        if name in stages:
            listener(Event(name, text(), [origin for origin in origins if origin], title))


@contextlib.contextmanager
def listening(listener: Callable[[Event], None], stages: Container[str] = STAGES) -> Iterator[None]:
    _listeners.append((listener, stages))
    try:
        yield
    finally:
        _listeners.remove((listener, stages))


def warn_once(cause: str, message: str) -> None:
    stage("eager", lambda: message)
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, CompileWarning, stacklevel=2)


def tell_once(message: str) -> None:
    """Says that something is left to eager by design. That is no failure, so it is logged and not a warning."""
    stage("eager", lambda: message)
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("pycompile").warning("pycompile: %s", message)


def forget_warnings() -> None:
    _warned.clear()
