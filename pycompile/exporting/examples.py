"""The example call that a model is exported with: its inputs, their names, and the same call at other sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import torch
from torch.utils import _pytree as pytree

from pycompile.records import NamedTuple
from pycompile.runtime.exported import DTYPES, MAX_RANK

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of all the inputs
MARKS = "_dynamo_dynamic_indices"  # the attribute that `mark_dynamic` sets
SCRIPTED = (torch.ScriptModule, torch.ScriptFunction)  # a scripted `nn.Module` holds one as `_c`


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def complaint_about(dtype: torch.dtype, rank: int) -> str | None:
    """Why the C interface cannot pass such a tensor, if it cannot."""
    if dtype_name(dtype) not in DTYPES:
        return f"has dtype {dtype_name(dtype)}, and the supported ones are {', '.join(DTYPES)}"
    return f"has more than {MAX_RANK} dimensions" if rank > MAX_RANK else None


def name_for(start: str, path: Sequence[object]) -> str:
    """Such as `cache.0.keys`, for a path through containers."""
    return ".".join([start, *[str(key).strip("[].'") for key in path]]).strip(".")


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    marked: frozenset[int]  # its dimensions that are to be dynamic


class Example:
    """A model and its arguments. The inputs are the tensors among those, in the order of torch's pytrees."""

    def __init__(self, model: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if isinstance(getattr(model, "_c", model), SCRIPTED):
            raise TypeError("a TorchScript model cannot be exported: export the module that it was made from")
        self.model = model
        entries, self._structure = pytree.tree_flatten_with_path([*args, *kwargs.values()])
        self._leaves = [leaf for _, leaf in entries]
        self._keywords = list(kwargs)
        names = [*_positional_names(model, len(args)), *kwargs]
        tensors = [(path, x) for path, x in entries if isinstance(x, torch.Tensor)]
        self.inputs = [
            _input(name_for(names[cast(pytree.SequenceKey, path[0]).idx], path[1:]), x) for path, x in tensors
        ]
        self.shapes: Shapes = tuple(tuple(x.shape) for _, x in tensors)

    def call_with(self, shapes: Shapes) -> tuple[list[torch.Tensor], tuple[object, ...], dict[str, object]]:
        """The inputs, `args` and `kwargs`. The inputs are contiguous and share nothing, as the library's will."""
        inputs = [torch.zeros(shape, dtype=x.dtype, device="cpu") for x, shape in zip(self.inputs, shapes, strict=True)]
        for tensor, x in zip(inputs, self.inputs, strict=True):
            setattr(tensor, MARKS, set(x.marked))
        rest = iter(inputs)
        values = self._structure.unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in self._leaves])
        count = len(values) - len(self._keywords)
        return inputs, tuple(values[:count]), dict(zip(self._keywords, values[count:], strict=True))


def _input(name: str, x: torch.Tensor) -> Input:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided
    if complaint := complaint_about(x.dtype, x.ndim) if is_plain else "is not a plain tensor on the CPU":
        raise ValueError(f"the input {name} {complaint}")
    return Input(name, x.dtype, frozenset(getattr(x, MARKS, ())))


def _positional_names(model: Callable[..., object], count: int) -> list[str]:
    function = model.forward if isinstance(model, torch.nn.Module) else model
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    parameters = inspect.signature(function).parameters.values() if is_python else ()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *[f"args.{at}" for at in range(count - len(names))]]
