"""What the passes that all code generators share need to know about one of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch

from pycompile.graph import Node
from pycompile.inductor.ir.code import PrintedSteps
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Step
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.passes.fusion import Schedule
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host

Rule = Callable[..., object]  # takes the lowering, the node and its lowered arguments, and gives its lowered value


class Storage(NamedTuple):
    """When a tensor is stored, and not computed again wherever it is used."""

    is_shared: Callable[[Usage, Node, Lazy], bool]  # for the sake of its several users
    is_hoisted: Callable[[Lazy, float], bool]  # if each element is read so many times
    is_too_long: Callable[[Node, Lazy], bool]  # for compile time to stay linear in the length of a chain
    unrolls: Callable[[Lazy, int], bool]  # whether a reduction of so few of its elements is written out instead
    most_inlined_pieces: int  # of a concatenation


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A code generator. `cpp/target.py` and `triton/target.py` each define one."""

    isa: Host  # the CPU's instruction set: for C++ kernels, and for the library's kernels on CPU tensors
    rules: Mapping[object, Rule]  # its own, for operators and kinds of primitives. They come before the shared ones
    storage: Storage
    schedule: Schedule
    prefers_channels_last: Callable[[Node], bool]  # for the operands of a convolution
    accumulates: Callable[[torch.dtype], bool]  # whether its kernels can add to an element at a computed position
    # Takes a program's steps after fusion, and gives the code of those that the plan's executor is to launch itself.
    generate_code: Callable[[Sequence[Step]], PrintedSteps]
    # Whether inputs are written for good while memory is still to be allocated. Running out of it is then final.
    writes_early: bool = False
    has_tensor_cores: bool = False  # whether the rewrites of `tensor_cores.py` pay
    # Whether a three-dimensional convolution, or the gradient of its weights, is better computed in two dimensions.
    folds_depth: Callable[[Node], bool] = lambda node: False


Targets = Mapping[torch.device, Target]
