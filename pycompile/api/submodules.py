"""While a method of a compiled module runs, such as `generate`, the submodules that it calls run compiled.

The submodules themselves are not changed: the frame hook finds their calls.
"""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import cast

import torch

from pycompile.api.markers import is_compiling
from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.dispatch.cache import Cache, Variants
from pycompile.capture.registry import TailCall, forwarder, handler
from pycompile.runtime.cache import store
from pycompile.runtime.extension import _C

_kinds: dict[int, str] = {}  # by the id of a module


def _kind(module: torch.nn.Module) -> str:
    """Modules of one kind, such as a model's layers, share their variants and their limit."""
    if id(module) not in _kinds:
        with torch._C.DisableTorchFunction():
            shapes = [x.shape for x in torch.nn.Module.parameters(module) if not torch.nn.parameter.is_lazy(x)]
        _kinds[id(module)] = store.digest(type(module), shapes)
        weakref.finalize(module, _kinds.pop, id(module)).atexit = False
    return _kinds[id(module)]


def _breadth_first(root: torch.nn.Module) -> Iterator[int]:
    """The ids of the module and its submodules."""
    queue, seen = [root], {id(root)}
    for module in queue:
        yield id(module)
        children = {id(x): x for x in module._modules.values() if x is not None and id(x) not in seen}
        seen.update(children)
        queue += children.values()


class Watcher:
    """Tells the frame hook which calls to compile during one call of a method."""

    def __init__(self, cache: Cache, root: torch.nn.Module) -> None:
        self.cache = cache
        self.root = root
        self.members: set[int] = set()
        self.unvisited = _breadth_first(root)  # most methods call only what is near the top

    def __call__(self, module: object) -> Variants | None:
        if not issubclass(type(module), torch.nn.Module) or not self._is_member(module):
            return None
        kind = _kind(cast(torch.nn.Module, module))
        return self.cache.submodules.get(kind) or self.cache.submodules.setdefault(
            kind, Variants(self.cache, Entry(), f"{type(module).__qualname__} in {self.cache.name}")
        )

    def _is_member(self, module: object) -> bool:
        while id(module) not in self.members:
            if (found := next(self.unvisited, None)) is None:
                return False
            self.members.add(found)
        return True


def call_watching(
    cache: Cache, module: torch.nn.Module, function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Calls a function with the module's submodules compiled, unless the module's own call has been left to eager."""
    scope = _C.innermost()
    if scope is not None and scope.cache is cache and (isinstance(scope, Variants) or scope.root is module):
        return function(*args, **kwargs)
    result = _C.watch(watcher := Watcher(cache, module), function, args, kwargs)
    is_suspended = inspect.isgenerator(result) and inspect.isgeneratorfunction(function)
    return _resumed_watching(watcher, result) if is_suspended else result


@handler(call_watching)
def _call_plainly(t: object, cache: object, module: object, function: object, /, *args: object, **kw: object) -> object:
    return TailCall(function, args, kw)


def _resumed_watching(
    watcher: Watcher, generator: Generator[object, object, object]
) -> Generator[object, object, object]:
    """The generator, watched while it runs and not while its consumer does."""
    resume: Callable[..., object] = generator.send
    given: object = None
    while True:
        try:
            item = _C.watch(watcher, resume, (given,), {})
        except StopIteration as stop:
            return stop.value
        try:
            resume, given = generator.send, (yield item)
        except BaseException as error:
            resume, given = generator.throw, error


def _in_place_of(function: Callable[..., object], watching: Callable[..., object]) -> Callable[..., object]:
    """`watching` with the function's name and sort. Servers ask `inspect` whether to iterate or await a result."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return function  # none of it runs during the call

    def generator(*args: object, **kwargs: object) -> Generator[object, object, object]:
        return (yield from cast(Generator[object, object, object], watching(*args, **kwargs)))

    return functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else watching)


class WatchingMethod:
    """A method of a compiled module. On the class it is the model's own function, so that it looks not overridden."""

    def __init__(self, cls: type, name: str, cache: Cache) -> None:
        @forwarder
        def method(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
            return call_watching(cache, module, getattr(cls, name), module, *args, **kwargs)

        self.cls = cls
        self.name = name
        self.method = _in_place_of(getattr(cls, name), method)

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> object:
        return getattr(self.cls, self.name) if module is None else types.MethodType(self.method, module)


def watching_methods(cls: type[torch.nn.Module], cache: Cache) -> dict[str, object]:
    """For a compiled module's class, the methods that the model adds to those of every module."""

    @forwarder
    def borrowed(module: torch.nn.Module, name: str) -> object:
        """An adapter's `__getattr__` may give a method of the model inside it."""
        found = cls.__getattr__(module, name)
        if is_compiling() or not isinstance(found, types.MethodType):
            return found
        watching = functools.partial(call_watching, cache, module, found.__func__)
        return types.MethodType(_in_place_of(found.__func__, watching), found.__self__)

    attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    methods: dict[str, object] = {
        name: WatchingMethod(cls, name, cache)
        for name, value in attributes.items()
        if isinstance(value, types.FunctionType) and not (name.startswith("__") or hasattr(torch.nn.Module, name))
    }
    return methods if cls.__getattr__ is torch.nn.Module.__getattr__ else methods | {"__getattr__": borrowed}
