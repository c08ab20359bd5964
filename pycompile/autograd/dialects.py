"""What this stage knows of the later ones: their compilers, and their operators, be they ATen's or primitives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from pycompile.autograd.views import is_view_call
from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.convention import CompiledGraph, InputUpdate
from pycompile.graph.operators import Kind, Target
from pycompile.prims import ops
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.records import NamedTuple
from pycompile.tracing.schemas import aten


class Dialect(NamedTuple):
    is_view: Callable[[Node], bool]
    is_cheap: Callable[[Node], bool]  # computing it again costs less than keeping it
    fuses: Callable[[Node], bool]  # neither its operands nor its result have to be in memory
    is_sum: Callable[[Node], bool]  # of its two operands
    copy: Target  # an operator whose result shares memory with no input or earlier output
    zeros: Callable[[Graph, TensorMeta], Node]
    writes_in_place: bool  # whether it has an operator for a write to a part of an input

    def __reduce__(self) -> str:
        return "PRIMS" if self is PRIMS else "ATEN"


PRIMS: Dialect = Dialect(
    is_view=lambda node: node.kind in (Kind.VIEW, Kind.LAYOUT),
    is_cheap=lambda node: (
        node.kind in (Kind.VIEW, Kind.LAYOUT, Kind.ELEMENTWISE, Kind.SOURCE) or node.target in (ops.pad, ops.take)
    ),
    fuses=lambda node: PRIMS.is_cheap(node) or node.kind is Kind.REDUCTION,
    is_sum=lambda node: node.target is ops.add,
    copy=ops.unalias,
    zeros=lambda graph, meta: graph.add(ops.full, (meta.shape, 0, meta.dtype, meta.device), None, meta),
    writes_in_place=True,
)
ATEN: Dialect = Dialect(
    is_view=lambda node: is_view_call(node) or node.target is aten._unsafe_view.default,
    is_cheap=lambda node: (
        ATEN.is_view(node) or (node.target in DECOMPOSITIONS and DECOMPOSITIONS[node.target].pointwise)
    ),
    fuses=lambda node: ATEN.is_cheap(node),
    is_sum=lambda node: (
        node.target is aten.add.Tensor and not node.kwargs and len({x.meta for x in (node, *node.operands)}) == 1
    ),
    copy=aten.clone.default,
    zeros=lambda graph, meta: graph.add(
        torch.ops.aten.zeros.default, (meta.shape,), {"dtype": meta.dtype, "device": meta.device}, meta
    ),
    writes_in_place=False,
)


ForwardCompiler = Callable[[Graph, Sequence[InputUpdate]], CompiledGraph]


class Compilers(NamedTuple):
    """What the later stages do with functional graphs."""

    lower: Callable[[Graph], Graph]  # from ATen to the dialect
    dialect: Dialect
    forward: ForwardCompiler
    backward: Callable[[Graph], CompiledGraph]  # its function takes one list, and may empty it
    kernel_randomness: bool = False
    # In place of `forward`, for a whole graph without gradients.
    inference: ForwardCompiler | None = None
    # In place of `forward`, for one with gradients. It is given the inputs that it may store some outputs into.
    storing: Callable[[Graph, Mapping[int, int]], CompiledGraph] | None = None
    takes_regions: Callable[[Graph], bool] | None = None  # whether the layers of a graph of torch calls may be regions
    is_stored: bool = False
    remake: Callable[[], Compilers] | None = None  # it gives these compilers again, and can be stored
