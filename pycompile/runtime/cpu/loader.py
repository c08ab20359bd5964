"""Built kernels, stored under the hash of their source.

The kernels that are missing are built together, in one library per core. Each then gets a small blob that names its
library, so that any later graph finds it.
"""

from __future__ import annotations

import ctypes
import hashlib
import platform
from collections.abc import Callable, Iterable, Mapping

from pycompile.diagnostics.stats import counters
from pycompile.errors import ToolchainError
from pycompile.runtime.cache import store
from pycompile.runtime.cache.claims import claimed
from pycompile.runtime.cpu import toolchain
from pycompile.runtime.cpu.cores import usable_cores
from pycompile.runtime.cpu.libraries import open_image

_loaded: dict[str, int] = {}  # the addresses of kernels, by name
on_forget: list[Callable[[], None]] = []  # each empties another target's table of loaded kernels


def forget_loaded() -> None:
    _loaded.clear()
    store.in_use.clear()
    for forget in on_forget:
        forget()


def load_kernels(bodies: Iterable[str], prelude: str, meanwhile: Callable[[], object] = lambda: None) -> dict[str, int]:
    """The address of each function, by its body. `meanwhile` is called while any are being built."""
    setting = store.digest(prelude, toolchain.flags(), platform.machine(), platform.libc_ver())
    names = {body: f"kernel_{store.digest(setting, body)}" for body in bodies}
    new = {name: body for body, name in names.items() if name not in _loaded}
    if missing := {name: body for name, body in new.items() if not _load(name)}:
        with claimed(missing):
            _build({name: body for name, body in missing.items() if not _load(name)}, prelude, meanwhile)
    counters.kernels += len(new)
    return {body: _loaded[name] for body, name in names.items()}


def _build(kernels: Mapping[str, str], prelude: str, meanwhile: Callable[[], object]) -> None:
    if batches := in_batches(kernels, usable_cores()):  # or another process has just built them all
        libraries = toolchain.build_libraries([library_source(batch, prelude) for batch in batches], meanwhile)
        for batch, image in zip(batches, libraries, strict=True):
            _keep(batch, image)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _load(name: str) -> bool:
    """Loads a kernel from the cache, and says whether it was there."""
    library = (store.read(f"kernels/{name}") or b"").decode()
    if not library or not (image := store.in_use.get(library) or store.read(library)):
        return False
    try:
        _loaded[name] = function_address(_opened(library, image), name)
    except ToolchainError:
        return False
    return True


def _keep(names: Iterable[str], image: bytes) -> None:
    """Loads a library that has just been built, and stores it."""
    library = f"libraries/{hashlib.sha256(image).hexdigest()[:32]}"
    _loaded.update({name: function_address(_opened(library, image), name) for name in names})
    store.write(library, image)
    for name in names:
        store.write(f"kernels/{name}", library.encode())


def _opened(name: str, image: bytes) -> ctypes.CDLL:
    try:
        return open_image(name, image)
    except OSError as error:
        raise ToolchainError(f"a library that the C++ compiler built cannot be loaded: {error}") from None


def in_batches(kernels: Mapping[str, str], max_batches: int) -> list[dict[str, str]]:
    """The kernels in batches with about equally much source."""
    batches: list[dict[str, str]] = [{} for _ in range(min(max_batches, len(kernels)))]
    for name, body in sorted(kernels.items(), key=lambda item: -len(item[1])):
        min(batches, key=lambda batch: sum(map(len, batch.values())))[name] = body
    return batches


def library_source(kernels: Mapping[str, str], prelude: str) -> str:
    """A translation unit that exports each body under its name."""
    header = 'extern "C" void {}(const i64* arguments, i64 thread, i64 count)'
    return "\n".join([prelude, *[f"{header.format(name)} {{\n{body}\n}}\n" for name, body in kernels.items()]])
