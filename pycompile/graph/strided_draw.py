"""The functional form of a random operator that fills a tensor which is not contiguous."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.graph.operators import Wrapper


class StridedDraw(Wrapper):
    """Draws into a tensor with the same strides, gaps included: they decide which element gets which number."""

    op: torch._ops.OpOverload  # such as `normal_`
    namespace = "aten"
    tags = (torch.Tag.nondeterministic_seeded,)

    @property
    def _schema(self) -> torch.FunctionSchema:
        return self.op._schema

    @property
    def overloadpacket(self) -> torch._ops.OpOverloadPacket:
        return self.op.overloadpacket

    def __call__(self, x: torch.Tensor, strides: Sequence[int], *args: object, **kwargs: object) -> torch.Tensor:
        return self.op(x.new_empty_strided(x.shape, strides), *args, **kwargs).clone()
