"""Removes mutation from an ATen graph.

A write gives the base of the written tensor a new value. Views of that base are taken again when next read.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.autograd.reinplace import copies_onto_itself
from pycompile.autograd.views import (
    INVERSES,
    View,
    base_of,
    has_inverse,
    is_view_call,
    overload_of,
    picked_index,
    view_of,
    write_strided,
)
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, map_nodes, nodes_in
from pycompile.graph.ir import Argument, is_sequence
from pycompile.graph.operators import Kind
from pycompile.graph.triton_launch import FunctionalLaunch
from pycompile.prims.decompositions.writes import write_back
from pycompile.symbolic import strides as layouts
from pycompile.tracing import schemas
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer

UNINITIALIZED = (
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
)


class Functionalizer:
    """Fed the nodes of a graph in order, it builds `graph`. `read` gives a node's value at that point.

    The writes to the inputs that are `in_place` become calls of `write_back`, which say what part has changed.
    """

    def __init__(self, inputs: Sequence[Node], in_place: Container[Node]) -> None:
        self.graph = Graph()
        self._in_place = in_place
        self._values: dict[Node, Any] = {node: self.graph.add_input(node.meta) for node in inputs}
        self._views: dict[Node, View] = {}
        self._taken_from: dict[Node, Node] = {}  # the parent's value when the view was last taken

    def add_input(self, node: Node) -> None:
        self._values[node] = self.graph.add_input(node.meta)

    def feed(self, node: Node) -> None:
        self.graph.provenance = node.provenance
        if is_view_call(node) and is_sequence(node.meta):
            return  # its pieces are views of their own
        if view := view_of(node):
            self._views[node] = view
        elif node.target is operator.getitem:
            self._values[node] = self._values[node.operand(0)][picked_index(node)]
        elif copies_onto_itself(node) and base_of(node.operand(0)) in self._in_place:
            self._values[node] = ()
        elif isinstance(node.target, OpOverload) and schemas.written_names(node.target, node.args):
            self._values[node] = self._mutate(node)
        elif isinstance(node.target, FunctionalLaunch):
            self._launch(node, node.target)
        else:
            self._values[node] = self.graph.unpack(self.graph.add_like(node, self.read))
            if node.kind is Kind.REGION:  # whose first results are the new values of what it writes to
                for target, value in zip(nodes_in(node.kwargs.get("written")), self._values[node], strict=False):
                    self._write(target, value)

    def read(self, node: Node) -> Node:
        stale = []
        while node in self._views:
            stale.append(node)
            node = self._views[node].parent
        for child in reversed(stale):
            view = self._views[child]
            parent = self._values[node]
            if self._taken_from.get(child) is not parent:
                self._taken_from[child] = parent
                self._values[child] = self._take(view, parent, child.tensor)
            node = child
        return self._values[node]

    def _add(
        self, target: OpOverload | schemas.OnCopies, args: tuple[Argument, ...], kwargs: dict[str, Argument]
    ) -> Node:
        meta = infer(target, *map_nodes(lambda node: node.meta, (args, kwargs)))
        return self.graph.add(target, args, kwargs, meta)

    def _call(self, target: OpOverload, *args: Argument, **kwargs: Argument) -> Node:
        """Adds a call with one result. It is given a copy where a new value is not laid out so as to be viewed."""
        if target is aten.view.default:
            meta, shape = map_nodes(lambda node: node.meta, args)
            if layouts.viewed(meta.shape, meta.strides, shape) is None:
                args = (self._call(aten.clone.default, args[0], memory_format=torch.contiguous_format), shape)
        return self._add(target, args, kwargs)

    def _take(self, view: View, parent: Node, meta: TensorMeta) -> Node:
        if parent.meta == view.parent.meta:
            return self.graph.add(view.op, (parent, *view.args), view.kwargs, meta)
        if view.op is aten._reshape_alias.default:
            return self._call(aten.view.default, parent, meta.shape)
        return self._call(view.op, parent, *view.args, **view.kwargs)

    def _mutate(self, node: Node) -> tuple[Argument, ...]:
        op = overload_of(node)
        written = schemas.written_names(op, node.args)
        twin, args, kwargs = schemas.out_of_place_call(op, node.args, node.kwargs)
        results = self.graph.unpack(self._add(twin, *map_nodes(self.read, (args, kwargs))))
        results = results if isinstance(results, tuple) else (results,)
        arguments = schemas.named_arguments(op, node.args, node.kwargs)
        targets = leaves([arguments.get(name) for name in written])
        for target, value in zip(targets, leaves(results[-len(written) :]), strict=True):
            if isinstance(target, Node):
                assert isinstance(value, Node)
                if value.tensor.dtype != target.tensor.dtype:
                    value = self._call(aten._to_copy.default, value, dtype=target.tensor.dtype)
                self._write(target, value)
        return results[: -len(written)]

    def _launch(self, node: Node, launch: FunctionalLaunch) -> None:
        memories = nodes_in(node.args[0])
        values = [None if x.target in UNINITIALIZED else x for x in map(self.read, memories)]
        call = self.graph.add(launch, (values, *node.args[1:]), None, node.meta)
        for number, value in zip(launch.written, nodes_in(self.graph.unpack(call)), strict=True):
            self._write(memories[number], value)

    def _write(self, target: Node, value: Node) -> None:
        chain = []
        base = target
        while base in self._views:
            chain.append((base, self._views[base]))
            base = self._views[base].parent
        if base in self._in_place:
            arguments = self._values[base], self.read(target), value, target.tensor.strides, target.tensor.offset
            self._values[base] = self.graph.add(write_back, arguments, None, base.meta)
            return
        if all(has_inverse(view, node.tensor) for node, view in chain):
            for _, view in chain:
                value = self._call(*INVERSES[view.op](self.read(view.parent), value, *view.args, **view.kwargs))
        else:
            value = self._written_by_strides(base, target.tensor, value)
        old = self._values[base]
        # The new value must own its memory, as the old one did, and be laid out alike.
        if value.meta != old.meta or is_view_call(value):
            value = self._call(aten.copy.default, old, value)
        self._values[base] = value

    def _written_by_strides(self, base: Node, view: TensorMeta, value: Node) -> Node:
        if not layouts.is_dense(base.tensor.shape, base.tensor.strides):
            raise Unsupported("a write through an unusual view of a tensor with gaps").at(self.graph.provenance)
        old = self._values[base]
        return self.graph.add(write_strided, (old, value, view.shape, view.strides, view.offset), None, old.meta)
