"""Lowers primitives to loop nests, and decides which tensors are stored and which are computed where they are used."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves, map_nodes
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.lazy import LOAD_COST, Lazy, Program, natural_order
from pycompile.inductor.ir.loops import Buffer, Call, Index, Op, Strided, new_axes
from pycompile.inductor.ir.simplify import MAX_INDEX_WEIGHT
from pycompile.prims import ops
from pycompile.prims.core import DTYPES, Prim
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size

# Costs are in simple vector instructions.
CHEAP = "add sub mul neg abs maximum minimum eq ne lt le where convert checked copysign floor ceil trunc round".split()
COSTS = dict.fromkeys(CHEAP, 1) | {"div": 4, "sqrt": 4}
FUNCTION_COST = 15
SHARE_THRESHOLD = 5  # a tensor that costs this much is stored, if it has several users
HOIST_THRESHOLD = LOAD_COST + 2  # or this much, if each of its elements is read many times
MAX_RECIPE_LENGTH, MAX_VIEW_RECIPE_LENGTH = (
    120,
    160,
)  # storing a view can take far more memory than storing what it shows
REMAPPINGS = (ops.reshape, ops.pad, ops.take)
FEW_REMAPPINGS = 3  # which cannot make an index heavy
COMBINE = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}

Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}


def lowers(*prims: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for primitives, for a whole kind of them, or for ATen operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(prims, rule))
        return rule

    return register


class Target(NamedTuple):
    """What lowering needs to know about the code that will be generated."""

    uses_triton: Callable[[torch.device], bool]
    # Picks one of the named ways to compute a product. They come in the order that a rule of thumb gives them.
    choose: Callable[[Lowering, Node, Sequence[str]], str] = lambda lowering, node, names: names[0]
    frozen: Sequence[int] = ()  # the inputs that never change
    tunes: bool = False


def lower(graph: Graph, target: Target) -> Program:
    """An output that is not pinned gets the layout that suits it, which is recorded in its `meta`."""
    return Lowering(graph, target).program


class Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.program, self.users, self.outputs = Program(), graph.users(), set(leaves(graph.outputs))
        self.target, self.frozen = target, {graph.inputs[position] for position in target.frozen}
        self.wanted = layout.wanted_orders(graph, self.users)
        self.values: dict[Node, Any] = {}
        self.uses: dict[Node, int] = {}
        self.scores: set[Node] = set()  # what attention's template computes, tile by tile
        for node in reversed(graph.nodes):
            if node.target is ops.attend:
                self.scores.add(node.args[0])
            elif node in self.scores and getattr(node.target, "kind", None) in ("elementwise", "view"):
                self.scores.update(node.operands)
            through = [self.uses[user] if _is_view(user) else 1 for user in self.users[node]]
            self.uses[node] = sum(through) + (node in self.outputs)
        for node in graph.inputs:
            self.program.inputs.append(Buffer(node.meta, "input") if isinstance(node.meta, TensorMeta) else node.meta)
            self.values[node] = self.wrap(self.program.inputs[-1])
        for node in graph.nodes:
            if node not in self.values:  # a rule may have covered its node's user too
                self.values[node] = self.lower(node)
        self.program.outputs = [self.output(x) if isinstance(x, Node) else x for x in graph.outputs]
        for output, position in graph.overwrites.items():
            new, old = self.program.outputs[output], self.program.inputs[position]
            if isinstance(new, Strided) and isinstance(old, Buffer) and new.meta == old.meta:
                self.program.overwrites[new.buffer] = old

    @staticmethod
    def wrap(value: Any) -> Any:
        return Lazy.of(value) if isinstance(value, Buffer) else value

    def lower(self, node: Node) -> Any:
        args, kwargs = map_nodes(self.values.__getitem__, (node.args, node.kwargs))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if not isinstance(node.target, Prim):
            rule = RULES.get(node.target)
            return rule(self, node, *args, **kwargs) if rule else self.call(node.target, args, kwargs, node.meta)
        if self.frozen and node.operands and self.frozen.issuperset(node.operands):
            self.frozen.add(node)
        value = (RULES.get(node.target) or RULES[node.target.kind])(self, node, *args)
        if node.target.kind not in ("elementwise", "movement", "reduction", "view"):
            return value
        if node.origin and not _is_view(node):
            value.origins[node.origin] = None
        value.remappings += node.target in REMAPPINGS
        if node in self.scores:
            return value
        if _is_unwieldy(node, value):
            view = self.strided(self.program.realize(value, self.wanted.get(node)))
            return Lazy(view.meta, Pinned(view).at, cost=LOAD_COST)
        if not _is_view(node):
            is_shared = self.uses[node] > 1 and (value.cost >= SHARE_THRESHOLD or self.ends_up_stored(node))
            if is_shared or self.is_running_total(node):
                return self.program.realize(value, self.wanted.get(node))
        return value

    def is_running_total(self, node: Node) -> bool:
        """A sum of products that goes on. Left for later, it would keep all its terms in memory together."""
        if node.target is not ops.add or all(user.target is not ops.add for user in self.users[node]):
            return False
        terms = list(node.args)
        for at, term in enumerate(terms):
            while term.target in (ops.permute, ops.reshape, ops.convert):
                term = terms[at] = term.args[0]
        kinds = {getattr(term.target, "kind", None) for term in terms}
        return "product" in kinds and not kinds & {"view", "source"}

    def ends_up_stored(self, node: Node) -> bool:
        users = self.users[node]
        return node in self.outputs or any(
            self.ends_up_stored(user) if _is_view(user) else getattr(user.target, "kind", "") in ("layout", "product")
            for user in users
            if user.target is not ops.expand
        )

    def for_rereading(self, node: Node, position: int = 0) -> Lazy:
        """An operand of which each element is read many times."""
        operand = node.args[position]
        if self.values[operand].cost >= HOIST_THRESHOLD:
            self.values[operand] = self.program.realize(self.values[operand], self.wanted.get(operand))
        return self.values[operand]

    def strided(self, value: Lazy | Pinned, strides: Sequence[Size] | None = None) -> Strided:
        """The tensor in memory: with these strides, or their dense counterpart if that takes a copy."""
        if isinstance(value, Pinned):
            return value.view
        shape, view = value.meta.shape, value.in_memory()
        if strides is None:
            return view or self.strided(value, layouts.dense(shape, natural_order(value)))
        for candidate in (tuple(strides), dense := layout.dense_counterpart(shape, strides)):
            if view and layout.agree(shape, view.meta.strides, candidate):
                return Strided(view.buffer, view.meta._replace(strides=candidate))
        return self.copy(value, dense)

    def in_order(self, value: Lazy, order: Sequence[int]) -> Strided:
        """The tensor in memory, dense and with its dimensions in this order."""
        return self.strided(Lazy(value.meta, value.at, [value]), layouts.dense(value.meta.shape, order))

    def with_unit_stride(self, value: Lazy, dims: Sequence[int], order: Sequence[int]) -> Strided:
        """The tensor where it lies if it is contiguous along one of `dims`, and otherwise a copy in this order."""
        view, shape = value.in_memory(), value.meta.shape
        if view and any(view.meta.strides[dim] == 1 or shape[dim] == 1 for dim in dims):
            return view
        return self.in_order(value, order)

    def copy(self, value: Lazy, strides: Sequence[Size]) -> Strided:
        if value.meta.dtype in DTYPES or 0 in value.meta.shape:
            buffer = self.program.store(value, strides)
            return Strided(buffer, buffer.meta)
        meta = value.meta._replace(strides=tuple(strides))  # kernels cannot even move this dtype
        return self.strided(self.call(ops.copy_with_strides, (value, meta.strides), {}, meta, may_keep=False))

    def call(self, function: Any, args: Any, kwargs: Any, meta: Any, may_keep: bool | None = None) -> Any:
        """`may_keep` says that the callee may hold on to an operand's memory, which then cannot be the arena's."""
        if may_keep is None:
            schema = getattr(function, "_schema", None)
            may_keep = not schema or function.namespace != "aten" or any(r.alias_info for r in schema.returns)
        operands: list[Buffer] = []

        def operand(value: Any) -> Any:
            if not isinstance(value, (Lazy, Pinned)):
                return value
            view = self.strided(value)
            if may_keep and view.buffer.kind == "temporary":
                view.buffer.kind = "fresh"
            operands.append(view.buffer)
            return Operand(view)

        args, kwargs = map_leaves(operand, (args, kwargs))
        results = map_leaves(lambda x: Buffer(x._replace(offset=0), "result") if isinstance(x, TensorMeta) else x, meta)
        outputs = tuple(buffer for buffer in leaves(results) if isinstance(buffer, Buffer))
        if may_keep:
            self.program.shared.update(operands, outputs)
        self.program.steps.append(Call(function, args, kwargs, results, tuple(operands), outputs, may_keep))
        return map_leaves(self.wrap, results)

    def output(self, node: Node) -> Strided | Size:
        value = self.values[node]
        if not isinstance(node.meta, TensorMeta):
            return value
        view = self.strided(value)
        if view.buffer.kind == "temporary":
            view.buffer.kind = "fresh"
        node.meta = view.meta
        return view


class Operand:
    """Keeps a view in one piece among nested arguments."""

    def __init__(self, view: Strided) -> None:
        self.view = view


class Pinned(Lazy):
    """A tensor in memory with exactly the strides that were asked for, also along dimensions of size 1."""

    def __init__(self, view: Strided) -> None:
        buffer, meta = view

        def load(index: Index) -> Op:
            address = meta.offset + expr.total(i * step for i, step in zip(index, meta.strides, strict=True))
            return Op("load", meta.dtype, buffer, expr.recombine(address))

        super().__init__(meta, load, cost=LOAD_COST)
        self.view = view


def _is_unwieldy(node: Node, value: Lazy) -> bool:
    """Whether a recipe must end here, for compile time to stay linear in the length of a chain."""
    if value.length > (MAX_VIEW_RECIPE_LENGTH if _is_view(node) else MAX_RECIPE_LENGTH):
        return True
    may_be_heavy = node.target in REMAPPINGS and value.remappings > FEW_REMAPPINGS and 0 not in value.meta.shape
    return may_be_heavy and value.at(new_axes(value.meta.shape, "i")[1]).weight > MAX_INDEX_WEIGHT


def _is_view(node: Node) -> bool:
    return isinstance(node.target, Prim) and node.target.kind == "view"
