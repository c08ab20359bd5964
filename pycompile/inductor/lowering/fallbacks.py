"""Finds the calls that a graph leaves to ATen for want of a lowering."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Container

from pycompile.diagnostics import log
from pycompile.graph import Graph, Node
from pycompile.graph.blocks import Block, BlockBackward
from pycompile.graph.convention import Fallbacks
from pycompile.graph.nested import all_nodes
from pycompile.graph.regions import Region
from pycompile.prims.core import Prim

_FUSED_IN_THE_LIBRARY = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "mkldnn_rnn_layer",
    "_cudnn_rnn",
)
# Calls that are chosen for speed, and the reading of a number. Products and convolutions are primitives, so one that is
# still an ATen call has been declined, and counts.
EXCUSED = frozenset(
    [f"aten.{name}{suffix}.default" for name in _FUSED_IN_THE_LIBRARY for suffix in ("", "_backward")]
    + ["aten._local_scalar_dense.default"]
)


def _fallback_name(node: Node, left_to_aten: Container[Node]) -> str | None:
    if isinstance(node.target, Prim):
        return f"aten.{node.target.name}.default" if node in left_to_aten else None
    name = repr(node.operator)
    if isinstance(node.target, BlockBackward) or isinstance(getattr(node.target, "op", None), Block):
        return name
    # An earlier stage may stand a Python function in for several ATen calls. One with an effect is only a check.
    is_composite = inspect.isfunction(node.target) and not node.has_effect
    return name if is_composite or (name.startswith("aten.") and name not in EXCUSED) else None


def find_fallbacks(graph: Graph, left_to_aten: Container[Node]) -> Fallbacks:
    names: list[str] = []
    of_region = functools.cache(lambda region: find_fallbacks(region.body, left_to_aten))
    for node in all_nodes(graph):
        if isinstance(node.target, Region):
            names += of_region(node.target)
        elif name := _fallback_name(node, left_to_aten):
            names.append(name)
            log.stage("fallbacks", f"{node.origin}: {name} is left to ATen".__str__, [node.origin], name)
    return tuple(names)
