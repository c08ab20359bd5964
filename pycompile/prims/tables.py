"""The pass by which a loop's body looks up the floats that change from trip to trip, in constant tensors."""

from __future__ import annotations

import dataclasses

import torch

from pycompile.graph import Graph, Node
from pycompile.graph.nested import Nested
from pycompile.prims import ops
from pycompile.prims.core import building
from pycompile.symbolic.real import SymbolicFloat


def with_lookups(op: Nested) -> Nested:
    """Among primitives, only `full` takes such a float."""
    if not op.numbers:
        return op
    [body] = op.bodies
    *others, index = body.inputs
    inputs, numbers = others[: -len(op.numbers)], others[-len(op.numbers) :]
    tables = {node.meta: table for node, table in zip(numbers, op.numbers, strict=True)}
    with building(Graph()) as graph:
        new: dict[Node, Node] = {node: graph.add_input(node.meta) for node in (*inputs, index)}
        for node in body.nodes:
            graph.provenance = node.provenance
            value = node.args[1] if node.target is ops.full else None
            if isinstance(value, SymbolicFloat) and value.bits in tables:
                meta = node.tensor
                table = ops.constant(torch.tensor(tables[value.bits], dtype=torch.float64, device=meta.device))
                new[node] = ops.broadcast_to(ops.select(table, 0, index.meta).to(meta.dtype), meta.shape).node
            else:
                new[node] = graph.add_like(node, new.__getitem__)
    graph.outputs = [new[node] for node in body.output_nodes]
    return dataclasses.replace(op, bodies=[graph], numbers=())
