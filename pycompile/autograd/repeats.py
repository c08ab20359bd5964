"""Finds the layers in a graph of torch calls: runs of calls that repeat, each time with parameters of their own.

A loose likeness finds the runs. Only an exact comparison decides which of their layers share code.
"""

from __future__ import annotations

import bisect
import operator
import types
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence

import torch

from pycompile.graph import Graph, Node, TensorMeta, nodes_in
from pycompile.graph.assumptions import check_truth
from pycompile.graph.ir import hashable
from pycompile.graph.operators import Kind
from pycompile.graph.regions import MIN_CALLS
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat

MAX_PERIODS = 12  # that are tried at one place
PRODUCTS = frozenset(
    "linear matmul __matmul__ mm bmm addmm baddbmm einsum _int_mm conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d scaled_dot_product_attention multi_head_attention_forward".split()
)
STORING = PRODUCTS | {"layer_norm", "rms_norm"}  # their operands are in memory in any case
BY_VALUE = (int, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Layer(NamedTuple):
    """Consecutive calls. Two with equal forms compute the same function of their operands and their sizes."""

    nodes: Sequence[Node]
    operands: list[Node]  # those from outside, in the order of their first use
    sizes: list[Expr]  # the symbolic ones among its arguments, likewise
    results: list[Node]
    form: Hashable


def find_layers(graph: Graph, parameters: Container[Node]) -> list[Layer]:
    """The layers that have a twin, in order."""
    last_use = {operand: at for at, node in enumerate(graph.nodes) for operand in node.operands}
    outputs = set(nodes_in(graph.outputs))
    layers: list[Layer] = []
    end = 0
    for start, stop, period in _runs(graph.nodes):
        first = _best_edge(graph.nodes, last_use, max(start, end), stop, period)
        starts = range(stop if first is None else first, stop - period + 1, period)
        if len(starts) < 2 or not all(_is_edge(graph.nodes, at) for at in (*starts, starts[-1] + period)):
            continue
        used = {
            place
            for at in starts
            for place, node in enumerate(graph.nodes[at : at + period])
            if node in outputs or last_use.get(node, 0) >= at + period
        }
        run = [_layer(graph.nodes[at : at + period], sorted(used)) for at in starts]
        if _have_own_parameters(run, parameters):
            layers += [layer for layer in run if _passes_only_tensors(layer)]
            end = starts[-1] + period
    counts = Counter(layer.form for layer in layers)
    return [layer for layer in layers if counts[layer.form] > 1]


def form_of(graph: Graph) -> Hashable:
    """A key that only graphs which make the same calls on like inputs have in common."""
    if not all(map(_is_pure, graph.nodes)):
        return graph
    position = {node: at for at, node in enumerate(graph.nodes)}
    layer = _layer(graph.nodes, [position[node] for node in graph.output_nodes])
    places = [*map(graph.inputs.index, layer.operands)]
    return layer.form, hashable([layer.sizes, places, [x.meta for x in graph.inputs]])


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_pure(node: Node) -> bool:
    """Whether the target is one of torch's or of ours, of which all that matters is its arguments."""
    if isinstance(node.target, types.FunctionType):
        package = str(node.target.__globals__.get("__name__")).partition(".")[0]
        return package in ("torch", "pycompile") and node.target is not check_truth
    described = node.operator
    return described is not node.target and described.kind in (Kind.FUNCTION, Kind.ATEN, Kind.GETITEM)


def _runs(nodes: Sequence[Node]) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of each stretch in which calls repeat, as far as their lines and results show."""
    numbers: dict[Hashable, int] = {}
    marks = [numbers.setdefault(_likeness(node), len(numbers)) for node in nodes]
    places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for at in range(len(marks)):
        places[tuple(marks[at : at + MIN_CALLS])].append(at)
    start = 0
    while start < len(marks):
        later = places[tuple(marks[start : start + MIN_CALLS])]
        nearest = bisect.bisect_left(later, start + MIN_CALLS)
        repeated, period = 0, 0
        for other in later[nearest : nearest + MAX_PERIODS]:
            length = _common_length(marks, start, other)
            if length >= other - start and length > repeated:
                repeated, period = length, other - start
        if repeated and not PRODUCTS.isdisjoint(map(_name, nodes[start : start + period])):
            yield start, start + period + repeated, period
        start += max(repeated, 1)


def _likeness(node: Node) -> Hashable:
    if not _is_pure(node):
        return node
    meta = node.meta
    shape = [size if isinstance(size, int) else None for size in meta.shape] if isinstance(meta, TensorMeta) else []
    return id(node.target), node.origin, *shape


def _common_length(marks: Sequence[int], first: int, second: int) -> int:
    pairs = zip(range(first, len(marks)), range(second, len(marks)), strict=False)
    return next((a - first for a, b in pairs if marks[a] != marks[b]), len(marks) - second)


def _is_edge(nodes: Sequence[Node], at: int) -> bool:
    """Whether a layer may begin or end before this node: not among a call's results, nor inside a checkpoint."""
    if not 0 < at < len(nodes):
        return True
    checkpoint = nodes[at].provenance.checkpoint
    return nodes[at].target is not operator.getitem and not 0 < checkpoint == nodes[at - 1].provenance.checkpoint


def _best_edge(nodes: Sequence[Node], last_use: dict[Node, int], start: int, stop: int, period: int) -> int | None:
    """Where a run's first layer begins: where few tensors cross, and best where they are stored anyway."""
    if stop - start < 2 * period:
        return None
    changes = [0] * (2 * period + 1)  # of the number of tensors that cross, over the first two periods
    for at, node in enumerate(nodes[start : start + 2 * period]):
        if (last := last_use.get(node, 0) - start) > at:
            changes[at + 1] += 1
            changes[min(last + 1, at + period + 1, 2 * period)] -= 1
    costs = {}
    crossing = sum(changes[:period])
    for shift in range(period):
        crossing += changes[period + shift]
        if _is_edge(nodes, at := start + period + shift):
            costs[start + shift] = crossing, _name(nodes[at]) not in STORING, -((stop - start - shift) // period)
    return min(costs, key=costs.__getitem__, default=None)


def _layer(nodes: Sequence[Node], results: Sequence[int]) -> Layer:
    inside = {node: at for at, node in enumerate(nodes)}
    operands: dict[Node, int] = {}
    sizes: dict[Expr, int] = {}
    checkpoints = {0: 0}

    def exactly(value: object) -> Hashable:
        """A key that nothing but the same argument has. Unlike `==`, it tells 1 from 1.0, and a list from a tuple."""
        if isinstance(value, Node):
            return inside[value] if value in inside else ~operands.setdefault(value, len(operands))
        kind: type = type(value)
        if isinstance(value, BY_VALUE):
            return kind, value
        if isinstance(value, (list, tuple)):
            return kind, *map(exactly, value)
        if isinstance(value, slice):
            return kind, *map(exactly, (value.start, value.stop, value.step))
        if isinstance(value, (Expr, SymbolicFloat)):
            return kind, sizes.setdefault(value if isinstance(value, Expr) else value.bits, len(sizes))
        is_number = isinstance(value, (float, complex)) and value == value
        return kind, repr(value) if is_number else id(value)

    calls = [
        (
            id(node.target),
            exactly(node.args),
            *[(name, exactly(value)) for name, value in node.kwargs.items()],
            node.modes,
            node.origin,
            checkpoints.setdefault(node.provenance.checkpoint, len(checkpoints)),
        )
        for node in nodes
    ]
    return Layer(nodes, list(operands), list(sizes), [nodes[at] for at in results], _Form((*calls, *results)))


class _Form(tuple[Hashable, ...]):
    """A long key, whose hash is that of a few of its parts."""

    def __hash__(self) -> int:
        return hash(self[:: len(self) // 4 + 1])


def _passes_only_tensors(layer: Layer) -> bool:
    return bool(layer.results) and all(isinstance(x.meta, TensorMeta) for x in (*layer.operands, *layer.results))


def _have_own_parameters(run: Sequence[Layer], parameters: Container[Node]) -> bool:
    """The steps of a loop share theirs, and gain from being compiled together: by CSE, and in sums of gradients."""
    uses = Counter(operand for layer in run for operand in layer.operands if operand.target is None)
    shared = {operand for operand, count in uses.items() if count > 1}
    return len(uses) - len(shared) >= len(run) and not any(operand in parameters for operand in shared)
