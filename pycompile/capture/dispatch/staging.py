"""What a back end was given for a variant's graph. With it, the graph can be compiled for another instruction set."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.graph import Graph, Modes
from pycompile.graph.leafness import is_leaf
from pycompile.options import Options
from pycompile.records import NamedTuple
from pycompile.symbolic.scope import Scope


class Example(NamedTuple):
    """What the built-in back ends ask of an example tensor, beyond what the graph says of it."""

    is_weight: bool
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> Example:
        return cls(isinstance(x, torch.nn.Parameter) and not x.is_inference(), x.requires_grad, is_leaf(x))

    def tensor(self) -> torch.Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.empty(0, requires_grad=self.requires_grad)
            if self.is_weight:
                return torch.nn.Parameter(leaf, self.requires_grad)
            return leaf if self.is_leaf else leaf.clone()


class Staging(NamedTuple):
    graph: Graph | None  # None if it is the one that the frame's `Deopt` holds, which is then stored only once
    examples: Sequence[object]  # with an `Example` for each tensor
    options: Options
    scope: Scope
    modes: Modes
