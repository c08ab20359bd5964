"""Pickles compiled code. It may refer to torch, to Python and to pycompile, whose versions are part of every key.

It may not refer to anybody else's functions or operators: what was traced from those could go stale unnoticed.
"""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.recipes import Deferred
from pycompile.runtime.cache import store

KNOWN_PACKAGES = frozenset({"torch", "pycompile", *sys.stdlib_module_names})
KNOWN_NAMESPACES = ("aten.", "pycompile.", "_c10d_functional.", "_dtensor.")
guarded_operators: set[object] = set()  # custom ones that are composites in Python, whose sources capture guards
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
SPECIAL_DATA = (Deferred, types.CodeType, types.GetSetDescriptorType, types.ModuleType)


def _named(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def _is_known(function: object) -> bool:
    """`__module__` alone would also match a user's wrapper."""
    if isinstance(function, types.FunctionType):
        module = function.__globals__.get("__name__")
    else:
        module = function.__module__ or "builtins"
    return str(module).partition(".")[0] in KNOWN_PACKAGES


@functools.cache
def _misnamed() -> dict[int, tuple[str, str]]:
    """Types and functions that are not found under their own names: by id, where they are found."""
    homes = {
        ("types", ""): types,
        ("torch", "Tensor."): torch.Tensor,
        ("torch", "nn.functional."): torch.nn.functional,
        ("torch", "nn.attention."): torch.nn.attention,
    }
    return {
        id(value): (module, prefix + name)
        for (module, prefix), home in homes.items()
        for name, value in vars(home).items()
        if isinstance(value, (type, types.FunctionType))
        and value.__qualname__ not in (name, prefix + name)
        and _is_known(value)
    }


class _Pickler(pickle.Pickler):
    replacements: Mapping[int, object]

    def reducer_override(self, value: object) -> Any:
        if not callable(value) and not isinstance(value, SPECIAL_DATA):  # as most are, by the ten thousand
            return NotImplemented
        if id(value) in self.replacements:
            return operator.getitem, ([self.replacements[id(value)]], 0)
        if isinstance(value, Deferred):
            return Deferred, (dumps(value.get()), True)
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.GetSetDescriptorType):
            return getattr, (value.__objclass__, value.__name__)
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            if not str(value).startswith(KNOWN_NAMESPACES) and value not in guarded_operators:
                raise pickle.PicklingError(f"{value} is a custom operator")
            return _named, ("torch", f"ops.{value}")
        if id(value) in _misnamed():
            return _named, _misnamed()[id(value)]
        if isinstance(value, type) or value is _named:
            return NotImplemented
        if recipe := getattr(value, "_pycompile_recipe", None):
            return recipe
        if isinstance(value, FUNCTIONS) and not _is_known(value):
            raise pickle.PicklingError(f"{value.__qualname__} is called without its code being guarded")
        return NotImplemented


def dumps(value: object, replacements: Mapping[int, object] | None = None) -> bytes:
    """`replacements` gives, by the id of a callable, another to store in its place."""
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.replacements = replacements or {}
    pickler.dump(value)
    return file.getvalue()


def save(name: str, value: object) -> bool:
    """What cannot be pickled is compiled again by the next process."""
    try:
        data = dumps(value)
    except Exception as error:
        log.stage("cache", f"not stored: {error}".__str__)
        return False
    store.write(name, data)
    return True
