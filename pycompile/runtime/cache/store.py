"""The cache on disk: named blobs, each written atomically and followed by its checksum.

A blob that is absent, damaged or out of reach is a miss. Blobs hold code, so a folder that others can write to is
never read.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from pycompile.diagnostics import log

CHECKSUM_BYTES = 32
DEFAULT_LIMIT_MB = 2048
LOCK_FILE = "lock"
SLACK = 0.1  # the share of the limit that an eviction frees

in_use: dict[str, bytes] = {}  # all that was read or written since the last reset, which is what a bundle takes
bundled: dict[str, bytes] = {}
bundled_features: set[tuple[str, ...]] = set()  # of those kinds of processor in bundles whose code this one can run


def directory() -> Path:
    if chosen := os.environ.get("PYCOMPILE_CACHE_DIR"):
        return Path(chosen).absolute()
    import platformdirs  # late, as it is a tenth of a warm start

    return platformdirs.user_cache_path("pycompile").absolute()


def _blobs() -> Path:
    """The user's folder may hold other things, which we must never delete."""
    return directory() / "pycompile-blobs"


def limit() -> int:
    """In bytes."""
    setting = os.environ.get("PYCOMPILE_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    if not setting.replace(".", "", 1).isdecimal():
        raise ValueError(f"PYCOMPILE_CACHE_LIMIT_MB must be a number of megabytes, not {setting!r}")
    return int(float(setting) * 2**20)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    """Of pycompile itself. Unlike a version number, it changes with every edit."""
    package = Path(__file__).parents[__name__.count(".") - 1]
    total = hashlib.sha256()
    for folder, subfolders, names in os.walk(package):  # every start pays for this, and pathlib takes thrice as long
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".h"))):
            descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)  # a file object takes as long to make as to read
            while chunk := os.read(descriptor, 1 << 16):
                total.update(chunk)
            os.close(descriptor)
    return total.hexdigest()


def permission_problem() -> str | None:
    """Why the folder cannot be trusted, if it cannot."""
    for folder in (directory(), _blobs()):
        with contextlib.suppress(OSError):
            status = folder.stat()
            if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid not in (0, os.geteuid()):
                return f"others can write to {folder}. Make it yours alone (chmod go-w), or set PYCOMPILE_CACHE_DIR"
    return None


def obstacle() -> str | None:
    """Why nothing can be written, if it cannot."""
    try:
        _put(_blobs() / "probe", b"")
    except OSError as error:
        return f"{directory()} cannot be written to: {error.strerror}"
    remove("probe")
    return None


def _make_folders(path: Path) -> None:
    for folder in (directory(), _blobs(), path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_lock_file() -> BinaryIO:
    if cause := permission_problem():
        raise PermissionError(cause)
    _make_folders(path := _blobs() / LOCK_FILE)
    return open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")


def _put(path: Path, data: bytes) -> None:
    _make_folders(path)
    with tempfile.NamedTemporaryFile(dir=_blobs(), delete=False) as file:  # eviction finds any that a kill leaves
        try:
            file.write(data)
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _is_trusted() -> bool:
    if cause := permission_problem():
        log.warn_once("cache", f"pycompile does not use its cache: {cause}")
    return not cause


def peek(name: str) -> bytes | None:
    """Like `read`, but the blob does not go into a bundle."""
    if name not in bundled and _is_trusted():
        path = _blobs() / name
        with contextlib.suppress(OSError):
            whole = path.read_bytes()
            if whole[-CHECKSUM_BYTES:] == _checksum(name, data := whole[:-CHECKSUM_BYTES]):
                with contextlib.suppress(OSError):
                    os.utime(path)  # which tells eviction that it is in use
                return data
            path.unlink()
    return bundled.get(name, in_use.get(name))


def read(name: str) -> bytes | None:
    if (data := peek(name)) is not None:
        in_use[name] = data
    return data


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def write(name: str, data: bytes) -> None:
    in_use[name], path, checksum = data, _blobs() / name, _checksum(name, data)
    if not _is_trusted():
        return
    try:
        _put(path, data + checksum)
    except OSError as error:
        log.warn_once("cache", f"pycompile cannot keep compiled code in {directory()}: {error.strerror}")
    # Adding up the cache takes a while. So each write does it by chance, about twice while the slack fills up.
    if int.from_bytes(checksum[:4]) / 2**32 * limit() * SLACK <= 2 * max(len(data), 4096):
        _evict()


def listing(folder: str) -> list[str]:
    """The names of the blobs in it, sorted."""
    names = {name for name in bundled if name.startswith(f"{folder}/")}
    with contextlib.suppress(OSError):
        names.update(f"{folder}/{name}" for name in os.listdir(_blobs() / folder))
    return sorted(names)


def files() -> dict[Path, os.stat_result]:
    found = {}
    for folder, _, names in os.walk(_blobs()):
        for name in set(names) - {LOCK_FILE}:
            with contextlib.suppress(OSError):  # another process may be evicting too
                found[Path(folder, name)] = Path(folder, name).stat()
    return found


def remove(name: str | Path) -> None:
    with contextlib.suppress(OSError):
        (_blobs() / name).unlink()
        if (_blobs() / name).parents[1].name == "frames":  # which has a folder for each key
            (_blobs() / name).parent.rmdir()


def _evict() -> None:
    """Drops what has gone unused the longest."""
    found = files()
    size = sum(status.st_size for status in found.values())
    for path in sorted(found, key=lambda path: found[path].st_mtime) if size > limit() else ():
        remove(path)
        if (size := size - found[path].st_size) <= limit() * (1 - SLACK):
            return


def remembered(question: object, find: Callable[[], str]) -> str:
    """A short text that is costly to find, such as the winner of a race."""
    name = f"choices/{digest(question)}"
    if (answer := read(name)) is None:
        write(name, answer := find().encode())
    return answer.decode()
