"""Shows or clears the cache, or describes a bundle."""

from __future__ import annotations

import os
import sys

from pycompile.api.bundling import obstacles
from pycompile.runtime.cache import bundles, store

KINDS = {
    "frames": "variants",
    "backwards": "backwards",
    "kernels": "kernels",
    "libraries": "libraries",
    "choices": "tunings",
}


def run(action: str, clear: bool) -> int:
    if action in ("show", "clear"):
        return _show(clear or action == "clear")
    try:
        return _describe(action, bundles.read(action))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def _describe(path: str, bundle: bundles.Bundle) -> int:
    """The status is 1 if the bundle cannot serve a process like this one."""
    rows = [("bundle", f"{path}, {os.path.getsize(path) / 2**20:.1f} MB")]
    if manifest := bundle.manifest:
        rows += [(name, value) for name, value in manifest.software.items() if value != "unset"]
        rows += [("processors", ", ".join([*manifest.processors, *manifest.gpus]))]
        rows += [("variants", f"{count} of {title}") for title, count in manifest.variants.items()]
    rows += [("kernels", str(sum(name.startswith("kernels/") for name in bundle.blobs)))]
    causes = obstacles(bundle)
    rows += [("here", f"it cannot serve: {cause}") for cause in causes] or [("here", "it can serve")]
    for name, value in rows:
        print("".join(filter(str.isprintable, f"{name:10} {value}")))
    return int(bool(causes))


def _show(clears: bool) -> int:
    try:
        limit = store.limit()
    except ValueError as error:
        sys.exit(str(error))
    for path in (*map(str, store.files()), store.LOCK_FILE) if clears else ():
        store.remove(path)
    files = store.files()
    print(f"folder     {store.directory()}")
    print(
        f"size       {sum(status.st_size for status in files.values()) / 2**20:.1f} MB of at most {limit / 2**20:g} MB"
    )
    for folder, name in KINDS.items():
        print(f"{name:11}{sum(folder in path.parts[-3:-1] for path in files)}")
    if cause := store.permission_problem():
        print(f"It is not in use: {cause}.")
    if clears and files:
        sys.exit(f"{len(files)} files could not be removed")
    return 0
