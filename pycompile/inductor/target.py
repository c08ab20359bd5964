"""What the passes that all code generators share need to know about one of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch

from pycompile.graph import TensorMeta
from pycompile.inductor.ir.loops import Step
from pycompile.inductor.passes.fusion import Schedule

Rule = Callable[..., object]  # takes the lowering, the node and its lowered arguments, and gives its lowered value


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A code generator. `cpp/target.py` and `triton/target.py` each define one."""

    rules: Mapping[object, Rule]  # for the operators, and kinds of primitives, that have no shared rule
    schedule: Schedule
    prefers_channels_last: Callable[[TensorMeta], bool]  # for the operands of convolutions
    accumulates: Callable[[torch.dtype], bool]  # whether its kernels can add to an element at a computed position
    # Builds the machine code of fused steps that the plan does not build when it is loaded.
    precompile: Callable[[Sequence[Step]], None] = lambda steps: None


Targets = Mapping[torch.device, Target]
