"""Loads shared libraries from memory: no folder has to allow execution, and no damage to a file can reach them."""

from __future__ import annotations

import ctypes
import itertools

CLOSE_ON_EXEC = 1

_libraries: dict[str, ctypes.CDLL] = {}  # they are never unloaded: a plan may still be running
_serials = itertools.count()


def open_image(name: str, image: bytes) -> ctypes.CDLL:
    """Each name is loaded once."""
    if name not in _libraries:
        with open(ctypes.CDLL(None).memfd_create(b"pycompile", CLOSE_ON_EXEC), "wb") as file:  # conda's `os` lacks it
            file.write(image)
            file.flush()
            # The loader knows libraries by path, and descriptors are reused. So each path is spelled differently.
            detour = f"{next(_serials):b}".replace("0", "/").replace("1", "./")
            _libraries[name] = ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    return _libraries[name]
