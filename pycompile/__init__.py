"""A just-in-time compiler for PyTorch programs: `model = pycompile.compile(model)`."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pycompile.api import *  # noqa: F403
    from pycompile.api.bundling import load_cache, save_cache
    from pycompile.api.exporting import export
    from pycompile.api.inspecting import explain, verify
    from pycompile.api.quantizing import quantize
    from pycompile.runtime.exported import load_exported

__all__ = [  # noqa: F405
    "allow_in_graph",
    "aot_backend",
    "assume_constant_result",
    "compile",
    "disable",
    "explain",
    "export",
    "graph_break",
    "install",
    "is_compiling",
    "list_backends",
    "load_cache",
    "load_exported",
    "mark_dynamic",
    "quantize",
    "register_backend",
    "reset",
    "save_cache",
    "set_stance",
    "stats",
    "verify",
]
# The names that most programs never use, which are not in `api` itself. `load_exported` needs no torch.
_MODULES = {
    "explain": "api.inspecting",
    "export": "api.exporting",
    "load_cache": "api.bundling",
    "load_exported": "runtime.exported",
    "quantize": "api.quantizing",
    "save_cache": "api.bundling",
    "verify": "api.inspecting",
}


def __getattr__(name: str) -> Any:
    """Importing this package loads neither torch nor the compiler; the first use of it does."""
    if name not in __all__:
        raise AttributeError(f"module 'pycompile' has no attribute {name!r}")
    from pycompile.runtime.collector import long_lived

    module = f"pycompile.{_MODULES.get(name, 'api')}"
    with contextlib.nullcontext() if module in sys.modules else long_lived():
        return globals().setdefault(name, getattr(importlib.import_module(module), name))


def __dir__() -> list[str]:
    return sorted(__all__)
