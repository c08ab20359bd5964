"""Measures a model, compiled and in eager."""

from __future__ import annotations

import contextlib
import copy
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pycompile import api
from pycompile.api import quantizing
from pycompile.diagnostics.comparison import GRADIENT_SLACK, difference, parts, relative_error

ROUNDS, SECONDS_PER_TURN = 7, 0.1


def run(
    target: str, train: bool, mode: str, quantize: str | None, autocast: str | None, freezing: bool, dynamic: bool
) -> int:
    try:
        make = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        sys.exit(f"{target} cannot be found: {error}. Name it as module:function, from the folder that has the module.")
    made = make() if callable(make) else None
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and callable(made[0])):
        sys.exit(f"{target} must be a function that returns a model and its inputs: `return model, (x,)`")
    return compare(made[0], made[1], train, quantize, autocast, mode=mode, freezing=freezing, dynamic=dynamic or None)


def compare(
    model: Any,
    inputs: Any,
    train: bool = False,
    quantize: str | None = None,
    autocast: str | None = None,
    **settings: Any,
) -> int:
    """Prints the figures. The status is 1 if the results differ or nothing was compiled.

    Gain and error are against the model as it is given. Results must agree with eager's at the lowered precision.
    """
    args, kwargs = (
        ((), inputs)
        if isinstance(inputs, Mapping)
        else (inputs if isinstance(inputs, (tuple, list)) else (inputs,), {})
    )
    if quantize and not isinstance(model, torch.nn.Module):
        sys.exit("--quantize needs a model that is a torch.nn.Module")
    lowered = quantizing.quantize(copy.deepcopy(model), quantize) if quantize else model

    def step(function: Any, is_lowered: bool = True) -> Callable[[], tuple[object, object]]:
        """A call that gives the result and the gradients."""
        tensors = [x for x in (*getattr(function, "parameters", list)(), *parts(inputs)) if torch.is_tensor(x)]
        leaves = [x for x in tensors if x.requires_grad]
        casting: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if autocast and is_lowered:
            casting = torch.autocast("cuda" if any(x.is_cuda for x in tensors) else "cpu", getattr(torch, autocast))

        def call() -> tuple[object, object]:
            with torch.set_grad_enabled(train):
                with casting:
                    result = function(*args, **kwargs)
                if not train:
                    return result, ()
                if not leaves or not (ends := [x for x in parts(result) if getattr(x, "requires_grad", False)]):
                    sys.exit("--train needs a result that requires gradients")
                return result, torch.autograd.grad([x.square().mean() for x in ends], leaves, allow_unused=True)

        return call

    start = time.perf_counter()
    original, compiled = step(model, is_lowered=False), step(api.compile(lowered, **settings))
    compiled()
    seconds, stats = time.perf_counter() - start, api.stats()
    eager, ours = _race(original, compiled)
    if _draws(original):
        compiled = step(api.compile(lowered, eager_random=True, **settings))
    got, want, exact = map(_seeded, (compiled, step(lowered), original))
    found = difference(got, want, GRADIENT_SLACK if train else 1, is_narrow=bool(quantize or autocast))
    counts = {"graph": stats.graphs, "break": stats.graph_breaks, "kernel": stats.kernels}
    counted = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    print(f"first call    {seconds:.2f} s ({counted})")
    print(f"speed-up      {eager / ours:.2f}x ({1e3 * ours:.3g} ms against eager's {1e3 * eager:.3g} ms)")
    print(f"error         {relative_error(got[0], exact[0]):.1e} of the results of the model as given")
    print(f"pays off      {f'after {seconds / (eager - ours):.0f} calls' if ours < eager else 'never'}")
    print(f"results       {found or 'agree with eager'}{' at this precision' if quantize or autocast else ''}")
    if stats.graph_breaks or stats.eager_frames or not stats.graphs:
        print("Some of it is not compiled. `pycompile.explain(model)(*inputs)` says why.")
    return int(bool(found or not stats.graphs))


def _seeded(step: Callable[[], tuple[object, object]]) -> tuple[object, object]:
    torch.manual_seed(0)
    return step()


def _draws(step: Callable[[], Any]) -> bool:
    before = torch.get_rng_state()
    step()
    return torch.cuda.is_initialized() or not torch.equal(before, torch.get_rng_state())


def _race(*steps: Callable[[], Any]) -> list[float]:
    """The median time of each, taken in turns."""

    def seconds(step: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = [max(1, int(SECONDS_PER_TURN / seconds(step, 2))) for step in steps]
    rounds = [list(map(seconds, steps, repeats)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
