"""Makes the calls of a symbolic trip into the body of one `Scan`, which is functional and shares no memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from pycompile.capture.interpreter.rolled import Site
from pycompile.capture.interpreter.subgraphs import can_nest, free_nodes, size_arguments, size_inputs
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.trip_floats import TripFloats
from pycompile.graph import Graph, Modes, Node, TensorMeta, leaves_of
from pycompile.graph.nested import all_nodes
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size, hint, substitute
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import less, same_shape
from pycompile.symbolic.trips import slope_along, trip_in
from pycompile.tracing.bodies import Probe, input_metas
from pycompile.tracing.scan import TracedScan
from pycompile.tracing.standin import Memory, StandIn, input_stand_in

DROPOUTS = (torch.nn.functional.dropout, torch.dropout)
MAX_UNTOUCHED = 4  # a tensor that is written is copied whole, so it may be only so many times what the trips can touch


class Row(NamedTuple):
    """A `select` of a tensor from outside the loop, at a position that moves by the same step in each trip."""

    tensor: Node
    dim: int
    position: Size


class Roles(NamedTuple):
    """How a loop takes the tensors from outside that its body uses."""

    in_place: list[Node]  # written, and carried whole
    selects: dict[Node, Row]
    scanned: list[Row]
    changed: list[Row]  # those among them that are written, and so stacked
    shared: list[Node]


def _dense(meta: TensorMeta) -> TensorMeta:
    return meta._replace(strides=layouts.preserved(meta.shape, meta.strides), offset=0)


def _node(tensor: StandIn) -> Node:
    assert tensor._node is not None
    return tensor._node


def _with_mask_apart(graph: Graph, call: Node) -> Node:
    """Makes the graph's last call, if it is a dropout with gradients, a product with a mask that can be kept."""
    is_in_place = (*call.args[3:], call.kwargs.get("inplace"))[0]
    if call.target not in DROPOUTS or not call.args or is_in_place or not (call.modes and call.modes.grad):
        return call
    graph.provenance = graph.nodes.pop().provenance
    ones = graph.add(torch.ones_like, call.args[:1], None, call.meta)
    mask = graph.add(call.target, (ones, *call.args[1:]), call.kwargs, call.meta)
    product = graph.add(torch.mul, (call.args[0], mask), None, call.meta)
    ones.modes = mask.modes = product.modes = call.modes
    return product


class LoopBody:
    """The calls that are recorded from now on, with the tensors that they carry from trip to trip."""

    def __init__(self, t: Trace, site: Site, floats: TripFloats) -> None:
        self.t, self.site, self.floats, self.index = t, site, floats, floats.index
        self.start = len(t.recorder.graph.nodes)
        self.writes = dict(t.recorder.writes)
        self.placeholders: dict[int, StandIn] = {}  # by the id of the initial value
        # These go by a placeholder's node.
        self.initial: dict[Node, StandIn] = {}
        self.following: dict[Node, StandIn] = {}  # its value in the next trip
        self.results: dict[int, StandIn] = {}  # by the id of such a value
        self.made: set[Memory] = set()  # by the trip

    def carry(self, initial: StandIn) -> StandIn:
        """A placeholder. Which other tensor it is may differ between trips, so nothing may ask."""
        if id(initial) not in self.placeholders:
            placeholder = input_stand_in(_dense(initial._meta), initial.requires_grad, is_leaf=False)
            placeholder._memory.is_input = False
            placeholder._node = Node(None, (), {}, placeholder._meta)
            self.t.heap.seal(placeholder, lambda: self.site.unroll("it asks for the identity of a tensor that changes"))
            self.placeholders[id(initial)] = self.t.recorder.stand_ins[placeholder._node] = placeholder
            self.initial[placeholder._node] = initial
        return self.placeholders[id(initial)]

    def hand_on(self, placeholder: StandIn, value: object) -> bool:
        """Notes a placeholder's next value, and tells whether that is like it."""
        if type(value) is not StandIn or self.following.setdefault(_node(placeholder), value) is not value:
            return False
        old, new = placeholder._meta, _dense(value._meta)
        if (old.dtype, old.device, placeholder.requires_grad) != (new.dtype, new.device, value.requires_grad):
            return False
        steps = zip(old.shape, old.strides, new.strides, strict=False)
        return same_shape(old.shape, new.shape) and all(size == 1 or same_shape([a], [b]) for size, a, b in steps)

    def record(self, count: Size, appended: Sequence[StandIn]) -> Sequence[StandIn]:
        """Puts the loop in the place of the trip's calls. It gives a stack for each tensor that is appended."""
        recorder = self.t.recorder
        ends = [*[self.following[node] for node in self.initial], *appended]
        recorder.stand_ins |= {x._node: x for x in ends}
        written = {memory for memory, writes in recorder.writes.items() if writes != self.writes.get(memory)}
        nodes = self._take_calls(written)
        self.site.hidden = {*nodes, *self.initial}
        outside = {x: recorder.stand_ins[x] for x in free_nodes(nodes, [*map(_node, ends)])}
        older = {x._memory for x in outside.values()}
        self.made = {recorder.stand_ins[x]._memory for x in nodes if x in recorder.stand_ins} - older
        targets = self._write_targets(outside, written & older, ends)
        self._require_uniform(nodes)

        roles = self._roles(nodes, outside, targets, ends)
        for target in roles.in_place:
            self._require_cheap_to_carry(outside[target], nodes, count)

        views = {row: self._all_rows(row, count) for row in roles.scanned}
        carried = [*self.initial.values(), *map(outside.__getitem__, roles.in_place)]
        rows = [self._in_trip_order(row, view, copies=row in roles.changed) for row, view in views.items()]
        numbers = self._floats_in(nodes)
        op = TracedScan(
            bodies=[self._graph(nodes, roles, numbers, appended)],
            orders=[layouts.order_of(_dense(x._meta).strides) for x in carried],
            carried=len(carried),
            scanned=len(rows),
            numbers=self.floats.tabulate(numbers),
        )
        results = iter(self._scan(op, [*carried, *rows, *map(outside.__getitem__, roles.shared)], count))
        self.results = {id(self.following[node]): next(results) for node in self.initial}
        for target in roles.in_place:
            self._call(torch.Tensor.copy_, outside[target], next(results))
        stacks = [next(results) for _ in appended]
        for row in roles.changed:
            self._call(torch.Tensor.copy_, views[row], self._in_trip_order(row, next(results), copies=False))
        self._freeze(appended)
        inner = {*[operand for node in nodes for operand in node.operands], *map(_node, appended)}
        feeding = [x for x in self.following.values() if x.requires_grad and x._node in inner]
        self.site.feeding = {_node(self.results[id(x)]) for x in feeding}
        return stacks

    def _roles(
        self, nodes: Sequence[Node], outside: dict[Node, StandIn], targets: Sequence[Node], ends: Sequence[StandIn]
    ) -> Roles:
        rows = self._rows(nodes, outside, targets)
        in_place = [x for x in targets if not self._is_written_by_rows(x, nodes, rows)]
        rows = {node: row for node, row in rows.items() if row.tensor not in in_place}
        scanned = list(dict.fromkeys(rows.values()))
        used = free_nodes([node for node in nodes if node not in rows], [*map(_node, ends)])
        shared = [x for x in used if x not in rows and x not in self.initial and x not in in_place]
        return Roles(in_place, rows, scanned, [row for row in scanned if row.tensor in targets], shared)

    def _graph(
        self, nodes: Sequence[Node], roles: Roles, numbers: Sequence[SymbolicFloat], appended: Sequence[StandIn]
    ) -> Graph:
        graph = Graph()
        new = {node: graph.add_input(node.meta) for node in (*self.initial, *roles.in_place)}
        rows = {row: graph.add_input(None) for row in roles.scanned}
        new |= {node: graph.add_input(node.meta) for node in (*roles.shared, *size_inputs(self.t))}
        for size in (*[number.bits for number in numbers], self.index.expr):
            graph.add_input(size)
        graph.provenance = nodes[0].provenance
        for row in roles.changed:
            rows[row] = graph.add(torch.clone, (rows[row],), None, None)
            rows[row].modes = Modes.current()
        for node in nodes:
            if node in roles.selects:
                new[node] = rows[roles.selects[node]]
            else:
                new[node] = _with_mask_apart(graph, graph.add_like(node, new.__getitem__))
        ends = [*[_node(self.following[node]) for node in self.initial], *roles.in_place, *map(_node, appended)]
        graph.outputs = [*map(new.__getitem__, ends), *map(rows.__getitem__, roles.changed)]
        return graph

    def _call(self, function: object, *args: object) -> StandIn:
        return cast(StandIn, self.t.recorder.call(function, [*map(to_torch, args)], {}))

    def _mentions_index(self, value: object) -> bool:
        return any(self.index in size.symbols for size in leaves_of(Expr, value))

    def _take_calls(self, written: set[Memory]) -> list[Node]:
        """Takes the trip's calls out of the graph, except for the views that are the same in all trips."""
        recorder = self.t.recorder
        nodes = recorder.graph.nodes[self.start :]
        del recorder.graph.nodes[self.start :]
        varying = dict.fromkeys(self.initial)
        for node in nodes:
            result, operands = recorder.stand_ins.get(node), node.operands
            is_fixed = (
                len(operands) == 1 and operands[0] not in varying and not self._mentions_index((node.args, node.kwargs))
            )
            viewed = recorder.stand_ins.get(operands[0]) if is_fixed else None
            if result is not None and viewed is not None and result._memory is viewed._memory not in written:
                recorder.graph.nodes.append(node)
            else:
                varying[node] = None
        return [node for node in varying if node not in self.initial] or self.site.unroll("it computes nothing")

    def _write_targets(self, outside: dict[Node, StandIn], written: set[Memory], ends: Sequence[StandIn]) -> list[Node]:
        """The tensors from outside that each trip writes to. The loop must know their memory by no other tensor."""
        targets = [node for node, x in outside.items() if x._memory in written]
        aliases = [x for x in (*self.initial.values(), *ends) if x._memory in written]
        if aliases or len(targets) > len(written) or not written <= self.writes.keys():
            self.site.unroll("it writes to a tensor that it also knows by another name")
        return targets

    def _require_uniform(self, nodes: Sequence[Node]) -> None:
        metas = leaves_of(TensorMeta, [node.meta for node in nodes])
        if any(self._mentions_index((meta.shape, meta.strides)) for meta in metas):
            self.site.unroll("its shapes differ between trips")
        if not torch.is_grad_enabled() and any(node.modes and node.modes.grad for node in nodes):
            self.site.unroll("it turns gradients on")

    def _rows(self, nodes: Sequence[Node], outside: dict[Node, StandIn], targets: Sequence[Node]) -> dict[Node, Row]:
        """The selects that are better taken outside. Inside, each trip would touch all of a gradient or a target."""
        rows = {}
        for node in nodes:
            if node.target in (torch.select, torch.Tensor.select) and len(node.args) == 3:
                tensor, dim, position = node.operand(0), *node.args[1:]
                if (
                    tensor in outside
                    and tensor not in self.initial
                    and isinstance(dim, int)
                    and isinstance(position, Expr)
                ):
                    step = slope_along(position, self.index)
                    is_wanted = tensor in targets or (outside[tensor].requires_grad and torch.is_grad_enabled())
                    is_plain = node.modes is not None and node.modes.grad == torch.is_grad_enabled()
                    if is_wanted and is_plain and isinstance(step, int) and step:
                        meta = outside[tensor]._meta
                        rows[node] = Row(
                            tensor, dim % meta.ndim, position + meta.shape[dim] if less(position, 0) else position
                        )
        return rows

    @staticmethod
    def _is_written_by_rows(target: Node, nodes: Sequence[Node], rows: dict[Node, Row]) -> bool:
        """Whether each trip uses one row of its own, and nothing else of the tensor."""
        uses = {rows.get(node) for node in nodes if target in node.operands}
        return len(uses) == 1 and None not in uses

    def _require_cheap_to_carry(self, target: StandIn, nodes: Sequence[Node], count: Size) -> None:
        meta = target._meta
        if not layouts.is_dense(meta.shape, meta.strides):
            self.site.unroll("it writes to a tensor with gaps")
        if target.requires_grad and any(target._node in x.operands and self._mentions_index(x.args) for x in nodes):
            self.site.unroll("its backward would keep a copy of all that it writes to, for each trip")
        largest = max((hint(x.numel) for x in leaves_of(TensorMeta, [node.meta for node in nodes])), default=1)
        if hint(meta.numel) > MAX_UNTOUCHED * hint(count) * largest:
            self.site.unroll("it writes to a small part of a large tensor")

    def _all_rows(self, row: Row, count: Size) -> StandIn:
        """A view of the rows that the trips select, in ascending order."""
        step = cast(int, slope_along(row.position, self.index))
        lowest = substitute(row.position, {self.index: self.index.first if step > 0 else self.index.last})
        rows = self._call(
            torch.narrow, self.t.recorder.stand_ins[row.tensor], row.dim, lowest, (count - 1) * abs(step) + 1
        )
        rows = self._call(torch.movedim, rows, row.dim, 0) if row.dim else rows
        return rows if abs(step) == 1 else self._call(torch.Tensor.__getitem__, rows, slice(None, None, abs(step)))

    def _in_trip_order(self, row: Row, rows: StandIn, copies: bool) -> StandIn:
        if cast(int, slope_along(row.position, self.index)) < 0:
            return self._call(torch.flip, rows, [0])
        return self._call(torch.clone, rows) if copies else rows

    def _floats_in(self, calls: Sequence[Node]) -> list[SymbolicFloat]:
        """Those that change from trip to trip. Only the body's own calls can look them up."""

        def of(nodes: Sequence[Node]) -> list[SymbolicFloat]:
            numbers = leaves_of(SymbolicFloat, [(node.args, node.kwargs) for node in nodes])
            return [number for number in dict.fromkeys(numbers) if trip_in(number.bits)]

        own = self.floats.values.keys()
        nested = [x for node in calls for body in node.subgraphs.values() for x in all_nodes(body)]
        if not own >= {*of(calls)} or not own.isdisjoint(of(nested)):
            self.site.unroll("a float that changes is used in a subgraph")
        if torch.is_grad_enabled() and of([node for node in calls if "pow" in node.operator.name]):
            self.site.unroll("the derivative of a power goes by the value of a float that changes")
        return of(calls)

    def _scan(self, op: TracedScan, operands: Sequence[StandIn], count: Size) -> Sequence[StandIn]:
        [graph] = op.bodies
        metas = input_metas(op, [x._meta for x in operands])
        for node, meta in zip(graph.inputs, metas, strict=False):
            node.meta = meta
        if not can_nest(self.t, graph, self.site.hidden):
            self.site.unroll("it makes a call that a nested plan cannot hold")
        probe = Probe(graph, metas, [x.requires_grad for x in operands])
        if not probe.is_self_contained:
            self.site.unroll("it calls a custom operator, or uses a subclass or a tensor's storage")
        op.draws = bool(probe.draws)
        return cast("Sequence[StandIn]", self._call(op, self.index.first, count, operands, size_arguments(self.t)))

    def _freeze(self, appended: Sequence[StandIn]) -> None:
        """A stack is a copy, which would miss a later write to what the list holds in eager."""
        listed = {x._memory for x in appended}
        self.site.freeze(listed - self.made)
        carried = [*self.placeholders.values(), *self.following.values()]
        if any(x._memory in listed for x in carried):
            self.site.freeze(x._memory for x in (*carried, *self.initial.values(), *self.results.values()))

    def _is_apart(self, value: StandIn) -> bool:
        """Whether the last trip's value is as a new, dense tensor: nothing else that is carried shares its memory."""
        others = {x._memory for x in self.following.values() if x is not value}
        if value._memory in others or not layouts.is_dense(value._meta.shape, value._meta.strides):
            return False
        if value._node not in self.initial:
            return value._memory in self.made
        earlier = self.following[value._node]  # which the trip before has made, unless it only handed it on too
        return earlier._node not in self.initial and self._is_apart(earlier)

    def result_for(self, placeholder: StandIn, is_used: bool) -> StandIn:
        value = self.following[_node(placeholder)]
        if value is placeholder:
            return self.initial[_node(placeholder)]
        if value._node not in self.site.hidden:
            return value
        if is_used and not self._is_apart(value):
            self.site.unroll("it leaves a view behind")
        return self.results[id(value)]

    def last_of(self, value: StandIn, rows: StandIn) -> StandIn:
        """The last tensor in a list, after the loop."""
        if not self._is_apart(value) or not (id(value) in self.results or value.is_contiguous()):
            self.site.unroll("it leaves a view behind")
        if id(value) in self.results:
            return self.results[id(value)]
        with Modes.restored():
            torch.set_grad_enabled(True)
            last = self._call(torch.clone, self._call(torch.select, rows, 0, -1))
        self.site.freeze([last._memory])
        self.site.feeding |= {_node(last)} if last.requires_grad else set()
        return last
