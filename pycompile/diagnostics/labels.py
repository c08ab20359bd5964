"""The labels of plans and kernels. To a profiler they are text; `explain` also reads what they carry."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch

from pycompile.graph import Origin
from pycompile.symbolic.expr import Size, Symbol, substitute


class PlanLabel(str):
    symbols: Mapping[Symbol, int]  # the position of each among the plan's arguments


class KernelLabel(str):
    """Of a kernel or a template. The sizes are those of all its launches together."""

    origins: Sequence[Origin]
    launches: int
    shapes: str  # with a `{}` for each of `sizes`
    sizes: Sequence[Size]
    operations: Size  # multiply-adds, or instructions of about their cost, if there were no vectors
    traffic: Sequence[tuple[Size, Size]]  # for each buffer: its bytes, and those that the loops would touch

    def with_sizes(self, values: Mapping[Symbol, Size]) -> KernelLabel:
        """That of another layer's replica, in which these sizes take the place of symbols."""
        sizes = [substitute(size, values) for size in self.sizes]
        operations = substitute(self.operations, values)
        traffic = [(substitute(whole, values), substitute(touched, values)) for whole, touched in self.traffic]
        if (sizes, operations, traffic) == (self.sizes, self.operations, self.traffic):
            return self
        label = KernelLabel(self)
        vars(label).update(vars(self), sizes=sizes, operations=operations, traffic=traffic)
        return label


def module_names(root: torch.nn.Module) -> dict[int, str]:
    """What reports call each of a model's modules, by id. Layers that differ only in their numbers share a name."""
    names: dict[int, str] = {}
    queue = [(root, type(root).__name__)]
    for module, path in queue:
        names.setdefault(id(module), path if module is root else f"{path} ({type(module).__name__})")
        folder = path if module is root else re.sub(r"(?<=\.)(\D*)\d+$", r"\1*", path)
        children = vars(module).get("_modules")  # TorchScript's is no dict
        for name, child in dict.items(children) if isinstance(children, dict) else ():
            if issubclass(type(child), torch.nn.Module) and id(child) not in names:
                queue.append((child, f"{folder}.{'*' if name.isdecimal() else name}"))
    return names
