"""Built kernels, stored under the hash of their source.

The kernels that are missing are built together, in one library per core. Each then gets a small blob that names its
library, so that any later graph finds it.
"""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import os
import platform
from collections.abc import Iterable, Mapping
from typing import Any

from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError
from pycompile.runtime.cache import store
from pycompile.runtime.cpu import toolchain

CLOSE_ON_EXEC = 1

loaded: dict[str, Any] = {}  # kernels by name
_libraries: dict[str, ctypes.CDLL] = {}  # they are never unloaded: a plan may still be running
_serials = itertools.count()


def forget_loaded() -> None:
    loaded.clear()
    store.in_use.clear()


def load_kernels(bodies: Iterable[str], prelude: str) -> dict[str, int]:
    """The address of each function, by its body."""
    setting = store.digest(prelude, toolchain.flags(), platform.machine(), platform.libc_ver())
    names = {body: f"kernel_{store.digest(setting, body)}" for body in bodies}
    new = {name: body for body, name in names.items() if name not in loaded}
    if missing := {name: body for name, body in new.items() if not _load(name)}:
        batches = _balanced(missing, len(os.sched_getaffinity(0)))
        libraries = toolchain.build_libraries([_source(batch, prelude) for batch in batches])
        for batch, image in zip(batches, libraries, strict=True):
            _keep(batch, image)
    counters.kernels += len(new)
    return {body: loaded[name] for body, name in names.items()}


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _load(name: str) -> bool:
    library = (store.read(f"kernels/{name}") or b"").decode()
    if not library or not (image := store.in_use.get(library) or store.read(library)):
        return False
    try:
        loaded[name] = function_address(_opened(library, image), name)
    except ToolchainError:
        return False
    return True


def _keep(names: Iterable[str], image: bytes) -> None:
    library = f"libraries/{hashlib.sha256(image).hexdigest()[:32]}"
    loaded.update({name: function_address(_opened(library, image), name) for name in names})
    store.write(library, image)
    for name in names:
        store.write(f"kernels/{name}", library.encode())


def _opened(name: str, image: bytes) -> ctypes.CDLL:
    """Loads from memory: no folder has to allow execution, and no later damage to a file can reach running code."""
    if name not in _libraries:
        with open(ctypes.CDLL(None).memfd_create(b"pycompile", CLOSE_ON_EXEC), "wb") as file:  # conda's `os` lacks it
            file.write(image)
            file.flush()
            # The loader knows libraries by path, and descriptors are reused. So each path is spelled differently.
            detour = f"{next(_serials):b}".replace("0", "/").replace("1", "./")
            try:
                _libraries[name] = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
            except OSError as error:
                raise ToolchainError(f"a library that the C++ compiler built cannot be loaded: {error}") from None
    return _libraries[name]


def _balanced(kernels: Mapping[str, str], most: int) -> list[dict[str, str]]:
    batches: list[dict[str, str]] = [{} for _ in range(min(most, len(kernels)))]
    for name, body in sorted(kernels.items(), key=lambda item: -len(item[1])):
        min(batches, key=lambda batch: sum(map(len, batch.values())))[name] = body
    return batches


def _source(kernels: Mapping[str, str], prelude: str) -> str:
    header = 'extern "C" void {}(const i64* arguments, i64 thread, i64 count)'
    return "\n".join([prelude, *[f"{header.format(name)} {{\n{body}\n}}\n" for name, body in kernels.items()]])
