"""Cuts a graph of torch calls into segments, each of which has autograd nodes of its own.

It is cut after an output that feeds later calls, since the gradient that a hook or `retain_grad` sees there includes
what flows back from those. It is cut before a call that would tie independent outputs to one node, and around control
flow. And it is cut at `DistributedDataParallel`'s buckets, so that the gradients of the last layers are sent while
those of the first are computed. A backward inside the graph needs all its history in one segment, so no cut comes
before it. With CUDA graphs, it is cut off from the optimizer's step, which could not be recorded.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import torch

from pycompile.autograd.forward import Autograd, ForwardTrace
from pycompile.autograd.groups import separating_cuts
from pycompile.autograd.histories import DETACH
from pycompile.autograd.runtime.wrappers import Segment, in_segments
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, leaves_of
from pycompile.graph.assumptions import check_truth
from pycompile.graph.convention import Compilation, Fallbacks, Staged
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.leafness import is_leaf
from pycompile.graph.nested import all_nodes
from pycompile.graph.randomness import gpus_of
from pycompile.graph.wrappers import is_wrapper
from pycompile.options import RECORDING_MODES, Options
from pycompile.recipes import Deferred
from pycompile.symbolic.expr import hint
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import Memory, StandIn

FIRST_BUCKET_BYTES = 1 << 20  # as torch has it
Stage = Callable[[Graph, Sequence[Autograd]], Staged]


def find_cuts(graph: Graph, forward: ForwardTrace, options: Options) -> list[int]:
    """The positions of the nodes that start a new segment."""
    controls = [node for node in graph.nodes if isinstance(node.target, ControlFlow)]
    if current_scope().data_symbols:  # a later segment could not see them
        if controls:
            raise Unsupported("control flow in a graph with sizes that depend on data").at(controls[0].provenance)
        return []
    position = {node: at for at, node in enumerate(graph.nodes)}
    users = graph.users()

    def is_differentiable(node: Node) -> bool:
        return any(x.requires_grad for x in leaves_of(torch.Tensor, forward.values[node]))

    def settled(node: Node) -> int:
        """Where the value's memory is last written to or addressed."""
        writers = [forward.last_write.get(x._memory) for x in leaves(forward.values[node]) if isinstance(x, StandIn)]
        return max([position.get(node, -1), *[position[writer] for writer in writers if writer]])

    sharers: dict[Memory, list[Node]] = {}  # after a write, gradients of views flow through the tensor that they view
    for node, value in forward.values.items():
        if isinstance(value, StandIn) and value._memory in forward.last_write:
            sharers.setdefault(value._memory, []).append(node)

    def after(place: int) -> int:
        place += 1
        while place < len(graph.nodes) and graph.nodes[place].target is operator.getitem:
            place += 1
        return place

    cuts = {place for node in controls for place in (position[node], after(position[node]))} - {0, len(graph.nodes)}
    written = [x for x in graph.inputs if getattr(forward.values[x], "_memory", None) in forward.first_tracked_write]
    ends = [x for x in (*graph.output_nodes, *written) if forward.outer_backward.is_live(forward.values[x])]
    inner = forward.outer_backward.calls
    earliest = after(position[inner[-1]]) if inner else 0
    _refuse_hidden_uses([forward.values[x] for x in ends] if inner else [], forward, earliest)
    for output in ends:
        cut = max(after(settled(output)), earliest)
        aliases = sharers.get(forward.values[output]._memory, [output])
        if any(position[user] >= cut and is_differentiable(user) for alias in aliases for user in users[alias]):
            cuts.add(cut)
    last_use = {x: max((position[user] for user in found), default=-1) for x, found in users.items()}
    last_use |= dict.fromkeys(graph.output_nodes, len(graph.nodes))

    wrappers = [x for x in graph.nodes if any(map(is_wrapper, leaves(forward.values[x])))]

    def is_clean(cut: int) -> bool:
        if any(position[x] < cut <= last_use[x] for x in wrappers):  # a segment's inputs are plain
            return False
        crossing = [x for x in users if position.get(x, -1) < cut <= min(last_use[x], settled(x))]
        memories = [x._memory for node in crossing for x in leaves(forward.values[node]) if isinstance(x, StandIn)]
        return cut >= earliest and len(set(memories)) == len(memories) and not any(x.addressed for x in memories)

    for cut in sorted(cuts):
        if not is_clean(cut):
            cause = "the graph must be cut while views that are still to be written, or subclasses, are in use"
            raise Unsupported(cause).at(graph.nodes[cut].provenance)
    cuts.update(filter(is_clean, _bucket_ends(graph, forward, options.bucket_bytes)))
    if inner and options.mode in RECORDING_MODES and gpus_of(graph):
        unrecordable = [at for at, node in enumerate(graph.nodes) if _needs_the_host(node)]
        if unrecordable and unrecordable[0] >= earliest:
            places = (at for at in range(unrecordable[0], earliest - 1, -1) if after(at - 1) == at)
            cuts.update(itertools.islice(filter(is_clean, places), 1))
    if len(ends) > 2:
        cuts.update(list(separating_cuts([forward.values[x] for x in ends], forward.position_of, cuts, is_clean)))
    return sorted(cuts)


def _needs_the_host(node: Node) -> bool:
    """Whether a call keeps its segment out of a CUDA graph, as an optimizer's learning rate and count of steps do."""
    metas = leaves([node.meta, node.args, node.kwargs, [x.meta for x in node.operands]])
    return any(isinstance(x, SymbolicFloat) or (isinstance(x, TensorMeta) and x.device.type == "cpu") for x in metas)


def _refuse_hidden_uses(ends: Sequence[StandIn], forward: ForwardTrace, earliest: int) -> None:
    """Refuses an output that feeds another through a call before the earliest cut, where its hooks would miss that."""
    edges = {(x.grad_fn, x.output_nr) for x in ends if not is_leaf(x)}
    for node in history_of(ends):
        if forward.position_of(node) < earliest and not edges.isdisjoint(node.next_functions):
            cause = "a result feeds another one before the last use of autograd in the graph"
            raise Unsupported(cause, DETACH).at(forward.outer_backward.calls[0].provenance)


def _bucket_ends(graph: Graph, forward: ForwardTrace, bucket_bytes: int) -> Iterator[int]:
    """A parameter's gradient is whole once the backward has passed its first use."""
    first_use: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes if bucket_bytes else ()):
        for operand in node.operands:
            if forward.autograd.get(operand) == Autograd(requires_grad=True, is_leaf=True):
                first_use.setdefault(operand, position)
    room = min(FIRST_BUCKET_BYTES, bucket_bytes)
    earliest = min(first_use.values(), default=0)
    for position, parameters in itertools.groupby(reversed(first_use), first_use.__getitem__):
        room -= sum(hint(x.tensor.numel) * x.tensor.dtype.itemsize for x in parameters)
        if room <= 0 and position > earliest:
            yield position
            room = bucket_bytes


def stage_segments(graph: Graph, forward: ForwardTrace, cuts: Sequence[int], stage: Stage) -> Staged:
    sizes = [node for node in graph.inputs if not isinstance(node.meta, TensorMeta)]
    users = graph.users()
    position = {node: at for at, node in enumerate(graph.nodes)}
    number = {node: at for at, node in enumerate((*graph.inputs, *graph.nodes))}
    writes = (position[node] for memory, node in forward.first_write.items() if memory.is_input)
    first_write = min(writes, default=len(position))
    ends = set(graph.output_nodes)

    def place_in_autograd(node: Node, start: int) -> Autograd:
        if node not in forward.autograd:
            return Autograd(forward.values[node].requires_grad, is_leaf=False)
        value = forward.values[node]
        write = forward.first_tracked_write.get(value._memory) if isinstance(value, StandIn) else None
        return Autograd(True, is_leaf=False) if write and position[write] < start else forward.autograd[node]

    def is_written_from(node: Node, start: int) -> bool:
        value = forward.values[node]
        if isinstance(value, StandIn) and value._memory.writes and position[forward.last_write[value._memory]] >= start:
            return True
        return forward.autograd.get(node, Autograd()).is_written_later

    may_repeat = not any(is_custom_operator(node.target) for node in forward.aten.nodes)
    stages = []
    wirings = []
    for start, stop in zip((0, *cuts), (*cuts, len(graph.nodes)), strict=True):
        nodes = dict.fromkeys(graph.nodes[start:stop])
        inputs = [*sizes, *dict.fromkeys(x for node in nodes for x in node.operands if x not in nodes)]
        outputs = [node for node in nodes if node in ends or not nodes.keys() >= set(users[node])]
        autograd = [place_in_autograd(x, start)._replace(is_written_later=is_written_from(x, stop)) for x in inputs]
        segment = Graph.of(inputs, nodes, outputs)
        stages.append(stage(segment, autograd))
        follows_a_write = start > first_write
        for check in (node for node in all_nodes(segment) if follows_a_write and node.target is check_truth):
            cause = "a branch on a tensor's value follows a write to an input that could not be undone"
            raise Unsupported(cause, "Check before the write, or turn the check off.").at(check.provenance)
        calls = Deferred[Graph](segment) if follows_a_write and may_repeat else None
        wirings.append(([number[x] for x in inputs], [number[x] for x in outputs], follows_a_write, calls))

    def finish() -> Compilation:
        parts = [staged() for staged in stages]
        segments = [Segment(part.run, *wiring) for part, wiring in zip(parts, wirings, strict=True)]
        return Compilation(in_segments(segments, [number[node] for node in graph.output_nodes]), all_fallbacks(parts))

    return finish


def all_fallbacks(parts: Sequence[Compilation]) -> Fallbacks:
    return tuple(name for part in parts for name in part.fallbacks)
