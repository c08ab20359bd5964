"""Runs a graph of torch calls on stand-ins, which gives the ATen calls that eager would make."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, cast

import torch

from pycompile.autograd.histories import Histories, watch_freeing
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, Provenance, TensorMeta, leaves, leaves_of
from pycompile.graph.assumptions import add_checks
from pycompile.graph.gradients import gradients
from pycompile.graph.interpreter import Interpreter, call_target
from pycompile.graph.ir import Meta
from pycompile.graph.leafness import is_stale_piece
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.standin import Memory, StandIn, input_stand_in
from pycompile.tracing.tracer import Tracer


class Autograd(NamedTuple):
    """An input's place in the autograd graph."""

    requires_grad: bool = False
    is_leaf: bool = True
    is_written_later: bool = False  # by a later segment of the same call


def simplified(meta: Meta) -> Meta:
    """With what capture has learnt about its sizes."""
    simplify = current_scope().simplify
    if isinstance(meta, TensorMeta):
        return meta._replace(
            shape=tuple(map(simplify, meta.shape)), strides=tuple(map(simplify, meta.strides)), offset=0
        )
    return simplify(meta) if isinstance(meta, Expr) else meta


def trace_forward(graph: Graph, autograd: Sequence[Autograd]) -> ForwardTrace:
    forward = ForwardTrace(graph, autograd)
    with forward.tracer:
        forward.outputs = cast("list[StandIn]", Interpreter(graph, forward.call)(*forward.inputs))
    _refuse_stale_pieces(graph, forward)
    forward.outer_backward = Histories(graph, forward.values, forward.results, forward.freed)
    return forward


def _refuse_stale_pieces(graph: Graph, forward: ForwardTrace) -> None:
    """Outputs that are views are taken last, so autograd would not know that a write has spoilt one."""
    for node, output in zip(graph.outputs, forward.outputs, strict=True):
        if isinstance(node, Node) and isinstance(output, StandIn) and is_stale_piece(output):
            later = graph.nodes[graph.nodes.index(node) :]
            write = next((x for x in forward.writes[output._memory] if x in later), later[0])
            raise Unsupported("a tensor with gradients is written while its pieces are in use").at(write.provenance)


class ForwardTrace:
    """The ATen calls of a forward, with the stand-ins, the writes and the autograd nodes that tracing it has shown."""

    outer_backward: Histories  # once all calls are traced

    def __init__(self, graph: Graph, autograd: Sequence[Autograd]) -> None:
        self.aten = Graph()
        self.tracer = Tracer(self.aten)
        self.inputs = [
            self.new_input(simplified(node.meta), flags.requires_grad, flags.is_leaf)
            for node, flags in zip(graph.inputs, autograd, strict=True)
        ]
        # What to differentiate with respect to. A write to an input replaces its `grad_fn`.
        self.histories: list[Any] = [x.grad_fn if isinstance(x, StandIn) else None for x in self.inputs]
        self.values: dict[Node, Any] = dict(zip(graph.inputs, self.inputs, strict=True))
        self.provenances: dict[torch.autograd.graph.Node, Provenance] = {}  # of the nodes of the autograd graph
        self.data_aliases: set[Node] = set()  # `.data` looks like `detach`, yet shares no version counter
        self.without_grad: set[Node] = set()  # the ATen calls that were made with gradients off
        self.last_write: dict[Memory, Node] = {}
        self.writes: dict[Memory, list[Node]] = {}
        self.first_write: dict[Memory, Node] = {}
        self.first_tracked_write: dict[Memory, Node] = {}  # to an input, which then has a history
        self.first_sequence_numbers: list[int] = []  # by call: that of the next node that autograd makes
        self.freed: set[torch.autograd.graph.Node] = set()  # see `watch_freeing`
        self.autograd = dict(zip(graph.inputs, autograd, strict=True))
        self.outputs: list[StandIn] = []

    @property
    def results(self) -> list[StandIn]:
        """What a backward from outside can start at: the outputs, their bases, and inputs that have a new history."""
        written = [memory.base for memory in self.first_tracked_write]
        return [*self.outputs, *[x._memory.base for x in self.outputs], *written]

    def new_input(self, meta: Meta, requires_grad: bool = False, is_leaf: bool = True) -> Any:
        node = self.aten.add_input(meta)
        if not isinstance(meta, TensorMeta):
            return to_torch(meta) if isinstance(meta, (Expr, SymbolicFloat)) else meta
        tensor = input_stand_in(meta, requires_grad, is_leaf)
        tensor._node = node
        return tensor

    def position_of(self, function: torch.autograd.graph.Node) -> int:
        """That of the call that made a node of the autograd graph, or -1 if it is an input's history."""
        return bisect.bisect(self.first_sequence_numbers, function._sequence_nr()) - 1

    def call(self, node: Node, args: Sequence[object], kwargs: dict[str, object]) -> object:
        is_switched = node.modes and node.modes.switched
        self.aten.provenance = node.provenance._replace(is_switched=True) if is_switched else node.provenance
        self.first_sequence_numbers.append(torch.autograd._get_sequence_nr())
        if node.target is gradients and not node.args[3]:
            watch_freeing(leaves_of(StandIn, args[0]), self.freed)
        first = len(self.aten.nodes)
        self.values[node] = result = call_target(node, args, kwargs)
        if not torch.is_grad_enabled():
            self.without_grad.update(self.aten.nodes[first:])
        self.tracer.from_factory = None
        add_checks(self.aten)
        if node.target is getattr and args[1] == "data" and isinstance(result, StandIn):  # a wrapper's is `detach`
            assert result._node
            self.data_aliases.add(result._node)
        self.last_write.update(dict.fromkeys(self.tracer.touched, node))
        for memory in self.tracer.touched:
            self.writes.setdefault(memory, []).append(node)
            self.first_write.setdefault(memory, node)
            if memory.is_input and memory.base.grad_fn not in self.histories:
                self.first_tracked_write.setdefault(memory, node)
        self.tracer.touched.clear()
        # Without gradients there are no new nodes, and torch refuses to tell the `grad_fn` of a written view.
        for tensor in leaves(result) if torch.is_grad_enabled() else ():
            if isinstance(tensor, StandIn) and tensor.grad_fn is not None:
                self.provenances.setdefault(tensor.grad_fn, node.provenance)
        return result
