"""Runs the system's C++ compiler."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pycompile.errors import ToolchainError
from pycompile.runtime.cpu.isa import host

# No fast math and no contraction: results follow IEEE, and fused multiply-adds are written out.
FLAGS = "-std=c++17 -O2 -fno-tree-vectorize -ffp-contract=off -fwrapv -fno-math-errno -fno-strict-aliasing".split()
LIBRARY_FLAGS = "-shared -fPIC -pipe -w -fno-exceptions -fno-asynchronous-unwind-tables -nostdlib".split()
# A tenth of g++'s time, for no gain. Without gcse or the expensive optimizations, exp is slower. clang ignores these.
SKIPPED_PASSES = "-fno-schedule-insns2 -fno-tree-vrp".split()
COMPILERS = ("g++", "clang++", "c++")
HOW_TO_INSTALL = (
    "Install one (Debian and Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`)"
    " or name it in the environment variable CXX."
)


def flags() -> list[str]:
    return [*FLAGS, *SKIPPED_PASSES, *host().flags, *LIBRARY_FLAGS]


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [[name] for name in COMPILERS]:
        if path := shutil.which(command[0]):
            return [os.path.abspath(path), *command[1:]]
    raise ToolchainError(f"no C++ compiler was found{f' at CXX={named[0]}' if named else ''}. {HOW_TO_INSTALL}")


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # that is meant for us


def build_libraries(sources: Sequence[str], meanwhile: Callable[[], object] = lambda: None) -> list[bytes]:
    """Side by side, and beside a call of `meanwhile`. However this ends, no compiler is left running."""
    compiler = find_compiler()
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            paths = [Path(folder) / f"{number}.cpp" for number in range(len(sources))]
            jobs = [_start(compiler, source, path, running) for source, path in zip(sources, paths, strict=True)]
            meanwhile()
            for job, path in zip(jobs, paths, strict=True):
                complaint = job.communicate()[0].strip()[:2000]
                if job.returncode or not path.with_suffix(".so").exists():
                    complaint = complaint or f"It printed nothing, so it may not be a compiler. {HOW_TO_INSTALL}"
                    raise ToolchainError(f"{compiler[0]} failed with status {job.returncode}: {complaint}")
            return [path.with_suffix(".so").read_bytes() for path in paths]
    except OSError as error:
        raise ToolchainError(f"{compiler[0]} cannot be run: {error}") from None


def _start(compiler: Sequence[str], source: str, path: Path, running: contextlib.ExitStack) -> subprocess.Popen[str]:
    path.write_text(source, encoding="utf-8")
    command = [*compiler, *flags(), path.name, "-o", path.with_suffix(".so").name, "-lm"]  # which brings libc
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    job = subprocess.Popen(command, cwd=path.parent, env=environment(), errors="replace", process_group=0, **pipes)
    running.enter_context(job)
    running.callback(_stop, job)
    return job


def _stop(job: subprocess.Popen[str]) -> None:
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGKILL)  # with all that it has started
