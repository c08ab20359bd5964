"""Lowers primitives to loop nests, and decides which tensors are stored and which are computed where they are used."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves, map_nodes
from pycompile.graph.ir import Meta, is_sequence
from pycompile.graph.operators import Kind, Operator
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind, Index
from pycompile.inductor.ir.expressions import Load, Op
from pycompile.inductor.ir.lazy import LOAD_COST, Lazy, Program, natural_order
from pycompile.inductor.ir.loops import Call, Strided
from pycompile.inductor.ir.simplify import MAX_INDEX_WEIGHT
from pycompile.inductor.ir.usage import Usage
from pycompile.inductor.target import Rule, Target, Targets
from pycompile.prims import ops
from pycompile.prims.core import ELEMENTS, Prim
from pycompile.prims.registry import tensors_in
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size

REMAPPINGS = (ops.reshape, ops.pad, ops.take)
FEW_REMAPPINGS = 3  # which cannot make an index heavy

AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[object, Rule] = {}


def lowers(*prims: Operator | Kind) -> Callable[[AnyRule], AnyRule]:
    """Registers a rule that all targets share, for primitives or for a whole kind of them."""

    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(prims, rule))
        return rule

    return register


class Settings(NamedTuple):
    """How to lower a graph."""

    targets: Targets
    # Picks one of the named ways to compute a product. They come in the order that a rule of thumb gives them.
    choose: Callable[[Lowering, Node, Sequence[str]], str] = lambda lowering, node, names: names[0]
    frozen: Sequence[int] = ()  # the inputs that never change


class Lowered(NamedTuple):
    """The result of lowering. An output that is not pinned has the layout that suits it."""

    program: Program
    left_to_aten: set[Node]  # primitives for which their target has no kernel


def lower(graph: Graph, settings: Settings) -> Lowered:
    """The pass: runs the rule of each node in turn."""
    ctx = Lowering(graph, settings)
    program = ctx.program
    for node in graph.nodes:
        ctx.values[node] = ctx.lower(node)
    program.outputs = [ctx.output(x) if isinstance(x, Node) else _as_scalar(x) for x in graph.outputs]
    return Lowered(program, ctx.left_to_aten)


def _as_size(value: object) -> Size:
    assert isinstance(value, (int, Expr)), f"expected a tensor or a size, not {value}"
    return value


def _as_scalar(output: object) -> Size | None:
    return None if output is None else _as_size(output)


def _as_lazy(value: object) -> Lazy:
    assert isinstance(value, Lazy), f"expected a tensor, not {value}"
    return value


def _attention_scores(graph: Graph) -> set[Node]:
    """The nodes that make up the scores of flex attention, which its template computes tile by tile."""
    scores: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target is ops.flex_attention:
            scores.add(node.operand(0))
        elif node in scores and node.kind in (Kind.ELEMENTWISE, Kind.VIEW):
            scores.update(node.operands)
    return scores


def _written_buffers(graph: Graph, inputs: Mapping[Node, Buffer]) -> dict[Node, Buffer]:
    """For each write in place, the buffer of the input that it gives a new version of."""
    buffers: dict[Node, Buffer] = {}
    for node in graph.nodes:
        if node.target is ops.write:
            buffers[node] = buffers.get(node.operand(0)) or inputs[node.operand(0)]
    return buffers


class Lowering:
    """The context of the rules: the program so far, the value of each node, and what is known about the graph."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.settings = settings
        self.usage = Usage(graph)
        self.positions = {node: position for position, node in enumerate((*graph.inputs, *graph.nodes))}
        self.scores = _attention_scores(graph)
        self.wanted = layout.wanted_orders(
            graph, self.usage.users, lambda node: self.target_for(node.tensor).prefers_channels_last(node)
        )
        self.frozen = {graph.inputs[position] for position in settings.frozen}  # and what is computed from them alone
        self.left_to_aten: set[Node] = set()
        self.epilogues: set[Node] = set()  # the tensors that the kernel of some product is to store
        self.holds_bytes = any(
            x.dtype in (torch.int8, torch.uint8) for x in tensors_in([x.meta for x in self.positions])
        )
        self.copies: dict[Hashable, Strided] = {}  # of quantized operands, which several products may read
        self.reaches: dict[Hashable, tuple[Lazy, Lazy]] = {}  # the keys that attention's masks show, which layers share

        buffers = {x: Buffer(x.meta, BufferKind.INPUT) for x in graph.inputs if isinstance(x.meta, TensorMeta)}
        self.written_in_place = _written_buffers(graph, buffers)
        self.changing = set(self.written_in_place.values())
        self.program = Program()
        self.program.inputs = [buffers.get(node) or _as_size(node.meta) for node in graph.inputs]
        # A `Lazy` for a tensor, a sequence for several results, and a size as itself.
        self.values: dict[Node, object] = dict(zip(graph.inputs, map(self.wrap, self.program.inputs), strict=True))

    @staticmethod
    def wrap(value: object) -> object:
        return Lazy.of(value) if isinstance(value, Buffer) else value

    def tensor(self, node: Node) -> Lazy:
        """The lowered value of a node that gives one tensor."""
        return _as_lazy(self.values[node])

    def target_for(self, meta: TensorMeta) -> Target:
        return self.settings.targets[meta.device]

    def rule_for(self, node: Node) -> Rule | None:
        """The rule of the target for its first tensor operand, or else the shared one."""
        device = next((x.meta.device for x in node.operands if isinstance(x.meta, TensorMeta)), None)
        rules = self.settings.targets[device].rules if device else {}
        return rules.get(node.target) or RULES.get(node.target) or rules.get(node.kind) or RULES.get(node.kind)

    def lower(self, node: Node) -> object:
        args, kwargs = map_nodes(self.values.__getitem__, (node.args, node.kwargs))
        assert node.target is not None
        if node.target is operator.getitem:
            results, index = args
            assert is_sequence(results) and isinstance(index, int)
            return results[index]
        rule = self.rule_for(node)
        if not isinstance(node.target, Prim):
            return rule(self, node, *args, **kwargs) if rule else self.call(node.target, args, kwargs, node.meta)
        if self.frozen and node.operands and self.frozen.issuperset(node.operands):
            self.frozen.add(node)
        assert rule, f"{node.target} has no lowering"
        value = rule(self, node, *args)
        if node.target.kind not in (Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.REDUCTION, Kind.VIEW):
            return value
        assert isinstance(value, Lazy)
        if node.origin and not _is_view(node):
            value.origins[node.origin] = None
        if node.target in REMAPPINGS:
            value.remappings += 1
        if node in self.scores:
            return value
        storage = self.target_for(value.meta).storage
        if storage.is_too_long(node, value) or _has_heavy_index(node, value):
            view = self.strided(self.program.realize(value, self.wanted.get(node)))
            return Pinned(view).unpinned()
        if storage.is_shared(self.usage, node, value) or self.is_running_total(node):
            return self.program.realize(value, self.wanted.get(node))
        return value

    def is_running_total(self, node: Node) -> bool:
        """Whether the node is a partial sum of products. Unless it is stored, all the terms stay in memory."""
        if node.target is not ops.add or all(user.target is not ops.add for user in self.usage.users[node]):
            return False
        kinds = set()
        for term in node.operands:
            while term.target in (ops.permute, ops.reshape, ops.convert):
                term = term.operand(0)
            kinds.add(term.kind)
        return Kind.PRODUCT in kinds and not kinds & {Kind.VIEW, Kind.SOURCE}

    def for_rereading(self, node: Node, position: int = 0, readings: float = math.inf) -> Lazy:
        """An operand whose elements will each be read so many times, stored first if it is costly to recompute."""
        operand = node.operand(position)
        if self.target_for(operand.tensor).storage.is_hoisted(self.tensor(operand), readings):
            self.values[operand] = self.program.realize(self.tensor(operand), self.wanted.get(operand))
        return self.tensor(operand)

    def strided(self, value: Lazy, strides: Sequence[Size] | None = None) -> Strided:
        """The tensor in memory: with these strides, or their dense counterpart if that takes a copy."""
        if isinstance(value, Pinned):
            return value.view
        shape = value.meta.shape
        view = value.in_memory()
        if strides is None:
            return view or self.strided(value, layouts.dense(shape, natural_order(value)))
        for candidate in (tuple(strides), dense := layout.dense_counterpart(shape, strides)):
            if view and layout.agree(shape, view.meta.strides, candidate):
                return Strided(view.buffer, view.meta._replace(strides=candidate))
        return self.copy(value, dense)

    def in_order(self, value: Lazy, order: Sequence[int]) -> Strided:
        """The tensor in memory, dense and with its dimensions in this order."""
        return self.strided(value.unpinned(), layouts.dense(value.meta.shape, order))

    def with_unit_stride(self, value: Lazy, dims: Sequence[int], order: Sequence[int]) -> Strided:
        """The tensor where it lies if it is contiguous along one of `dims`, and otherwise a copy in this order."""
        shape = value.meta.shape
        view = value.in_memory()
        if view and any(view.meta.strides[dim] == 1 or shape[dim] == 1 for dim in dims):
            return view
        return self.in_order(value, order)

    def copy(self, value: Lazy, strides: Sequence[Size]) -> Strided:
        if value.meta.dtype in ELEMENTS or 0 in value.meta.shape:
            buffer = self.program.store(value, strides)
            return Strided(buffer, buffer.meta)
        meta = value.meta._replace(strides=tuple(strides))  # kernels cannot even move this dtype
        return self.strided(self.call_for_tensor(ops.copy_with_strides, (value, meta.strides), meta))

    def call_for_tensor(self, function: Callable[..., object], args: Sequence[object], meta: TensorMeta) -> Lazy:
        """Adds a call of a function that gives one new tensor, and keeps none of its operands."""
        return _as_lazy(self.call(function, args, {}, meta, may_keep=False))

    def call(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        meta: Meta,
        may_keep: bool | None = None,
        writes: Sequence[Buffer] = (),
    ) -> object:
        """Adds a call outside generated code, and gives its lowered results.

        `may_keep` says that the callee may hold on to an operand's memory, which then cannot be the arena's.
        """
        schema = getattr(function, "_schema", None)
        gives_view = schema is not None and any(result.alias_info for result in schema.returns)
        if may_keep is None:
            may_keep = not schema or not schema.name.startswith("aten::") or gives_view
        operands: list[Buffer] = []

        def operand(value: object) -> object:
            if not isinstance(value, Lazy):
                return value
            view = self.strided(value)
            if gives_view and view.buffer in self.changing:  # a later write would reach the result unnoticed
                view = self.copy(value, layout.dense_counterpart(view.meta.shape, view.meta.strides))
            if may_keep and view.buffer.kind is BufferKind.TEMPORARY:
                view.buffer.kind = BufferKind.FRESH
            operands.append(view.buffer)
            return Operand(view)

        args, kwargs = map_leaves(operand, (tuple(args), kwargs))
        results = map_leaves(
            lambda x: Buffer(x._replace(offset=0), BufferKind.RESULT) if isinstance(x, TensorMeta) else x, meta
        )
        outputs = tuple(buffer for buffer in leaves(results) if isinstance(buffer, Buffer))
        if may_keep:
            self.program.shared.update(operands, outputs)
        self.program.steps.append(Call(function, args, kwargs, results, tuple(operands), (*outputs, *writes), may_keep))
        return map_leaves(self.wrap, results)

    def output(self, node: Node) -> Strided | Size | None:
        value = self.values[node]
        if not isinstance(value, Lazy):
            return _as_scalar(value)
        if buffer := self.written_in_place.get(node):
            return Strided(buffer, buffer.meta)
        view = self.strided(value)
        if view.buffer in self.changing:
            view = self.copy(value, layout.dense_counterpart(view.meta.shape, view.meta.strides))
        if view.buffer.kind is BufferKind.TEMPORARY:
            view.buffer.kind = BufferKind.FRESH
        return view


class Operand:
    """A tensor among the arguments of a `Call`. Unlike a bare `Strided`, it is not taken for a tuple."""

    def __init__(self, view: Strided) -> None:
        self.view = view


class Pinned(Lazy):
    """A tensor in memory with exactly the strides that were asked for, also along dimensions of size 1."""

    def __init__(self, view: Strided) -> None:
        buffer, meta = view

        def load(index: Index) -> Op:
            address = meta.offset + expr.total(i * step for i, step in zip(index, meta.strides, strict=True))
            return Load(meta.dtype, buffer, expr.recombine(address))

        super().__init__(meta, load, cost=LOAD_COST)
        self.view = self.shown = view


def _has_heavy_index(node: Node, value: Lazy) -> bool:
    """Whether a chain of views must end here, for compile time to stay linear in its length."""
    may_be_heavy = node.target in REMAPPINGS and value.remappings > FEW_REMAPPINGS and 0 not in value.meta.shape
    return may_be_heavy and value.any_element().weight > MAX_INDEX_WEIGHT


def _is_view(node: Node) -> bool:
    return node.kind is Kind.VIEW
