"""Cuts the joint graph into a forward and a backward, choosing what to keep between them and what to compute again."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from pycompile.autograd.dialects import Dialect
from pycompile.autograd.joint import Joint
from pycompile.autograd.mincut import Network
from pycompile.graph import Graph, Node, TensorMeta, map_nodes
from pycompile.graph.assumptions import symbols_in
from pycompile.symbolic.expr import DataSymbol, hint


class Partition(NamedTuple):
    """`forward` gives the results, then the tensors and sizes that the backward needs. The backward takes the size
    inputs, those, and the results' gradients."""

    forward: Graph
    backward: Graph


def _bytes(node: Node) -> int:
    return hint(node.meta.numel) * node.meta.dtype.itemsize


def _ancestors(roots: Iterable[Node], given: Container[Node] = ()) -> set[Node]:
    """The roots and all that they are computed from, except what is given."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in given:
            found.add(node)
            pending += node.operands
    return found


class Partitioner:
    def __init__(self, joint: Joint, dialect: Dialect) -> None:
        self.joint, self.graph, self.dialect = joint, joint.graph, dialect
        self.inputs, self.tangents = self.graph.inputs[: joint.input_count], self.graph.inputs[joint.input_count :]
        self.results, self.gradients = (
            self.graph.outputs[: joint.result_count],
            self.graph.outputs[joint.result_count :],
        )
        self.users = self.graph.users()
        self.late = set(self.tangents)  # what can only run in the backward
        for node in self.graph.nodes:
            if (node.has_effect and self.is_backward(node)) or not self.late.isdisjoint(node.operands):
                self.late.add(node)
        self.wanted = [
            *filter(None, self.gradients),
            *[node for node in self.graph.nodes if node.has_effect and node in self.late],
        ]
        needed = _ancestors(self.wanted)
        self.early = [node for node in (*self.inputs, *self.graph.nodes) if node in needed and node not in self.late]
        # The user may change these before the backward without eager minding, so only copies of them can be kept.
        self.exposed = {node for at, node in enumerate(self.inputs) if at not in joint.kept_inputs}
        self.exposed |= {self.base(node) for at, node in enumerate(self.results) if at not in joint.kept_results}
        self.in_memory = {False: set[Node](), True: set[Node]()}  # by pass: what is stored there in any case
        for node in self.graph.nodes:
            if not dialect.fuses(node):
                self.in_memory[self.is_backward(node)].update(map(self.base, node.operands))
        self.in_memory[False].update(self.inputs, map(self.base, self.results))

    @staticmethod
    def is_backward(node: Node) -> bool:
        return bool(node.origin and node.origin.backward)

    def base(self, node: Node) -> Node:
        while node.target and self.dialect.is_view(node):
            node = node.args[0]
        return node

    def is_checkpointed(self, node: Node) -> bool:
        """Inside a `checkpoint`, and not one of its outputs."""
        region = node.origin and node.origin.checkpoint
        if (
            not region
            or node.has_effect
            or node in self.results
            or (node.target is operator.getitem and node.args[0].has_effect)
        ):
            return False
        later = [user for user in self.users[node] if not self.is_backward(user)]
        return all(
            user.origin
            and user.origin.checkpoint == region
            and (not self.dialect.is_view(user) or self.is_checkpointed(user))
            for user in later
        )

    def is_costly(self, node: Node) -> bool:
        """Whether keeping it is better than computing it again, memory permitting."""
        if self.is_backward(node) or self.is_checkpointed(node) or not node.operands:
            return False
        return not self.dialect.is_cheap(node) or (node in self.in_memory[False] and node in self.in_memory[True])

    def cost(self, node: Node, by_traffic: bool) -> float:
        if (
            not isinstance(node.meta, TensorMeta)
            or (node.target and self.dialect.is_view(node))
            or self.is_checkpointed(node)
        ):
            return math.inf
        if node.target is None and node not in self.exposed:
            return 1  # eager keeps it, and so do we
        is_stored = node not in self.exposed and (node in self.in_memory[False] or not self.dialect.fuses(node))
        return 1 + _bytes(node) * (1 if is_stored or not by_traffic else 2)

    def cut(self, costly: Sequence[Node], by_traffic: bool) -> list[Node]:
        network = Network()
        for node in self.early:
            network.connect((node, "in"), (node, "out"), self.cost(node, by_traffic))
            for operand in node.operands:
                network.connect((operand, "out"), (node, "in"), math.inf)
            if node in self.gradients or not self.late.isdisjoint(self.users[node]):
                network.connect((node, "out"), "sink", math.inf)
        for node in (*costly, *[node for node in self.early if node.target is None or node.has_effect]):
            network.connect("source", (node, "in"), math.inf)
        backward = network.sink_side("source", "sink")
        return [node for node in self.early if (node, "out") in backward and (node, "in") not in backward]

    def memory(self, kept: Iterable[Node]) -> int:
        return sum(_bytes(node) for node in kept if node.target or node in self.exposed)

    def choose(self, budget: float) -> list[Node]:
        costly = [node for node in self.early if self.is_costly(node) and node.target is not operator.getitem]
        kept = self.cut(costly, by_traffic=True)
        if self.memory(kept) > self.joint.kept_bytes:
            kept = self.cut(costly, by_traffic=False)
        if budget == 1 and self.memory(kept) <= self.joint.kept_bytes:
            return kept
        # Gives up keeping more and more of the costly tensors: those that fuse first, and then the largest.
        costly.sort(
            key=lambda node: (
                not self.dialect.is_cheap(node),
                -_bytes(node) if isinstance(node.meta, TensorMeta) else 0,
            )
        )
        least = self.memory(self.cut([], by_traffic=False))
        allowed = least + budget * (min(self.memory(kept), max(self.joint.kept_bytes, least)) - least)
        count = bisect.bisect_left(
            range(len(costly)), True, key=lambda n: self.memory(self.cut(costly[n:], False)) <= allowed
        )
        return self.cut(costly[count:], by_traffic=False)

    def split(self, kept: Sequence[Node], written: Sequence[Node]) -> Partition:
        effects = [node for node in self.graph.nodes if node.has_effect and node not in self.late]
        checks = [node for node in self.graph.nodes if node.may_fail and node not in self.late]
        forward = _extract(self.graph, self.inputs, [*self.results, *kept], effects + checks, is_backward=False)
        for position, node in enumerate(kept, len(self.results)):
            if node in self.exposed or node in written:
                forward.outputs[position] = forward.add(
                    self.dialect.copy, (forward.outputs[position],), None, node.meta
                )
        sizes = [node for node in self.inputs if not isinstance(node.meta, TensorMeta)]
        learnt = [
            symbol.expr for node in effects for symbol, _, _ in symbols_in(node.meta) if isinstance(symbol, DataSymbol)
        ]
        forward.outputs += learnt
        inputs = [*sizes, *kept, *[Node(None, (), {}, size) for size in learnt], *self.tangents]
        return Partition(forward, _extract(self.graph, inputs, self.gradients, self.wanted, is_backward=True))


def _extract(
    source: Graph, inputs: Sequence[Node], outputs: Sequence[Node | None], also: Sequence[Node], is_backward: bool
) -> Graph:
    """The part that computes `outputs` from `inputs`. A backward recomputes each value as late as it can."""
    graph = Graph()
    new = {node: graph.add_input(node.meta) for node in inputs}
    needed = _ancestors([*filter(None, outputs), *also], new)
    position = {node: at for at, node in enumerate(source.nodes)}

    for node in source.nodes:
        if node in needed and node not in new and (not is_backward or Partitioner.is_backward(node) or node in outputs):
            for missing in sorted(_ancestors([node], new), key=position.__getitem__):
                new[missing] = graph.add_like(missing, new.__getitem__)
    graph.outputs = map_nodes(new.__getitem__, list(outputs))
    return graph


def partition(joint: Joint, dialect: Dialect, budget: float, written: Sequence[int]) -> Partition:
    partitioner = Partitioner(joint, dialect)
    return partitioner.split(partitioner.choose(budget), [joint.graph.inputs[position] for position in written])


def pruned(backward: Graph, absent: Sequence[bool], reached_from: Sequence[set[int]], dialect: Dialect) -> Graph:
    """The backward for when some of its last inputs, the results' gradients, are missing.

    Zeros in their place would waste time, and would turn the infinities of an unused branch into NaN.
    """
    graph, first = Graph(), len(backward.inputs) - len(absent)
    is_zero = dict(zip(backward.inputs[first:], absent, strict=True))  # for all that depends on a gradient
    new = {node: graph.add_input(node.meta) for node in backward.inputs if not is_zero.get(node)}
    for node in backward.nodes:
        graph.origin = node.origin
        states = [is_zero[operand] for operand in node.operands if operand in is_zero]
        if states:
            is_zero[node] = all(states)
        if is_zero.get(node):
            continue
        if any(states) and dialect.is_sum(node):
            new[node] = next(new[operand] for operand in node.operands if not is_zero.get(operand))
            continue
        new[node] = graph.add_like(node, lambda x: new.get(x) or dialect.zeros(graph, x.meta))
    for output, roots in zip(backward.outputs, reached_from, strict=True):
        # Eager's gradient is zeros, and not absent, where it is cut off by a formula such as that of `zero_`.
        is_present = output is not None and not all(absent[root] for root in roots)
        graph.outputs.append((new.get(output) or dialect.zeros(graph, output.meta)) if is_present else None)
    return graph.remove_dead_nodes()
