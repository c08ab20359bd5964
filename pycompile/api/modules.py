"""A compiled module: an instance of a subclass that looks like the model's class, sharing the model's `__dict__`."""

from __future__ import annotations

import copyreg
import functools
import sys
import types
import weakref
from typing import Any

import torch

from pycompile.api.functions import Settings, cache_for, compiled_function
from pycompile.api.submodules import watching_methods
from pycompile.capture.registry import forwarder
from pycompile.options import Options

ORIGINAL_PREFIX = "_orig_mod."  # in the keys of checkpoints that were saved from `torch.compile`

_subclasses: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()
# Guards name the subclass, so it must outlive its instances. It keeps its class alive, which a local one must not be.
_lasting: set[type] = set()
_bases: weakref.WeakSet[type] = weakref.WeakSet()


def compile_module(module: torch.nn.Module, settings: Settings) -> Any:
    compiled: Any = object.__new__(_subclass(type(module), settings))
    object.__setattr__(compiled, "__dict__", module.__dict__)
    # FSDP keeps a module's state outside it, where a parent that is sharded later must find it.
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    if states and module in states:
        states[compiled] = states[module]
    return compiled


def is_compiled(module: torch.nn.Module) -> bool:
    return type(module) in _bases


def _subclass(cls: type, settings: Settings) -> type:
    cls = cls.__bases__[0] if cls in _bases else cls
    key = (id(cls), settings.backend if isinstance(settings.backend, str) else id(settings.backend), settings.options)
    subclass = _subclasses.get(key)
    if subclass is None:
        subclass = _subclasses[key] = _make_subclass(cls, settings)
        _bases.add(subclass)
        if "<locals>" not in cls.__qualname__:
            _lasting.add(subclass)
    return subclass


def _make_subclass(cls: Any, settings: Settings) -> type:
    cache = cache_for(cls, "", settings)

    def compiled_method(name: str) -> Any:
        @forwarder
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(cls, name)(self, *args, **kwargs)

        return functools.wraps(getattr(cls, name), updated=())(compiled_function(method, cache))

    def reduce(self: Any, protocol: Any) -> Any:
        function, args, *rest = cls.__reduce_ex__(self, protocol)
        if function is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return function, args, *rest
        options = {name: x for name, x in vars(settings.options).items() if x != getattr(Options, name)}
        return restore_module, (FORMAT, cls, settings.backend, options, *args[1:]), *rest

    def load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in [key for key in state if key.startswith(prefix + ORIGINAL_PREFIX)]:
            state[prefix + key.removeprefix(prefix + ORIGINAL_PREFIX)] = state.pop(key)
        cls._load_from_state_dict(self, state, prefix, *args, **kwargs)

    # accelerate puts a `forward` on the instance, which hides the class's: hence `__call__` too.
    namespace = watching_methods(cls, cache) | {name: compiled_method(name) for name in ("__call__", "forward")}
    namespace |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"__reduce_ex__": reduce, "_load_from_state_dict": load_from_state_dict, "__slots__": ()}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(namespace))


FORMAT = 1


def restore_module(version: int, cls: type, backend: Any, options: dict[str, Any], *args: Any) -> Any:
    """Makes an empty compiled module for unpickling. Pickles name it and hold its arguments, so neither may change."""
    if version > FORMAT:
        raise ValueError(
            f"this module was saved by a newer pycompile (format {version}; this one reads up to {FORMAT})"
        )
    subclass: Any = _subclass(cls, Settings(backend, Options(**options)))
    return subclass.__new__(subclass, *args)
