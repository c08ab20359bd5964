"""Bundles: the blobs that a process has used, in one file.

A bundle is a ZIP archive. Its member `format` holds the format's number in decimal, `manifest` says in JSON what the
code is for, and each other member is a blob. The first bundles of format 1 have no manifest. Blobs are named after all
that they depend on, so those of another release or machine are never asked for.
"""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

from pycompile.records import NamedTuple

FORMAT = 1


class Manifest(NamedTuple):
    """Later releases read these fields, and ignore any that they do not know."""

    software: dict[str, str]
    processors: dict[str, str]  # by instruction set, with its features: the digest of its templates
    gpus: list[str]
    variants: dict[str, int]  # how many each frame has, for each processor


class Bundle(NamedTuple):
    manifest: Manifest | None
    blobs: dict[str, bytes]


def write(path: str | os.PathLike[str], manifest: Manifest, blobs: dict[str, bytes]) -> None:
    # The format comes last, so that damage to the archive's directory cannot hide other members unnoticed.
    members = {"manifest": json.dumps(manifest._asdict()).encode(), **blobs, "format": str(FORMAT).encode()}
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as staging:  # an older file stays whole until the end
        with zipfile.ZipFile(Path(staging) / "bundle", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        (Path(staging) / "bundle").replace(path)


def read(path: str | os.PathLike[str]) -> Bundle:
    """It runs nothing that is in the file."""
    with open(path, "rb") as file:
        try:
            version, bundle = _read(file)
        except Exception as error:  # damage reaches `zipfile` and its codecs in many ways, each with its own error
            raise ValueError(f"{os.fspath(path)} is damaged, or was not written by save_cache: {error}") from None
    if bundle is None:
        raise ValueError(
            f"{os.fspath(path)} was saved by a newer pycompile (format {version}; this one reads up to {FORMAT})"
        )
    return bundle


def _read(file: BinaryIO) -> tuple[int, Bundle | None]:
    """The format is read first, so that some other large archive is refused at once."""
    with zipfile.ZipFile(file) as archive:
        if (version := int(archive.read("format"))) > FORMAT:
            return version, None
        blobs = {name: archive.read(name) for name in archive.namelist() if name != "format"}
    fields = json.loads(blobs.pop("manifest", b"null"))
    return version, Bundle(fields and Manifest(*[fields[name] for name in Manifest._fields]), blobs)
