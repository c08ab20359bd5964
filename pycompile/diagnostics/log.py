"""`PYCOMPILE_LOG` names the stages to print, separated by commas, or is `all`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable

from pycompile.errors import CompileWarning

STAGES = (
    "capture",
    "guards",
    "breaks",
    "recompiles",
    "aten",
    "prims",
    "autotune",
    "kernels",
    "plan",
    "cudagraphs",
    "failures",
)

_warned: set[str] = set()


def wanted_stages() -> set[str]:
    names = {name.strip() for name in os.environ.get("PYCOMPILE_LOG", "").split(",")} - {"", "0"}
    if unknown := names - {*STAGES, "all", "1"}:
        raise ValueError(f"PYCOMPILE_LOG names {sorted(unknown)}; valid stages are {', '.join(STAGES)} and all")
    return set(STAGES) if names & {"all", "1"} else names


def stage(name: str, text: Callable[[], str]) -> None:
    if name in wanted_stages():
        print(f"[pycompile {name}]\n{text()}\n", file=sys.stderr)


def warn_once(cause: str, message: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, CompileWarning, stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()
