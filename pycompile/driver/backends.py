"""Backends by name. The stages behind them are imported only once there is a graph to compile."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pycompile.capture.dispatch.cache import Backend, Cache, Conversion, Variants
from pycompile.graph import Graph
from pycompile.graph.convention import Staged
from pycompile.options import Options, unknown
from pycompile.runtime.collector import long_lived

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUPS = ("pycompile_backends", "torch_dynamo_backends")


def _convert_frame(variants: Variants, function: types.FunctionType, values: Sequence[object]) -> Conversion:
    import_compiler()
    from pycompile.capture.convert import convert_frame

    return convert_frame(variants, function, values)


@functools.cache
def import_compiler() -> None:
    """`background` does so ahead of the first call. Each child process would otherwise import it again."""
    with long_lived(), torch._C.DisableTorchFunction():
        for name in ("capture.convert", "capture.dispatch.forking", "driver.pipelines"):
            importlib.import_module(f"pycompile.{name}")


def new_cache(name: str, backend: Backend, options: Options) -> Cache:
    return Cache(name, backend, options, _convert_frame)


def _built_in(name: str, graph: Graph, examples: Sequence[object], options: Options) -> Staged:
    from pycompile.driver.pipelines import PIPELINES

    if options.verify:
        from pycompile.driver.verification import require_agreement

        require_agreement(graph, examples, options, name)
    return PIPELINES[name](graph, examples, options)


BUILT_IN = {
    name: Backend(
        functools.partial(_built_in, name), commits_last=name != "eager", generates_code=name == "inductor", nests=True
    )
    for name in ("inductor", "prims", "aot_eager", "eager")
}
_registered: dict[str, object] = {}


def _entry_points() -> dict[str, EntryPoint]:
    from importlib import metadata  # which is slow to import

    return {point.name: point for group in ENTRY_POINT_GROUPS[::-1] for point in metadata.entry_points(group=group)}


def list_backends() -> list[str]:
    """The names that `compile` takes as its `backend`."""
    return sorted({*BUILT_IN, *_registered, *_entry_points()})


def register_backend(compiler_fn: Any = None, name: str | None = None) -> Any:
    """Gives a backend a name, by default the function's own. It also serves as a decorator."""
    if compiler_fn is None:
        return functools.partial(register_backend, name=name)
    if not (callable(compiler_fn) or isinstance(compiler_fn, Backend)):
        raise TypeError(f"a backend is a function of a GraphModule and its example inputs, not {compiler_fn!r}")
    name = getattr(compiler_fn, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name:
        raise TypeError(f"this backend needs a string as its name, not {name!r}")
    if name in BUILT_IN or _registered.setdefault(name, compiler_fn) is not compiler_fn:
        raise ValueError(f"there is a backend named {name!r} already")
    return compiler_fn


def aot_backend(forward_compiler: Callable[..., Any], backward_compiler: Callable[..., Any] | None = None) -> Any:
    """A backend that hands functional ATen graphs to these compilers, as `(GraphModule, example_inputs)`."""
    if not callable(forward_compiler) or not (backward_compiler is None or callable(backward_compiler)):
        raise TypeError("aot_backend takes functions of a GraphModule and its example inputs")
    from pycompile.driver.pipelines import from_aten_compilers

    return Backend(from_aten_compilers(forward_compiler, backward_compiler or forward_compiler), True)


def find_backend(backend: object) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if callable(backend):
        from pycompile.driver.pipelines import from_fx_compiler

        return Backend(from_fx_compiler(backend), commits_last=False)
    if not isinstance(backend, str) or not (
        backend in BUILT_IN or backend in _registered or backend in _entry_points()
    ):
        raise unknown("backend", backend, list_backends())
    return BUILT_IN.get(backend) or find_backend(_registered.get(backend) or _entry_points()[backend].load())
