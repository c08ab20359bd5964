"""Turns repeated layers into calls of regions, which are traced, decomposed and partitioned once for all of them.

To the trace of the whole graph, a layer is then one call, and one node of autograd. So it must be like an operator: its
results are new tensors, and at most one of those has a gradient. It may write to its operands only in a graph without
gradients, and only to inputs that no other layer uses, such as its cache.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from typing import TypeVar

import torch
from torch.autograd.function import FunctionCtx

from pycompile.autograd.dialects import PRIMS
from pycompile.autograd.forward import Autograd, ForwardTrace, trace_forward
from pycompile.autograd.histories import autograd_calls
from pycompile.autograd.joint import functional_forward, trace_joint
from pycompile.autograd.partition import partition
from pycompile.autograd.reinplace import partly_written_inputs
from pycompile.autograd.repeats import Layer, find_layers
from pycompile.autograd.results import Result, collect_results
from pycompile.autograd.runtime.wrappers import ResultKind
from pycompile.autograd.views import is_view_call
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves_of, map_nodes, nodes_in
from pycompile.graph.convention import InputUpdate, Tracking
from pycompile.graph.leafness import is_leaf
from pycompile.graph.randomness import is_random
from pycompile.graph.regions import Region, guard_alike, renamed
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, Size, Symbol
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer, node_of

T = TypeVar("T")
Lower = Callable[[Graph], Graph]  # from ATen to primitives


def with_regions(graph: Graph, parameters: Container[Node], lower: Lower, stage: Callable[[Graph], T]) -> T:
    """What `stage` gives for the graph with as many of its layers as can be made regions."""
    scope = current_scope()
    layers = [] if scope.data_symbols or autograd_calls(graph) else find_layers(graph, parameters)
    while layers:
        try:
            staged = stage(_outlined(graph, layers, lower))
            if not scope.data_symbols:  # or a number was read from a tensor whose value only the whole trace knows
                return staged
            layers = []
        except _Unsuitable as unsuitable:
            layers = [layer for layer in layers if layer.form != unsuitable.form]
        except Unsupported:  # which may be the regions' doing. If not, it comes again with its own line.
            layers = []
        for made in (scope.data_symbols, scope.assumptions, scope.memo):
            made.clear()
    return stage(graph)


class _Unsuitable(Exception):
    """Layers of this form cannot be regions."""

    def __init__(self, form: Hashable) -> None:
        self.form = form


def _outlined(graph: Graph, layers: Sequence[Layer], lower: Lower) -> Graph:
    result = Graph()
    new = {node: result.add_input(node.meta) for node in graph.inputs}
    starts = {layer.nodes[0]: layer for layer in layers}
    inside = {node for layer in layers for node in layer.nodes}
    forms: dict[Hashable, _Form] = {}
    bodies: dict[Hashable, Graph] = {}
    uses = Counter(x for layer in layers for x in layer.operands)
    read_outside = {x for node in graph.nodes if node not in inside for x in node.operands} | {*nodes_in(graph.outputs)}
    has_gradients = any(node.modes and node.modes.grad for node in graph.nodes)
    for node in graph.nodes:
        if node not in inside:
            new[node] = result.add_like(node, new.__getitem__)
        elif layer := starts.get(node):
            form = forms.setdefault(layer.form, _Form(layer.form, lower, {}))
            metas = [x.tensor for x in layer.operands]
            sizes = [symbol.expr for symbol in _symbols_of(metas, layer.sizes)]
            if (key := (id(form), *metas, *layer.sizes)) not in bodies:
                inputs = [*[Node(None, (), {}, size) for size in sizes], *layer.operands]
                bodies[key] = Graph.of(inputs, layer.nodes, layer.results)
            result.provenance = node.provenance._replace(checkpoint=0)
            own = {at for at, x in enumerate(layer.operands) if not (has_gradients or x.target) and uses[x] == 1}
            private = {at for at in own if layer.operands[at] not in read_outside}
            target = _LayerCall(bodies[key], form=form, sizes=layer.sizes, own=own, private=private)
            call = result.add(target, (*sizes, *map(new.__getitem__, layer.operands)), None, _metas(layer.results))
            call.modes = node.modes and node.modes._replace(switched=())
            for index, value in enumerate(layer.results):
                new[value] = result.add(operator.getitem, (call, index), None, value.meta)
    result.outputs = map_nodes(new.__getitem__, graph.outputs)
    return result


def _metas(nodes: Sequence[Node]) -> tuple[TensorMeta, ...]:
    return tuple(node.tensor for node in nodes)


def _symbols_of(metas: Sequence[TensorMeta], sizes: Sequence[Size]) -> list[Symbol]:
    """In the order in which they first occur."""
    every = leaves_of(Expr, [*[(meta.shape, meta.strides) for meta in metas], sizes])
    return list(dict.fromkeys(symbol for size in dict.fromkeys(every) for symbol in sorted(size.symbols)))


class _Backward(NamedTuple):
    """That of a staged layer. It takes the sizes, what is kept, and the gradient of one result."""

    region: Region
    root: int  # among the results
    leaves: list[int]  # the operands that it gives gradients for
    gradients: tuple[TensorMeta, ...]
    # Positions among the operands followed by the forward's outputs.
    kept: list[int]
    checked: list[int]  # what eager keeps besides, and which must therefore stay unchanged


class _Staged(NamedTuple):
    """A layer in primitives. Its forward gives the new values of operands, the results, and what the backward needs."""

    forward: Region
    outputs: tuple[TensorMeta, ...]
    result_count: int
    backward: _Backward | None = None
    updates: Sequence[InputUpdate] = ()  # whose positions are among the operands
    in_place: Sequence[int] = ()  # those of them that the forward itself writes to


class _Form(NamedTuple):
    """What all layers of one form share."""

    key: Hashable
    lower: Lower
    staged: dict[Hashable, _Staged]  # by the metadata of the operands, the sizes, and the places in autograd


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _LayerCall(Region):
    """A region of torch calls. Under a tracer, it records one call of its primitives."""

    form: _Form
    sizes: Sequence[Expr]
    own: set[int]  # the operands that it may write to
    private: set[int]  # those of them that nothing else reads, so that it may do so in place

    def __reduce__(self) -> tuple[object, ...]:
        return Region, (self.body,)

    def __call__(self, *inputs: object) -> tuple[object, ...]:
        tensors = leaves_of(StandIn, inputs)
        if not tensors:
            return super().__call__(*inputs)
        tracer = torch._C._pop_torch_dispatch_stack(None)
        assert isinstance(tracer, Tracer)
        try:
            staged, sizes = self._staged_for(tensors)
        finally:
            torch._C._push_on_torch_dispatch_stack(tracer)
        written = {update.position for update in staged.updates}
        memories = [x._memory for x in tensors] if written else []
        has_alias = any(memories.count(memories[at]) > 1 for at in written)
        if has_alias or not written <= self.own or not self.private.issuperset(staged.in_place):
            raise _Unsuitable(self.form.key)
        call = _Call(tracer, staged, sizes)
        if staged.backward is None:
            return call.forward(tensors)
        with torch.enable_grad():
            return _Node.apply(call, tensors, *[tensors[at] for at in staged.backward.leaves])

    def _staged_for(self, tensors: Sequence[StandIn]) -> tuple[_Staged, list[Size]]:
        """The code for these operands, and the sizes that its symbols stand for. Each KV cache has its own symbols."""
        scope = current_scope()
        if len(tensors) + len(self.symbols) != len(self.body.inputs) or any(x._memory.is_absent for x in tensors):
            raise _Unsuitable(self.form.key)
        metas = renamed([x._meta._replace(offset=0) for x in tensors], scope.solved)
        arguments = [*map(scope.simplify, self.sizes)]
        symbols = _symbols_of(metas, arguments)
        numbered: dict[Symbol, Size] = {
            x: Symbol(f"r{at}", low=x.bounds[0], high=x.bounds[1], hint=x.hint).expr for at, x in enumerate(symbols)
        }
        flags = [Autograd(x.requires_grad, is_leaf(x) and not x.requires_grad) for x in tensors]
        key = *renamed([*metas, *arguments], numbered), *flags
        sizes: list[Size] = [symbol.expr for symbol in symbols]
        if key not in self.form.staged:
            self.form.staged[key] = self._stage(sizes, metas, flags)
        staged = self.form.staged[key]
        renaming = staged.forward.renaming(sizes)
        if renaming and scope.shape_guards:  # which cannot be carried over to other symbols
            raise _Unsuitable(self.form.key)
        guard_alike(renaming)
        return staged, sizes

    def _stage(self, sizes: Sequence[Size], metas: Sequence[TensorMeta], flags: Sequence[Autograd]) -> _Staged:
        calls = Graph()
        for size in sizes:
            calls.add_input(size)
        new = dict(zip(self.body.inputs[len(self.symbols) :], map(calls.add_input, metas), strict=True))
        for node in self.body.nodes:
            new[node] = copy = calls.add_like(node, new.__getitem__)
            copy.args, copy.kwargs, copy.meta = renamed((copy.args, copy.kwargs, copy.meta), current_scope().solved)
        calls.outputs = map_nodes(new.__getitem__, self.body.outputs)
        forward = trace_forward(calls, [*[Autograd()] * len(sizes), *flags])
        collected = collect_results(forward, partly_written_inputs(forward.aten))
        results = collected.results
        if not _is_like_an_operator(forward, results):
            raise _Unsuitable(self.form.key)
        nodes = forward.aten.nodes
        effects = any(map(is_random, nodes)), any(node.may_fail for node in nodes)
        metas = tuple(result.tensor._meta for result in results)
        if any(result.differentiable for result in results):
            return self._with_backward(forward, results, metas, effects)
        body = self._lowered(functional_forward(forward, results).graph.remove_dead_nodes())
        return _Staged(
            Region(_with_free_layouts(body, len(results)), *effects),
            metas,
            len(forward.outputs),
            updates=[update._replace(position=update.position - len(sizes)) for update in collected.updates],
            in_place=[result.position - len(sizes) for result in results if result.in_place],
        )

    def _lowered(self, graph: Graph) -> Graph:
        body = self.form.lower(graph)
        if any(map(is_view_call, body.nodes)):  # which only ATen can take, and which could hide an alias of an operand
            raise _Unsuitable(self.form.key)
        return body

    def _with_backward(
        self, forward: ForwardTrace, results: Sequence[Result], metas: tuple[TensorMeta, ...], effects: tuple[bool, ...]
    ) -> _Staged:
        joint = trace_joint(forward, results)
        [traced] = joint.backwards
        if None in joint.gradients or not all(traced.group.leaves.values()) or forward.tracer.met_custom_operator:
            raise _Unsuitable(self.form.key)
        gradients = _metas([x for x in joint.gradients if x])
        body, [half] = partition(joint._replace(graph=self._lowered(joint.graph)), PRIMS, 1, ())
        first = sum(not isinstance(node.meta, TensorMeta) for node in body.inputs)
        count = len(body.inputs) - first
        places = {body.inputs[at]: at - first for at in sorted(traced.kept_inputs)}
        outputs = body.output_nodes
        body.outputs = body.outputs[: len(results)]
        for node in (outputs[at] for at in half.kept if outputs[at] not in places):
            places[node] = count + len(body.outputs)
            # The graph around it decides whether an operand that eager does not keep must be copied.
            body.outputs.append(node.operand(0) if node.target is ops.unalias and not node.operand(0).target else node)
        kept = [places[outputs[at]] for at in half.kept]
        checked = [*[at - first for at in traced.kept_inputs], *[count + at for at in traced.kept_results]]
        backward = _Backward(
            Region(_with_free_layouts(half.graph, len(gradients))),
            root=traced.group.roots[0],
            leaves=[at - first for at in traced.group.leaves],
            gradients=gradients,
            kept=kept,
            checked=sorted({*checked} - {*kept}),
        )
        extra = tuple(node.tensor.like(node.tensor.shape) for node in body.output_nodes[len(results) :])
        return _Staged(Region(_with_free_layouts(body, len(results)), *effects), metas + extra, len(results), backward)


def _is_like_an_operator(forward: ForwardTrace, results: Sequence[Result]) -> bool:
    if any(x._memory.addressed for x in leaves_of(StandIn, forward.inputs)) or current_scope().data_symbols:
        return False
    if forward.tracer.met_custom_operator or forward.tracer.met_wrapper:
        return False
    new = [x for x in results if x.kind is ResultKind.OUTPUT and not x.tensor._memory.is_absent]
    writes = any(x.kind is ResultKind.INPUT for x in results)
    return len(new) == len(forward.outputs) and sum(x.differentiable for x in results) <= (0 if writes else 1)


def _with_free_layouts(body: Graph, count: int) -> Graph:
    """Frees the first outputs from eager's strides, in place. Their users in the graph around it ask for their own."""
    for output in body.output_nodes[:count]:
        if output.target is ops.unalias and output.operand(0).target is ops.require_strides:
            output.args = output.operand(0).args[:1]
    return body.remove_dead_nodes()


class _Call(NamedTuple):
    """One call of a staged layer."""

    tracer: Tracer
    staged: _Staged
    sizes: Sequence[Size]

    def record(
        self, region: Region, metas: Sequence[TensorMeta], operands: Sequence[StandIn], **notes: Sequence[StandIn]
    ) -> tuple[StandIn, ...]:
        """`notes` are for the passes on ATen graphs: the operands that are `written`, and what is only `checked`."""
        graph = self.tracer.graph
        assert graph is not None
        metas = renamed(tuple(metas), region.renaming(self.sizes))
        arguments = *self.sizes, *map(node_of, operands)
        call = graph.add(region, arguments, {name: [*map(node_of, x)] for name, x in notes.items()}, metas)
        results = tuple(map(StandIn, metas))
        for index, result in enumerate(results):
            result._node = graph.add(operator.getitem, (call, index), None, result._meta)
        return results

    def forward(self, operands: Sequence[StandIn]) -> tuple[StandIn, ...]:
        updates = self.staged.updates
        written = [operands[update.position] for update in updates]
        self.tracer.note_writes(written)
        torch.autograd.graph.increment_version(
            [operands[x.position] for x in updates if x.tracking is Tracking.VERSION]
        )
        return self.record(self.staged.forward, self.staged.outputs, operands, written=written)[len(updates) :]


class _Context(FunctionCtx):
    """The fields of a `_Node`'s context, for the type checker."""

    call: _Call
    saved_tensors: tuple[StandIn, ...]


class _Node(torch.autograd.Function):
    """A layer's node in the autograd graph of the whole."""

    @staticmethod
    def forward(ctx: _Context, call: _Call, operands: Sequence[StandIn], *leaves: StandIn) -> tuple[StandIn, ...]:
        backward = call.staged.backward
        assert backward is not None
        outputs = call.forward(operands)
        results = outputs[: call.staged.result_count]
        values = *operands, *outputs
        ctx.call = call
        ctx.save_for_backward(*[values[at] for at in (*backward.kept, *backward.checked)])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[: backward.root], *results[backward.root + 1 :])
        return results

    @staticmethod
    def backward(ctx: _Context, *tangents: StandIn | None) -> tuple[StandIn | None, ...]:
        call = ctx.call
        backward = call.staged.backward
        assert backward is not None
        if (tangent := tangents[backward.root]) is None:
            return (None,) * (2 + len(backward.leaves))
        saved = ctx.saved_tensors
        operands, checked = (*saved[: len(backward.kept)], tangent), saved[len(backward.kept) :]
        return None, None, *call.record(backward.region, backward.gradients, operands, checked=checked)
