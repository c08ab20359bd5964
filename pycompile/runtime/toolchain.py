"""Runs the system's C++ compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from pycompile.errors import ToolchainError
from pycompile.runtime.host import host

# No fast math and no contraction: results follow IEEE, and fused multiply-adds are written out.
FLAGS = "-std=c++17 -O2 -fno-tree-vectorize -ffp-contract=off -fwrapv -fno-math-errno -fno-strict-aliasing".split()
LIBRARY_FLAGS = "-shared -fPIC -pipe -w -fno-exceptions -fno-asynchronous-unwind-tables -nostdlib".split()
COMPILERS = ("g++", "clang++", "c++")
HOW_TO_INSTALL = (
    "Install one (Debian and Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; macOS: `xcode-select --install`)"
    " or name it in the environment variable CXX."
)


def flags() -> list[str]:
    return [*FLAGS, *host().flags, *LIBRARY_FLAGS]


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [[name] for name in COMPILERS]:
        if shutil.which(command[0]):
            return command
    raise ToolchainError(f"no C++ compiler was found{f' at CXX={named[0]}' if named else ''}. {HOW_TO_INSTALL}")


def build_library(source: str, library: Path) -> None:
    compiler = find_compiler()
    command = [*compiler, *flags(), "-x", "c++", "-", "-o", str(library), "-lm", "-lc"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        complaint = result.stderr.strip()[:2000] or f"It printed nothing, so it may not be a compiler. {HOW_TO_INSTALL}"
        raise ToolchainError(f"{compiler[0]} failed with status {result.returncode}: {complaint}")
