"""The graph that every stage reads and writes. Its nodes call torch functions, ATen operators or primitives."""

from pycompile.graph.ir import (
    Graph,
    Node,
    Origin,
    Provenance,
    TensorMeta,
    leaves,
    leaves_of,
    map_leaves,
    map_nodes,
    nodes_in,
)
from pycompile.graph.modes import Modes

__all__ = [
    "Graph",
    "Modes",
    "Node",
    "Origin",
    "Provenance",
    "TensorMeta",
    "leaves",
    "leaves_of",
    "map_leaves",
    "map_nodes",
    "nodes_in",
]
