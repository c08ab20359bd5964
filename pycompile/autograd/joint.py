"""Traces the backward, and makes one functional graph of it and the forward."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from pycompile.autograd.forward import ForwardTrace
from pycompile.autograd.functionalize import Functionalizer
from pycompile.autograd.groups import Group, bits, independent_groups
from pycompile.autograd.results import Result
from pycompile.autograd.runtime.wrappers import ResultKind
from pycompile.autograd.views import base_of
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, Origin, Provenance, TensorMeta
from pycompile.graph.gradients import run_engine
from pycompile.graph.ir import Argument
from pycompile.graph.nested import Scan
from pycompile.graph.wrappers import is_wrapper
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint
from pycompile.tracing.scan import ties_among
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn

UNKNOWN = Provenance(Origin("<unknown>", 0, "<unknown>"))


class TracedBackward(NamedTuple):
    """The backward of one group of results. Its roots count among all the results, and its leaves among the inputs."""

    group: Group
    # What eager would keep for it: which inputs, which results, and how many bytes besides the inputs.
    kept_inputs: frozenset[int]
    kept_results: frozenset[int]
    kept_bytes: int
    ties: list[tuple[list[int], list[int]]]  # see `Backward`


class Joint(NamedTuple):
    """`graph` takes the inputs and then a gradient for each root of each backward. It gives the results, and then a
    gradient or None for each leaf of each backward."""

    graph: Graph
    input_count: int
    result_count: int
    backwards: list[TracedBackward]

    @property
    def results(self) -> list[Node]:
        return [output for output in self.graph.outputs[: self.result_count] if isinstance(output, Node)]

    @property
    def gradients(self) -> list[Node | None]:
        return [output if isinstance(output, Node) else None for output in self.graph.outputs[self.result_count :]]


def _node_of(tensor: torch.Tensor) -> Node:
    assert isinstance(tensor, StandIn) and tensor._node is not None
    return tensor._node


def _densely(functional: Functionalizer, node: Node, strides: Sequence[Size]) -> Node:
    meta = node.tensor._replace(strides=tuple(strides), offset=0)
    if meta == node.meta:
        return node
    options: dict[str, Argument] = {"dtype": meta.dtype, "device": meta.device}
    blank = functional.graph.add(aten.empty_strided.default, (meta.shape, meta.strides), options, meta)
    return functional.graph.add(aten.copy.default, (blank, node), None, meta)


def functional_forward(forward: ForwardTrace, results: Sequence[Result]) -> Functionalizer:
    functional = Functionalizer(forward.aten.inputs, {result.node for result in results if result.in_place})
    for node in forward.aten.nodes:
        functional.feed(node)
    for result in results:
        value = functional.read(result.node)
        meta = result.node.tensor
        keeps_strides = result.in_place or layouts.is_dense(meta.shape, meta.strides)
        functional.graph.outputs.append(
            _densely(functional, value, meta.strides if keeps_strides else layouts.dense(meta.shape))
        )
    return functional


def trace_joint(forward: ForwardTrace, results: Sequence[Result]) -> Joint:
    functional = functional_forward(forward, results)
    graph = functional.graph
    inputs = list(forward.aten.inputs)
    early = {*forward.aten.inputs, *forward.aten.nodes}
    writes = [x._memory.writes for x in forward.inputs if isinstance(x, StandIn)]
    targets = _targets(forward)
    backwards = []
    differentiable = [position for position, result in enumerate(results) if result.differentiable]
    roots = [results[position].tensor for position in differentiable]
    bases = {at: base_of(result.node) for at, result in enumerate(results) if result.kind is not ResultKind.INPUT}
    # Eager recomputes a checkpoint's results rather than keeping them, so the user is free to write to them.
    bases = {at: base for at, base in bases.items() if not base.provenance.checkpoint}
    values = graph.output_nodes
    _label_backward_nodes(forward, roots)
    for number, group in enumerate(independent_groups(roots, targets), 1):
        group = group._replace(roots=[differentiable[root] for root in group.roots])
        tangents = [forward.new_input(values[root].meta) for root in group.roots]
        for tangent in tangents:
            functional.add_input(tangent._node)
        start = len(forward.aten.nodes)
        forward.aten.provenance = UNKNOWN._replace(backward=number)
        gradients = _run_backward(
            forward, [targets[at] for at in group.leaves], [results[at].tensor for at in group.roots], tangents
        )
        if writes != [x._memory.writes for x in forward.inputs if isinstance(x, StandIn)]:
            raise Unsupported("the backward writes to an input")

        nodes = forward.aten.nodes[start:]
        for node in nodes:
            functional.feed(node)
        graph.provenance = UNKNOWN._replace(backward=number)
        for position, gradient in zip(group.leaves, gradients, strict=True):
            if is_wrapper(gradient):  # capture has seen to those of the whole graph's inputs, but not of a segment's
                raise Unsupported("the gradient where the graph is cut is of a subclass").at(forward.aten.provenance)
            # With the input's own strides, autograd can keep the gradient instead of copying it.
            value = None if gradient is None else functional.read(_node_of(gradient))
            meta = inputs[position].tensor
            graph.outputs.append(value and _densely(functional, value, layouts.preserved(meta.shape, meta.strides)))

        kept = _bases_read_by(nodes) & early
        # A loop's backward computes its body again, and so reads more than eager saves. Its first trip shows that.
        saved = kept if not (loops := _only_for_loops(nodes)) else _bases_read_by(set(nodes) - loops) & early
        kept_inputs = frozenset(position for position, node in enumerate(inputs) if node in saved)
        kept_results = frozenset(position for position, base in bases.items() if base in saved)
        held = [node.tensor for node in kept if node.target or node not in saved]
        kept_bytes = sum(hint(meta.numel) * meta.dtype.itemsize for meta in held)
        ties = ties_among([results[at].tensor for at in group.roots]) if loops else []
        backwards.append(TracedBackward(group, kept_inputs, kept_results, kept_bytes, ties))
    return Joint(graph.remove_dead_nodes(), len(inputs), len(results), backwards)


def _bases_read_by(nodes: Iterable[Node]) -> set[Node]:
    return {base_of(x) for node in nodes for x in node.operands if isinstance(x.meta, TensorMeta)}


def _only_for_loops(nodes: Sequence[Node]) -> set[Node]:
    """The loops among a backward's calls, and the views that are taken for them."""
    loops = [node for node in nodes if isinstance(node.target, Scan)]
    return {*loops, *[x for loop in loops for x in loop.operands if x.target is aten.slice.Tensor]}


def partly_needed_inputs(joint: Joint, roots: Sequence[int]) -> dict[int, list[int]]:
    """The inputs that some of the roots are computed from and others are not, each with the places of the former."""
    masks: dict[Node, int] = defaultdict(int)
    results = joint.results
    for place, root in enumerate(roots):
        masks[results[root]] |= 1 << place
    for node in reversed(joint.graph.nodes if len(roots) > 1 else ()):
        for operand in node.operands:
            masks[operand] |= masks[node]
    inputs = joint.graph.inputs[: joint.input_count]
    return {at: list(bits(masks[x])) for at, x in enumerate(inputs) if 0 < masks[x].bit_count() < len(roots)}


def _targets(forward: ForwardTrace) -> dict[int, torch.Tensor]:
    """The leaves to differentiate with respect to, by their position among the inputs."""
    return {
        position: history.next_functions[0][0].variable if history else tensor
        for position, (tensor, history) in enumerate(zip(forward.inputs, forward.histories, strict=True))
        if isinstance(tensor, StandIn) and (history or (tensor.requires_grad and tensor.is_leaf))
    }


def _run_backward(
    forward: ForwardTrace, targets: Sequence[torch.Tensor], roots: Sequence[StandIn], tangents: Sequence[StandIn]
) -> Sequence[torch.Tensor | None]:
    """A gradient or None for each target."""
    with forward.tracer, torch._C._DisableAutocast():
        try:
            return run_engine(roots, tangents, targets)
        except (RuntimeError, Unsupported) as error:  # eager would fail too, but only if this backward is ever run
            raise Unsupported(f"its backward fails: {error}").at(forward.aten.provenance) from error


def _label_backward_nodes(forward: ForwardTrace, roots: Sequence[StandIn]) -> None:
    """Gives the backward's operators the line of the forward call that they differentiate."""

    def label(provenance: Provenance, gradients: object) -> None:
        forward.aten.provenance = provenance._replace(backward=forward.aten.provenance.backward, checkpoint=0)

    pending = [(root.grad_fn, UNKNOWN) for root in roots]
    seen = set()
    while pending:
        function, provenance = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            # A call may make several nodes, of which only the last is known by its result.
            provenance = forward.provenances.get(function) or provenance
            pending += [(following, provenance) for following, _ in function.next_functions]
            function.register_prehook(functools.partial(label, provenance))
