"""A user's own Triton kernels. `kernel[grid](...)` and `triton.heuristics` are interpreted, down to the `run` here."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.numbers import constant_fold
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Unbuilt
from pycompile.capture.pytorch.triton_writes import is_tritons, written_parameters
from pycompile.capture.registry import named_handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import Unsupported
from pycompile.graph.triton_launch import Launch, handle_of
from pycompile.tracing.triton_launch import TracedLaunch

WRAPPERS = ("Autotuner", "Heuristics")
KERNELS = ("JITFunction", "InterpretedFunction")
REMEDY = "Wrap it in a custom operator to keep it in the graph."

Arguments = dict[str, object]


def _field(t: Trace, owner: object, name: str) -> Any:
    return t.realize(t.call(getattr, owner, name))


def _kind(t: Trace, layer: object) -> str:
    """The name of Triton's class whose `run` the object has."""
    run = t.lookup_special(layer, "run")
    kind = str(getattr(run, "__qualname__", "")).removesuffix(".run")
    if not is_tritons(run) or kind not in (*WRAPPERS, *KERNELS):
        raise Unsupported(f"a Triton kernel is started through a {t.type_of(layer).__name__}", REMEDY)
    return kind


def _layers(t: Trace, kernel: object) -> list[object]:
    """The object that is started, then those that it wraps, down to the kernel itself."""
    layers = [t.realize(kernel)]
    while _kind(t, layers[-1]) in WRAPPERS:
        layers.append(_field(t, layers[-1], "fn"))
    return layers


def _configs(t: Trace, tuner: object) -> list[object]:
    return items_of(t, _field(t, tuner, "configs"))


def _refuse_hooks(t: Trace, tuners: Sequence[object], kernel: object) -> None:
    """Hooks are Python that is given the tensors, so they may write to any, or do anything else."""
    hooks = [_field(t, kernel, "pre_run_hooks")]
    for tuner in tuners:
        hooks += [_field(t, tuner, f"user_defined_{name}_hook") for name in ("pre", "post")]
        hooks += [_field(t, config, "pre_hook") for config in _configs(t, tuner)]
    if any(t.call(bool, hook) for hook in hooks):
        raise Unsupported("a Triton kernel has a hook", REMEDY)


def _completions(t: Trace, layers: Sequence[object], given: Arguments) -> Iterator[Arguments]:
    """The arguments that may reach the kernel, once its wrappers have added theirs."""
    layer, *inner = layers
    if not inner:
        yield given
    elif _kind(t, layer) == "Autotuner":
        for config in _configs(t, layer):
            yield from _completions(t, inner, given | dict(mapping_items(t, t.call(_field(t, config, "all_kwargs")))))
    else:
        for name, heuristic in mapping_items(t, _field(t, layer, "values")):
            given = given | {name: t.call(heuristic, dict(given))}
        yield from _completions(t, inner, given)


def _grids(
    t: Trace, layers: Sequence[object], names: Sequence[str], given: Arguments, grid: object
) -> tuple[tuple[str, ...], dict[tuple[object, ...], list[object]]]:
    """The parameters that autotuners set, and the grid for each choice of their values."""
    if not t.call(callable, grid):
        return (), {(): items_of(t, grid)}
    function = _field(t, layers[-1], "fn")
    defaults = items_of(t, _field(t, function, "__defaults__") or ())
    optional = dict(zip(reversed(names), reversed(defaults), strict=False))
    configs = [config for layer in layers if _kind(t, layer) == "Autotuner" for config in _configs(t, layer)]
    chosen = {name for config in configs for name, _ in mapping_items(t, _field(t, config, "kwargs"))}
    tuned = tuple(name for name in names if name in chosen)
    grids: dict[tuple[object, ...], list[object]] = {}
    for arguments in _completions(t, layers, given):
        complete = optional | arguments
        if not complete.keys() >= set(names):
            raise Unsupported("a Triton kernel lacks an argument")
        sizes = items_of(t, t.call(grid, {name: complete[name] for name in names}))
        first = grids.setdefault(t.as_constant(tuple(complete[name] for name in tuned)), sizes)
        if first is not sizes and not t.call(bool, t.call(list.__eq__, first, sizes)):
            raise Unsupported("the grid of a Triton kernel depends on more than its arguments", REMEDY)
    return tuned, grids


def _handle(t: Trace, value: object) -> object:
    """An integer input of the graph that stands for the object."""
    handle = t.heap.guard_call(handle_of, value)
    t.inputs.derived.add(handle.source)
    return t.realize(handle)


def _is_dtype(t: Trace, value: object) -> bool:
    kind = t.type_of(value)
    return kind.__name__ == "dtype" and is_tritons(kind)


def _require_plain(t: Trace, value: object, name: str) -> None:
    kind = t.type_of(value)
    if kind is tuple:
        for item in items_of(t, value):
            _require_plain(t, item, name)
    elif kind not in (type(None), bool, int, float, str):
        raise Unsupported(f"the argument {name} of a Triton kernel is or holds a {kind.__name__}", REMEDY)


@named_handler("triton.runtime.jit", "JITFunction.run")
@named_handler("triton.runtime.interpreter", "InterpretedFunction.run")
@named_handler("triton.runtime.autotuner", "Autotuner.run")
def run(t: Trace, kernel: object, /, *args: object, grid: object, warmup: object, **kwargs: object) -> object:
    layers = _layers(t, kernel)
    tuners = [layer for layer in layers if _kind(t, layer) == "Autotuner"]
    _refuse_hooks(t, tuners, layers[-1])
    function = _field(t, layers[-1], "fn")
    names = t.as_constant(_field(t, layers[-1], "arg_names"))
    if t.as_constant(warmup) or len(args) > len(names) or function.__code__.co_flags & inspect.CO_VARARGS:
        raise Unsupported("a Triton kernel is only compiled, or is given a varying number of arguments", REMEDY)
    order = [*names[: len(args)], *kwargs]
    given = dict(zip(order, (*args, *kwargs.values()), strict=True))
    if len(given) < len(order):
        raise Unsupported("a Triton kernel is given an argument twice")

    tensors = {name: t.realize(x) for name, x in given.items() if issubclass(t.type_of(x), torch.Tensor)}
    if not tensors.keys() <= set(names):
        raise Unsupported("a Triton kernel is given a tensor that it does not take")
    devices = {t.call(getattr, tensor, "device") for tensor in tensors.values()}
    if len(devices) != 1:
        raise Unsupported("a Triton kernel is given no tensor, or tensors on several devices", REMEDY)
    handles = {name: _handle(t, x) for name, x in given.items() if _is_dtype(t, x)}
    for name in (name for name in order if name not in tensors and name not in handles):
        _require_plain(t, given[name], name)
    written = set(written_parameters(t, layers[-1], tensors))
    for tuner in tuners:
        written.update(tensors.keys() & t.as_constant(_field(t, tuner, "reset_to_zero")))
    tuned, grids = _grids(t, layers, names, given, grid)
    if any(t.type_of(size) is not int for sizes in grids.values() for size in sizes):
        raise Unsupported("the grid of a Triton kernel holds something other than integers")

    launch = Launch(
        f"triton.{function.__name__}",
        keywords=tuple(kwargs),
        written=tuple(at for at, name in enumerate(order) if name in written),
        handles=tuple(at for at, name in enumerate(order) if name in handles),
        tuned=tuned,
        choices=tuple(grids),
        device=devices.pop(),
        tensors=tuple((order.index(name), names.index(name)) for name in tensors),
        has_heuristics=any(_kind(t, layer) == "Heuristics" for layer in layers),
    )
    operands = _handle(t, layers[0]), list(grids.values()), *(given | handles).values()
    t.recorder.call(TracedLaunch(launch), operands, {}, must=True)
    return t.note_created(Unbuilt())  # Triton gives the compiled kernel. Code that uses it needs a graph break.


@named_handler("triton", "next_power_of_2")
def next_power_of_2(t: Trace, n: object) -> object:
    """In one step. Its shifts would each be specialized when they give 0 or 1."""
    if t.type_of(n) is not int:
        raise Unsupported("next_power_of_2 is given something other than an integer")
    return constant_fold(t, queries.next_power_of_2, n)


@named_handler("torch._library.triton", "wrap_triton")
def wrap_triton(t: Trace, kernel: object, /) -> object:
    if _kind(t, kernel) == "Heuristics":
        raise Unsupported("wrap_triton refuses triton.heuristics")
    return kernel
