"""`torch._foreach_*` functions as one call for each tensor, so that they fuse, and factors that are tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn

COUNTERPARTS: dict[str, Any] = {
    "norm": torch.linalg.vector_norm,
    "pow": torch.pow,
    **{f"maximum{suffix}": getattr(torch.Tensor, f"clamp_min{suffix}") for suffix in ("", "_")},
    **{f"minimum{suffix}": getattr(torch.Tensor, f"clamp_max{suffix}") for suffix in ("", "_")},
}
# Functions with a factor that Python's argument parser would read out of a tensor, and that factor's name.
FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
FACTOR_OF = {
    function: factor
    for name, factor in FACTORS.items()
    for function in (getattr(torch, name), getattr(torch.Tensor, name), getattr(torch.Tensor, f"{name}_"))
}


def with_factor_applied(
    t: Trace, function: Any, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Sequence[object], dict[str, object]]:
    """The arguments of a torch call, with a factor that is a tensor multiplied into its operand."""
    factor = FACTOR_OF.get(function, "")
    if len(args) < 2 or not all(issubclass(t.type_of(x), torch.Tensor) for x in (kwargs.get(factor), args[1])):
        return args, kwargs
    scale, dtype = t.realize(kwargs[factor]), t.call(getattr, args[1], "dtype")
    if type(scale) is not StandIn or scale.ndim or not (scale.is_floating_point() and dtype.is_floating_point):
        return args, kwargs
    scaled = t.call(torch.Tensor.to, t.call(torch.mul, args[1], t.call(torch.Tensor.detach, scale)), dtype)
    return (args[0], scaled, *args[2:]), {name: value for name, value in kwargs.items() if name != factor}


def _with_factor(function: Any, t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    return t.recorder.call(function, *with_factor_applied(t, function, args, kwargs))


for _function in FACTOR_OF:
    handler(_function)(functools.partial(_with_factor, _function))


def _for_each(name: str, function: Any, t: Trace, /, *args: Any, **kwargs: Any) -> Any:
    arguments = list(args)
    if name.startswith("addc") and len(arguments) == 4:
        factors = arguments.pop()
        is_vector = issubclass(t.type_of(factors), torch.Tensor)
        kwargs["value"] = t.call(torch.Tensor.unbind, factors) if is_vector else factors
    given = dict(enumerate(arguments)) | kwargs
    lists = {key: items_of(t, x) for key, x in given.items() if issubclass(t.type_of(x), (list, tuple))}
    if len({len(items) for items in lists.values()}) != 1 or not all(lists.values()) or {"self", "scalars"} & {*given}:
        raise Unsupported(f"torch._foreach_{name} is called with unusual arguments")
    results = []
    for row in zip(*lists.values(), strict=True):
        one = given | dict(zip(lists, row, strict=True))
        results.append(
            t.call(function, *[one[at] for at in range(len(arguments))], **{key: one[key] for key in kwargs})
        )
    return args[0] if name.endswith("_") else tuple(results)


for _name in (name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")):
    if _function := COUNTERPARTS.get(_name, getattr(torch.Tensor, _name, None)):
        handler(getattr(torch, f"_foreach_{_name}"))(functools.partial(_for_each, _name, _function))


@handler(torch._C._group_tensors_by_device_and_dtype)
def group_tensors(t: Trace, columns: Any, with_indices: Any) -> dict[Any, Any]:
    lists = [items_of(t, column) for column in items_of(t, columns)]
    groups: dict[Any, Any] = {}
    for position, first in enumerate(lists[0]):
        key = tuple(t.call(getattr, first, name) for name in ("device", "dtype"))
        members, indices = groups.setdefault(key, ([[] for _ in lists], []))
        for member, items in zip(members, lists, strict=True):
            member += items[position : position + 1]
        if t.as_constant(with_indices):
            indices.append(position)
    return groups
