"""Bundles: the blobs that a process has used, in one file.

A bundle is a ZIP archive. Its member `format` holds the format's number in decimal, and each other member is a blob.
Blobs are named after all that they depend on, so those of another release or machine are never asked for.
"""

from __future__ import annotations

import os
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

from pycompile.runtime.cache import store

FORMAT = 1


def save_cache(path: str | os.PathLike[str]) -> None:
    """Writes all that was compiled or loaded since the last `reset()` to one file, for `load_cache`."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as staging:  # an older file stays whole until the end
        with zipfile.ZipFile(Path(staging) / "bundle", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {"format": str(FORMAT).encode(), **store.in_use}.items():
                archive.writestr(name, data)
        (Path(staging) / "bundle").replace(path)


def load_cache(path: str | os.PathLike[str]) -> None:
    """Makes the code in a file of `save_cache` available to this process. It writes nothing to disk.

    The file holds code that will run: trust it as you would a program.
    """
    with open(path, "rb") as file:
        try:
            version, blobs = _read(file)
        except Exception as error:  # damage reaches `zipfile` and its codecs in many ways, each with its own error
            raise ValueError(f"{os.fspath(path)} is damaged, or was not written by save_cache: {error}") from None
    if version > FORMAT:
        raise ValueError(
            f"{os.fspath(path)} was saved by a newer pycompile (format {version}; this one reads up to {FORMAT})"
        )
    store.bundled.update(blobs)


def _read(file: BinaryIO) -> tuple[int, dict[str, bytes]]:
    """A bundle's format and its blobs. The format comes first, so that some other large archive is refused at once."""
    with zipfile.ZipFile(file) as archive:
        version = int(archive.read("format"))
        return version, {name: archive.read(name) for name in archive.namelist() if name != "format"}
