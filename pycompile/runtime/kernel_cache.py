"""Built kernels, kept on disk by the hash of their source.

The kernels that are missing are built together, in one library per core. Each then gets a symbolic link of its own to
that library, so that any later graph finds it.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs

from pycompile.diagnostics.stats import counters
from pycompile.runtime import toolchain

loaded: dict[str, Any] = {}  # kernels by name. Libraries are never unloaded: a plan may still be running.


def cache_directory() -> Path:
    return Path(os.environ.get("PYCOMPILE_CACHE_DIR") or platformdirs.user_cache_dir("pycompile")).absolute()


def forget_loaded() -> None:
    loaded.clear()


def load_kernels(bodies: Iterable[str], prelude: str) -> dict[str, int]:
    """The address of each function, by its body."""
    setting = hashlib.sha256(
        repr((prelude, toolchain.flags(), platform.machine(), platform.system())).encode()
    ).digest()
    names = {body: f"kernel_{hashlib.sha256(setting + body.encode()).hexdigest()[:32]}" for body in bodies}
    new = {name: body for body, name in names.items() if name not in loaded}
    folder = cache_directory() / "kernels"
    if missing := {name: body for name, body in new.items() if not _load(folder, name)}:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        batches = _balanced(missing, os.cpu_count() or 1)
        with ThreadPoolExecutor(len(batches)) as pool:
            list(pool.map(lambda batch: _build(folder, batch, prelude), batches))
    counters.kernels += len(new)
    return {body: loaded[name] for body, name in names.items()}


def remembered(question: Any, find: Callable[[], str]) -> str:
    """A short text that is costly to find, such as the winner of a race."""
    path = cache_directory() / "choices" / hashlib.sha256(repr(question).encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(find(), encoding="utf-8")
    return path.read_text(encoding="utf-8", errors="replace")


def _load(folder: Path, name: str) -> bool:
    try:
        loaded[name] = function_address(ctypes.CDLL(str((folder / name).resolve())), name)
    except (OSError, AttributeError):
        return False
    return True


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _balanced(kernels: Mapping[str, str], most: int) -> list[dict[str, str]]:
    batches: list[dict[str, str]] = [{} for _ in range(min(most, len(kernels)))]
    for name, body in sorted(kernels.items(), key=lambda item: -len(item[1])):
        min(batches, key=lambda batch: sum(map(len, batch.values())))[name] = body
    return batches


def _build(folder: Path, kernels: Mapping[str, str], prelude: str) -> None:
    """Other processes see a library, and then a link, only once it is whole."""
    functions = [
        f'extern "C" void {name}(const i64* arguments, i64 thread, i64 count) {{\n{body}\n}}\n'
        for name, body in kernels.items()
    ]
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        built = Path(staging) / f"{Path(staging).name}.so"
        toolchain.build_library("\n".join([prelude, *functions]), built)
        library = ctypes.CDLL(str(built.replace(folder / built.name)))
        for name in kernels:
            loaded[name] = function_address(library, name)
            (Path(staging) / name).symlink_to(built.name)
            (Path(staging) / name).replace(folder / name)
