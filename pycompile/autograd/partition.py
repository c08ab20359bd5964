"""Cuts the joint graph into a forward and a backward, choosing what to keep between them and what to compute again."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from pycompile.autograd.dialects import Dialect
from pycompile.autograd.joint import Joint, TracedBackward
from pycompile.autograd.mincut import Network
from pycompile.graph import Graph, Node, TensorMeta, leaves_of, map_nodes
from pycompile.graph.assumptions import check_size, symbols_in
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import DataSymbol, Expr, hint

# Beyond the bytes that eager keeps: room for each row's statistics beside the logits, which spares storing a softmax.
SLACK = 1 / 1000


class BackwardGraph(NamedTuple):
    """`graph` takes the size inputs, some outputs of the forward, and its roots' gradients."""

    graph: Graph
    kept: list[int]  # positions among the forward's outputs: of tensors,
    learnt: list[int]  # and of sizes that depend on data
    depends_on: list[int]  # the positions of the forward's inputs whose values matter to the gradients


class Partition(NamedTuple):
    """`forward` gives the results, then the tensors and sizes that the backwards need."""

    forward: Graph
    backwards: list[BackwardGraph]


def _bytes(node: Node) -> int:
    return hint(node.tensor.numel) * node.tensor.dtype.itemsize


def ancestors(roots: Iterable[Node], given: Container[Node] = ()) -> set[Node]:
    """The roots and all that they are computed from, except what is given."""
    found = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in given:
            found.add(node)
            pending += node.operands
    return found


def _backward_number(node: Node) -> int:
    """0 for a node of the forward."""
    return node.provenance.backward


class Analysis:
    """What is known about a joint graph before any of its backwards is cut off. `analyse` makes one."""

    def __init__(self, joint: Joint, dialect: Dialect) -> None:
        self.graph = joint.graph
        self.dialect = dialect
        self.inputs = self.graph.inputs[: joint.input_count]
        self.results = joint.results
        self.position = {node: at for at, node in enumerate((*self.graph.inputs, *self.graph.nodes))}
        self.users = self.graph.users()
        # Every version of the inputs that are written in place. They are one tensor, so only copies can be kept.
        self.versions: set[Node] = set()
        self.late = set(self.graph.inputs[joint.input_count :])  # what can only run in a backward
        self.effects: defaultdict[int, list[Node]] = defaultdict(list)  # by the number of the backward
        self.checks: list[Node] = []  # which the forward makes even if nothing uses their results
        # What has to be in memory in any case.
        self.stored_in_forward: set[Node] = set()
        self.stored_in_backward: set[Node] = set()
        self.residuals: set[Node] = set()

    def base(self, node: Node) -> Node:
        while node.target and self.dialect.is_view(node):
            node = node.operand(0)
        return node

    def is_part_of_a_version(self, node: Node) -> bool:
        return node.target in (ops.narrow, ops.select, ops.diagonal) and self.base(node) in self.versions

    def is_checkpointed(self, node: Node) -> bool:
        """Inside a `checkpoint`, and not one of its outputs."""
        region = node.provenance.checkpoint
        if (
            not region
            or node.has_effect
            or node in self.results
            or (node.target is operator.getitem and node.operand(0).has_effect)
        ):
            return False
        later = [user for user in self.users[node] if not _backward_number(user)]
        return all(
            user.provenance.checkpoint == region and (not self.dialect.is_view(user) or self.is_checkpointed(user))
            for user in later
        )

    def is_costly(self, node: Node) -> bool:
        """Whether keeping it is better than computing it again, memory permitting."""
        if _backward_number(node) or self.is_checkpointed(node) or not node.operands:
            return False
        if node.provenance.checkpoint and not self.dialect.is_view(node):
            return True  # an output: computing it again would bring back the intermediates of all checkpoints at once
        if node in self.residuals:
            return True  # each would be computed again from all those before it
        return not self.dialect.is_cheap(node) or (node in self.stored_in_forward and node in self.stored_in_backward)

    def extract(self, inputs: Sequence[Node], outputs: Sequence[Node | None], number: int) -> Graph:
        """The forward, or the backward with this number. A backward recomputes each value as late as it can."""
        graph = Graph()
        ends = {*filter(None, outputs), *self.effects[number], *(() if number else self.checks)}
        new = {node: graph.add_input(node.meta) for node in inputs}
        for node in sorted(ancestors(ends, new), key=self.position.__getitem__):
            if not number or _backward_number(node) or node in ends:
                for missing in sorted(ancestors([node], new), key=self.position.__getitem__):
                    new[missing] = graph.add_like(missing, new.__getitem__)
        graph.outputs = map_nodes(new.__getitem__, list(outputs))
        return graph


def _check_sizes_early(graph: Graph) -> None:
    """Gives the forward the checks of sizes that it learns. Should one fail, only a forward can run again in eager."""
    checks = [node for node in graph.nodes if node.target is check_size and _backward_number(node)]
    forward = (node for node in graph.nodes if checks and not _backward_number(node))
    learnt = {revealed.symbol for node in (*graph.inputs, *forward) for revealed in symbols_in(node.meta)}
    for check in checks:
        if all(size.symbols <= learnt for size in leaves_of(Expr, check.args)):
            check.provenance = check.provenance._replace(backward=0)


def _residuals(analysis: Analysis) -> Iterator[Node]:
    """The forward's sums that have several uses, one of them in a further sum, after a call that does not fuse."""
    dialect, forward = analysis.dialect, [node for node in analysis.graph.nodes if not _backward_number(node)]
    calls_before = dict(zip(forward, itertools.accumulate(not dialect.fuses(node) for node in forward), strict=True))
    for node in filter(dialect.is_sum, forward):
        users = [user for user in analysis.users[node] if user in calls_before]
        if len(users) > 1 and any(dialect.is_sum(x) and calls_before[x] > calls_before[node] for x in users):
            yield node


def analyse(joint: Joint, dialect: Dialect) -> Analysis:
    _check_sizes_early(joint.graph)
    analysis = Analysis(joint, dialect)
    for node in joint.graph.nodes:
        number = _backward_number(node)
        operands = node.operands
        if node.target is ops.write:
            analysis.versions.update((node, node.operand(0)))
        if has_effect := node.has_effect:
            analysis.effects[number].append(node)
        if (has_effect and number) or not analysis.late.isdisjoint(operands):
            analysis.late.add(node)
        if node.may_fail and node not in analysis.late:
            analysis.checks.append(node)
        if not dialect.fuses(node):
            stored = analysis.stored_in_backward if number else analysis.stored_in_forward
            stored.update(map(analysis.base, operands))
    analysis.residuals.update(_residuals(analysis))
    analysis.stored_in_forward.update(analysis.residuals, analysis.inputs, map(analysis.base, analysis.results))
    return analysis


class Partitioner:
    """Chooses what the forward keeps for one backward, whose work ends in the `wanted` nodes."""

    def __init__(self, analysis: Analysis, backward: TracedBackward, wanted: Sequence[Node]) -> None:
        self.analysis = analysis
        self.dialect = analysis.dialect
        self.eager_bytes = backward.kept_bytes * (1 + SLACK)
        needed = ancestors(wanted)
        self.early = sorted(needed - analysis.late, key=analysis.position.__getitem__)
        self.used_late = {*wanted, *[operand for node in needed & analysis.late for operand in node.operands]}
        # The user may change these before the backward without eager minding, so only copies of them can be kept.
        self.exposed = {node for at, node in enumerate(analysis.inputs) if at not in backward.kept_inputs}
        self.exposed |= {analysis.base(x) for at, x in enumerate(analysis.results) if at not in backward.kept_results}
        self.exposed |= analysis.versions
        self.parts = {node for node in self.early if analysis.is_part_of_a_version(node)}  # cheaper to copy than it is
        self.exposed |= self.parts

    def cost(self, node: Node, by_traffic: bool) -> float:
        if (
            not isinstance(node.meta, TensorMeta)
            or (node.target and self.dialect.is_view(node) and node not in self.parts)
            or self.analysis.is_checkpointed(node)
        ):
            return math.inf
        if node.target is None and node not in self.exposed:
            return 1  # eager keeps it, and so do we
        is_stored = node not in self.exposed and (
            node in self.analysis.stored_in_forward or not self.dialect.fuses(node)
        )
        return 1 + _bytes(node) * (1 if is_stored or not by_traffic else 2)

    def cut(self, costly: Sequence[Node], by_traffic: bool) -> list[Node]:
        network = Network()
        for node in self.early:
            network.connect((node, "in"), (node, "out"), self.cost(node, by_traffic))
            for operand in node.operands:
                network.connect((operand, "out"), (node, "in"), math.inf)
            if node in self.used_late:
                network.connect((node, "out"), "sink", math.inf)
        for node in (*costly, *[node for node in self.early if node.target is None or node.has_effect]):
            network.connect("source", (node, "in"), math.inf)
        backward = network.sink_side("source", "sink")
        return [node for node in self.early if (node, "out") in backward and (node, "in") not in backward]

    def memory(self, kept: Iterable[Node]) -> int:
        return sum(_bytes(node) for node in kept if node.target or node in self.exposed)

    def choose(self, budget: float) -> list[Node]:
        costly = [node for node in self.early if self.analysis.is_costly(node) and node.target is not operator.getitem]
        kept = self.cut(costly, by_traffic=True)
        if self.memory(kept) > self.eager_bytes:
            kept = self.cut(costly, by_traffic=False)
        if budget == 1 and self.memory(kept) <= self.eager_bytes:
            return kept
        # Gives up keeping more and more of the costly tensors: those that fuse first, and then the largest.
        costly.sort(
            key=lambda node: (
                not self.dialect.is_cheap(node),
                -_bytes(node) if isinstance(node.meta, TensorMeta) else 0,
            )
        )
        least = self.memory(self.cut([], by_traffic=False))
        allowed = least + budget * (min(self.memory(kept), max(self.eager_bytes, least)) - least)
        count = bisect.bisect_left(
            range(len(costly)), True, key=lambda n: self.memory(self.cut(costly[n:], by_traffic=False)) <= allowed
        )
        return self.cut(costly[count:], by_traffic=False)


def partition(joint: Joint, dialect: Dialect, budget: float, written: Sequence[int]) -> Partition:
    analysis = analyse(joint, dialect)
    tangents = iter(joint.graph.inputs[joint.input_count :])
    gradients = iter(joint.gradients)
    sizes = [node for node in analysis.inputs if not isinstance(node.meta, TensorMeta)]
    symbols = [symbol for node in analysis.effects[0] for symbol, _, _ in symbols_in(node.meta)]
    learnt = [symbol.expr for symbol in symbols if isinstance(symbol, DataSymbol)]
    overwritten = {analysis.inputs[position] for position in written}
    places: dict[tuple[Node, bool], int] = {}  # among the forward's outputs, of a node or of a copy of it
    parts = []
    for number, backward in enumerate(joint.backwards, 1):
        outputs = list(itertools.islice(gradients, len(backward.group.leaves)))
        partitioner = Partitioner(analysis, backward, [*filter(None, outputs), *analysis.effects[number]])
        kept = partitioner.choose(budget)
        keys = [(node, node in partitioner.exposed or node in overwritten) for node in kept]
        inputs = [*sizes, *kept, *[Node(None, (), {}, size) for size in learnt]]
        inputs += itertools.islice(tangents, len(backward.group.roots))
        read = [analysis.position[x] for x in partitioner.early if not x.target and isinstance(x.meta, TensorMeta)]
        kept_at = [places.setdefault(key, joint.result_count + len(places)) for key in keys]
        parts.append((analysis.extract(inputs, outputs, number), kept_at, read))

    forward = analysis.extract(analysis.inputs, [*analysis.results, *[node for node, _ in places]], 0)
    for (node, is_copied), position in places.items():
        if is_copied:
            forward.outputs[position] = forward.add(dialect.copy, (forward.outputs[position],), None, node.meta)
    learnt_at = [len(forward.outputs) + at for at in range(len(learnt))]
    forward.outputs += learnt
    return Partition(forward, [BackwardGraph(graph, kept_at, learnt_at, read) for graph, kept_at, read in parts])


def pruned(backward: Graph, absent: Sequence[bool], reached_from: Sequence[set[int]], dialect: Dialect) -> Graph:
    """The backward for when some of its last inputs, the results' gradients, are missing.

    Zeros in their place would waste time, and would turn the infinities of an unused branch into NaN.
    """
    graph = Graph()
    first = len(backward.inputs) - len(absent)
    is_zero = dict(zip(backward.inputs[first:], absent, strict=True))  # for all that depends on a gradient
    new = {node: graph.add_input(node.meta) for node in backward.inputs if not is_zero.get(node)}
    for node in backward.nodes:
        graph.provenance = node.provenance
        states = [is_zero[operand] for operand in node.operands if operand in is_zero]
        if states:
            is_zero[node] = all(states)
        if is_zero.get(node):
            continue
        if any(states) and dialect.is_sum(node):
            new[node] = next(new[operand] for operand in node.operands if not is_zero.get(operand))
            continue
        new[node] = graph.add_like(node, lambda x: new.get(x) or dialect.zeros(graph, x.tensor))
    for output, roots in zip(backward.outputs, reached_from, strict=True):
        # Eager's gradient is zeros, and not absent, where it is cut off by a formula such as that of `zero_`.
        if isinstance(output, Node) and not all(absent[root] for root in roots):
            graph.outputs.append(new.get(output) or dialect.zeros(graph, output.tensor))
        else:
            graph.outputs.append(None)
    return graph.remove_dead_nodes()
