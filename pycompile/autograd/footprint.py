"""Makes a forward also give what it reads of the inputs that it writes in place.

A replay of the forward needs their old values. A copy of a whole input would cost what writing in place has saved.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pycompile.autograd.runtime.footprint import Read
from pycompile.graph import Graph, Node, TensorMeta, map_nodes
from pycompile.graph.convention import InputUpdate, Tracking
from pycompile.graph.ir import is_sequence
from pycompile.graph.operators import Kind
from pycompile.prims import ops
from pycompile.prims.core import Prim, Value, building
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint

STRIDED_VIEWS = (ops.permute, ops.narrow, ops.select, ops.unsqueeze, ops.diagonal)


class Access(NamedTuple):
    """Elements of one version of an input that the graph reads."""

    node: Node  # a view, a `take` from one, or a `write` that adds to one
    view: TensorMeta  # where that view lies in the input
    adds: bool = False  # whether it is the last of these

    @property
    def numel(self) -> Size:
        return (self.node.operand(5) if self.adds else self.node).tensor.numel


def idle_inputs(forward: Graph, updates: Sequence[InputUpdate]) -> set[int]:
    """The written inputs that a replay can take as they are by then, such as running statistics.

    They go only into new values that have no history, and through arithmetic that cannot fail.
    """
    untracked = {at for at, update in enumerate(updates) if update.tracking is not Tracking.HISTORY}
    matters = {x for at, x in enumerate(forward.outputs) if isinstance(x, Node) and at not in untracked}
    for node in reversed(forward.nodes):
        if node in matters or not _cannot_fail(node):
            matters.update(node.operands)
    return {update.position for update in updates if forward.inputs[update.position] not in matters}


def _cannot_fail(node: Node) -> bool:
    if isinstance(node.target, Prim) and node.kind is Kind.ELEMENTWISE:
        return not node.target.may_fail(node.tensor.dtype)
    return node.kind is Kind.VIEW or node.target in (ops.require_strides, ops.unalias)


def with_footprints(forward: Graph, positions: Sequence[int]) -> tuple[Graph, dict[int, list[Read]]]:
    """The forward with further outputs, and for each of the inputs at `positions` where its reads are among them."""
    if not positions:
        return forward, {}
    users = forward.users()
    accesses = {position: _accesses(forward.inputs[position], users) for position in positions}
    additions = {access.node for found in accesses.values() for access in found if access.adds}

    graph = Graph()
    new = {node: graph.add_input(node.meta) for node in forward.inputs}
    addends: dict[Node, Node] = {}  # for each write that accumulates, the values that it adds to
    with building(graph):
        for node in forward.nodes:
            if node in additions:
                graph.provenance = node.provenance
                x, shape, strides, offset, picks, values, _ = map_nodes(lambda x: Value(new[x]), node.args)
                view = ops.as_strided(ops.require_strides(x, x.meta.strides), shape, strides, offset)
                addends[node] = ops.take(view, values.shape, picks).node
            new[node] = graph.add_like(node, new.__getitem__)
        graph.outputs = map_nodes(new.__getitem__, forward.outputs)

        def output(value: Node | Size) -> int:
            graph.outputs.append(ops.unalias(Value(value)).node if isinstance(value, Node) else value)
            return len(graph.outputs) - 1

        def read(access: Access) -> Read:
            node, view, _ = access
            values = addends[node] if access.adds else new[node]
            picks = values.args[2] if values.target is ops.take else list(range(view.ndim))
            assert is_sequence(picks)
            return Read(
                shape=[output(size) for size in view.shape],
                strides=[output(step) for step in view.strides],
                offset=output(view.offset),
                axes={dim: pick for dim, pick in enumerate(picks) if isinstance(pick, int)},
                indices={dim: output(_unexpanded(x)) for dim, x in enumerate(picks) if isinstance(x, Node)},
                values=output(values),
            )

        reads = {position: [read(access) for access in found] for position, found in accesses.items()}
    return graph, reads


def _unexpanded(index: Node) -> Node:
    return index.operand(0) if index.target is ops.expand else index


def _accesses(first: Node, users: Mapping[Node, list[Node]]) -> list[Access]:
    """Those of all the versions of an input, earliest first. The input itself, if that is no larger."""
    found: list[Access] = []
    version = first
    while True:
        found += _reads(version, version.tensor, users)
        write = next((user for user in users[version] if user.target is ops.write and user.args[0] is version), None)
        if write is None:
            break
        _, shape, strides, offset, _, _, accumulate = map_nodes(lambda x: x.meta, write.args)
        if accumulate:
            view = first.tensor._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)
            found.append(Access(write, view, adds=True))
        version = write
    is_smaller = sum(hint(access.numel) for access in found) < hint(first.tensor.numel)
    return found if is_smaller else [Access(first, first.tensor)]


def _reads(node: Node, view: TensorMeta, users: Mapping[Node, list[Node]]) -> Iterator[Access]:
    """What is read through a tensor that lies in the input as `view` says."""
    parts: list[Access] = []
    for user in users[node]:
        if user.operands.count(node) > 1 or user.args[0] is not node:
            yield Access(node, view)
            return
        if isinstance(user.target, Prim) and user.target in STRIDED_VIEWS:
            parts += _reads(user, user.target.infer(view, *user.args[1:]), users)
        elif user.target is ops.reshape and view.strides == layouts.dense(view.shape):
            reshaped = user.tensor._replace(strides=layouts.dense(user.tensor.shape), offset=view.offset)
            parts += _reads(user, reshaped, users)
        elif user.target is ops.take:
            parts.append(Access(user, view))
        elif user.target is not ops.write:
            yield Access(node, view)
            return
    yield from parts
