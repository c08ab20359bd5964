"""`compile`, and the functions that act on all compiled code."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from pycompile.api import functions, modules
from pycompile.capture.dispatch import storage
from pycompile.diagnostics import log
from pycompile.diagnostics import stats as statistics
from pycompile.driver import backends
from pycompile.errors import CompileError, EagerByDesign
from pycompile.options import SPELLINGS, parse_options
from pycompile.runtime.cache import store
from pycompile.runtime.cpu import loader
from pycompile.runtime.extension import _C


def compile(
    model: Any = None,
    *,
    mode: str | None = "default",
    dynamic: bool | None = None,
    fullgraph: bool = False,
    backend: Any = "inductor",
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    **more_options: Any,
) -> Any:
    """Compiles a function, method or module when it is first called. Without `model`, gives a decorator.

    Args:
        mode: "default", "reduce-overhead", "max-autotune" or "max-autotune-no-cudagraphs".
        dynamic: None makes a size symbolic once it changes, True does so from the start, and False never does.
        fullgraph: raise, rather than fall back to Python, for anything that cannot be compiled.
        backend: "inductor"; a debugging stop, "eager", "aot_eager" or "prims"; a registered name; or a function
            that takes a `torch.fx.GraphModule` and example inputs, and returns a callable.
        options: `background`, `eager_random`, `freezing`, `memory_budget`, `name`, `recompile_limit`, `verify`. Each
            may also be a keyword.
        disable: return `model` as it is.
    """
    settings = functions.Settings(backend, parse_options(mode, dynamic, fullgraph, options, more_options))
    backends.find_backend(backend)
    log.wanted_stages(), store.limit()  # a bad setting in the environment raises here, at once
    is_disabled = disable or os.environ.get("PYCOMPILE_DISABLE", "0") not in ("", "0")
    if settings.options.background and not is_disabled:
        backends.import_compiler()
    wrap = functools.partial(_wrap, settings, is_disabled)
    return wrap if model is None else wrap(model)


def _wrap(settings: functions.Settings, is_disabled: bool, model: Any) -> Any:
    if not callable(model):
        raise TypeError(f"compile takes a function, a method or a module, not {model!r}; all else is by keyword")
    if is_disabled or getattr(model, "_torchdynamo_disable", False) is True:
        return model
    if isinstance(model, torch.jit.ScriptModule):  # it has no Python to read
        cause = EagerByDesign("a TorchScript module").cause
        if settings.options.fullgraph:
            raise CompileError(f"{cause}. Compile the module that it was made from.")
        log.tell_once(cause)
        return model
    if isinstance(model, torch.nn.Module):
        return modules.compile_module(model, settings)
    return functions.compile_callable(model, settings)


def install() -> None:
    """Makes `torch.compile` and `Module.compile` call pycompile from now on, for libraries that call them."""
    theirs = torch.compile
    if getattr(theirs, "is_redirected", False):
        return

    @functools.wraps(theirs)
    def redirected(model: Any = None, *, options: Mapping[str, Any] | None = None, **settings: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if caller.startswith("torch.") and caller != "torch.nn.modules.module":  # as eager's `torch.cond` does
            return theirs(model, options=options and dict(options), **settings)  # type: ignore[arg-type]
        given = {**(options or {}), **{key: x for key, x in settings.items() if x is not None}}
        arguments = {
            key: given.pop(key) for key in ("mode", "dynamic", "fullgraph", "backend", "disable") if key in given
        }
        if foreign := sorted(given.keys() - set(SPELLINGS)):
            log.warn_once(
                f"options {foreign}", f"pycompile ignores these options of torch.compile: {', '.join(foreign)}"
            )
        return compile(model, options={key: x for key, x in given.items() if key not in foreign}, **arguments)

    redirected.is_redirected = True  # type: ignore[attr-defined]
    torch.compile = redirected


def stats() -> statistics.Stats:
    """What has been compiled since the last `reset()`."""
    return statistics.snapshot()


def reset() -> None:
    """Drops compiled code from memory and zeroes `stats()`. What is on disk stays."""
    functions.clear_caches()
    loader.forget_loaded()
    storage.in_use.clear()
    log.forget_warnings()
    statistics.clear()
    _C.release_arena()
