from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from pycompile import backends
from pycompile.api import functions, modules
from pycompile.diagnostics import log
from pycompile.diagnostics import stats as statistics
from pycompile.options import parse_options
from pycompile.runtime import kernel_cache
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
        backend: "inductor"; a debugging stop, "eager", "aot_eager" or "prims"; or a function that takes a
            `torch.fx.GraphModule` and example inputs, and returns a callable.
        options: `eager_random`, `freezing`, `memory_budget`, `name`, `recompile_limit`. Each may also be a keyword.
        disable: return `model` as it is.
    """
    settings = functions.Settings(backend, parse_options(mode, dynamic, fullgraph, options, more_options))
    backends.find_backend(backend)
    log.wanted_stages()
    is_disabled = disable or os.environ.get("PYCOMPILE_DISABLE", "0") not in ("", "0")
    wrap = functools.partial(_wrap, settings, is_disabled)
    return wrap if model is None else wrap(model)


def _wrap(settings: functions.Settings, is_disabled: bool, model: Any) -> Any:
    if not callable(model):
        raise TypeError(f"compile takes a function, a method or a module, not {model!r}; all else is by keyword")
    if is_disabled or getattr(model, "_torchdynamo_disable", False) is True:
        return model
    if isinstance(model, torch.nn.Module):
        return modules.compile_module(model, settings)
    return functions.compile_callable(model, settings)


def aot_backend(forward_compiler: backends.FxCompiler, backward_compiler: backends.FxCompiler | None = None) -> Any:
    """A backend that hands functional ATen graphs to these compilers, as `(GraphModule, example_inputs)`."""
    if not callable(forward_compiler) or not (backward_compiler is None or callable(backward_compiler)):
        raise TypeError("aot_backend takes functions of a GraphModule and its example inputs")
    return backends.from_aten_compilers(forward_compiler, backward_compiler or forward_compiler)


def stats() -> statistics.Stats:
    """What has been compiled since the last `reset()`."""
    return statistics.snapshot()


def reset() -> None:
    """Drops compiled code from memory and zeroes `stats()`. Kernels on disk stay."""
    functions.clear_caches()
    kernel_cache.forget_loaded()
    log.forget_warnings()
    statistics.clear()
    _C.release_arena()
