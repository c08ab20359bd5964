"""The releases of Python and torch that pycompile is tested with."""

from __future__ import annotations

import sys

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
TORCHES = ("2.11", "2.13", "2.14")


def python_complaint() -> str | None:
    version = "{}.{}".format(*sys.version_info)
    if version in PYTHONS and sys.implementation.name == "cpython" and "t" not in sys.abiflags:
        return None
    return (
        f"pycompile needs CPython {PYTHONS[0]} to {PYTHONS[-1]} with the GIL, and this is {sys.version.split('(')[0]}"
    )


def torch_complaint(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in TORCHES:
        return None
    return f"pycompile is tested with torch {', '.join(TORCHES)}, not with {version}"
