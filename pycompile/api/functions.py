"""Compiled functions, and the caches that belong to them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from pycompile.capture.dispatch.cache import Backend, Cache, describe_code, stance
from pycompile.capture.python_types import name_of
from pycompile.capture.registry import forwarder
from pycompile.driver.backends import find_backend, new_cache
from pycompile.options import Options, unknown
from pycompile.records import NamedTuple
from pycompile.runtime.extension import _C

STANCES = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile")


class Settings(NamedTuple):
    """The arguments of one call of `compile`."""

    backend: Any
    options: Options


_by_owner: dict[int, dict[Any, Cache]] = {}
_all_caches: weakref.WeakSet[Cache] = weakref.WeakSet()


def cache_for(owner: Any, role: str, settings: Settings) -> Cache:
    """The cache of a function, a method or a module's class under some settings.

    The owner is the innermost function's code or a class, never the code that all uses of a decorator share.
    """
    if id(owner) not in _by_owner:
        _by_owner[id(owner)] = {}
        weakref.finalize(owner, _by_owner.pop, id(owner)).atexit = False
    key = (role, settings.backend if isinstance(settings.backend, str) else id(settings.backend), settings.options)
    caches = _by_owner[id(owner)]
    if key not in caches:
        name = owner.__qualname__ if isinstance(owner, type) else describe_code(owner)
        name += f".{role.rpartition('.')[2]}" if role else ""
        caches[key] = new_cache(name, find_backend(settings.backend), settings.options)
        _all_caches.add(caches[key])
    return caches[key]


def clear_caches() -> None:
    for cache in list(_all_caches):
        cache.clear()


def compiled_function(function: Callable[..., Any], cache: Cache) -> Callable[..., Any]:
    variants = cache.entry
    call = _C.call

    @forwarder
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(variants, function, args, kwargs)

    return compiled


def compile_callable(target: Any, settings: Settings) -> Any:
    if isinstance(target, types.MethodType) and isinstance(target.__func__, types.FunctionType):
        cache = cache_for(type(target.__self__), _innermost(target.__func__).__code__.co_qualname, settings)
        return types.MethodType(
            functools.wraps(target.__func__)(compiled_function(target.__func__, cache)), target.__self__
        )
    if isinstance(target, types.FunctionType):
        return functools.wraps(target)(compiled_function(target, cache_for(_innermost(target).__code__, "", settings)))

    return compile_apart(target, find_backend(settings.backend), settings.options)


def compile_apart(target: Any, backend: Backend, options: Options) -> Any:
    """Compiles any callable, with a cache of its own."""

    @forwarder
    def call_object(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    cache = new_cache(name_of(target), backend, options)
    _all_caches.add(cache)
    return functools.wraps(target, updated=())(compiled_function(call_object, cache))


def _innermost(function: Any) -> Any:
    inner = inspect.unwrap(function)
    return inner if isinstance(inner, types.FunctionType) else function


class set_stance(contextlib.ContextDecorator):
    """Sets how compiled code behaves, from now on or, as a context manager or decorator, for a while.

    "force_eager" ignores `compile`. "eager_on_recompile" uses what is compiled and runs the rest in eager.
    "fail_on_recompile" raises where something would have to be compiled again.
    """

    def __init__(self, name: str = "default") -> None:
        if name not in STANCES:
            raise unknown("stance", name, STANCES)
        self.name = name
        self.outer = [stance.set(name)]
        self.is_fresh = True

    def __call__(self, function: Any) -> Any:
        self.__exit__()
        self.is_fresh = False
        return super().__call__(function)

    def __enter__(self) -> None:
        if not self.is_fresh:
            self.outer.append(stance.set(self.name))
        self.is_fresh = False

    def __exit__(self, *error: object) -> None:
        stance.set(self.outer.pop())
