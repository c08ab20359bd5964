"""Shows or clears the cache."""

from __future__ import annotations

import sys

from pycompile.runtime.cache import store

KINDS = {
    "frames": "variants",
    "backwards": "backwards",
    "kernels": "kernels",
    "libraries": "libraries",
    "choices": "tunings",
}


def run(action: str, clear: bool) -> int:
    try:
        limit = store.limit()
    except ValueError as error:
        sys.exit(str(error))
    clears = clear or action == "clear"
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
