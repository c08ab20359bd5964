"""Lowers primitives to loop nests, and decides which tensors are stored and which are computed where they are used."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.graph import Graph, Node, TensorMeta, leaves, map_leaves, map_nodes
from pycompile.inductor import layout, scalars
from pycompile.inductor.lazy import LOAD_COST, Lazy, Program, natural_order
from pycompile.inductor.loops import (
    Buffer,
    Call,
    Index,
    Kernel,
    Nest,
    Op,
    Store,
    Strided,
    digits,
    new_axes,
    stride_along,
)
from pycompile.prims import ops
from pycompile.prims.core import DTYPES, Prim
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size

# Costs are in simple vector instructions.
CHEAP = "add sub mul neg abs maximum minimum eq ne lt le where convert checked copysign floor ceil trunc round".split()
COSTS = dict.fromkeys(CHEAP, 1) | {"div": 4, "sqrt": 4}
FUNCTION_COST = 15
WORTH_SHARING = 5  # a tensor that costs this much is stored, if it has several users
WORTH_HOISTING = LOAD_COST + 2  # or this much, if each of its elements is read many times
LONGEST_RECIPE = 120
LARGEST_UNROLLED = 9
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
        if node.target.kind in ("elementwise", "movement", "reduction"):
            if node.origin:
                value.origins[node.origin] = None
            is_shared = self.uses[node] > 1 and (value.cost >= WORTH_SHARING or self.ends_up_stored(node))
            is_long = self.is_running_total(node) or value.length > LONGEST_RECIPE
            if (is_shared or is_long) and node not in self.scores:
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
        if self.values[operand].cost >= WORTH_HOISTING:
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
        self.program.steps.append(Call(function, args, kwargs, results, tuple(operands), outputs))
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


def _is_view(node: Node) -> bool:
    return isinstance(node.target, Prim) and node.target.kind == "view"


@lowers("elementwise")
def elementwise(self: Lowering, node: Node, *args: Any) -> Lazy:
    name, dtype, parts = node.target.name, node.meta.dtype, [arg for arg in args if isinstance(arg, Lazy)]

    def element(index: Index) -> Op:
        return scalars.apply(name, dtype, *[arg.at(index) if isinstance(arg, Lazy) else arg for arg in args])

    cost = 1 if name.startswith("bitwise") else COSTS.get(name, FUNCTION_COST)
    return Lazy(node.meta, element, list(dict.fromkeys(parts)), cost)


@lowers(ops.full)
def full(self: Lowering, node: Node, shape: Any, value: Any, dtype: torch.dtype, device: Any) -> Lazy:
    element = scalars.constant(value, dtype)
    return Lazy(node.meta, lambda index: element)


@lowers(ops.iota)
def iota(self: Lowering, node: Node, length: Size, dtype: torch.dtype, device: Any) -> Lazy:
    return Lazy(node.meta, lambda index: scalars.index(index[0], dtype))


@lowers(ops.constant)
def constant(self: Lowering, node: Node, tensor: torch.Tensor) -> Lazy:
    return Lazy.of(Buffer(node.meta, "constant", tensor))


@lowers(ops.seed)
def seed(self: Lowering, node: Node, device: torch.device) -> Any:
    return self.call(ops.seed.meaning, (device,), {}, node.meta, may_keep=False)


def viewed(x: Lazy, prim: Prim, *args: Any) -> Lazy:
    assert prim.index_map
    shape, source = prim.index_map(x.meta.shape, *args)
    return Lazy(x.meta.like(shape), lambda index: x.at(source(index)), [x])


def converted(x: Lazy, dtype: torch.dtype) -> Lazy:
    return Lazy(x.meta._replace(dtype=dtype), lambda index: scalars.apply("convert", dtype, x.at(index)), [x])


@lowers("view")
def view(self: Lowering, node: Node, x: Lazy, *args: Any) -> Lazy:
    repeats = 0 not in node.meta.shape and expr.hint(node.meta.numel) >= 2 * expr.hint(x.meta.numel)
    x = self.for_rereading(node) if repeats else x
    result = viewed(x, node.target, *args)
    if repeats and node.target is ops.expand:
        result.cost = 0  # it stays in a register or in the cache
    return result


def reshaped(x: Lazy, shape: Sequence[Size]) -> Lazy:
    groups = _matching_groups(x.meta.shape, shape)

    def source(index: Index) -> Index:
        result: list[Size] = []
        for old, new in groups:
            flat = expr.total(i * step for i, step in zip(index[new], layouts.dense(shape[new]), strict=True))
            result += digits(expr.recombine(flat), x.meta.shape[old])
        return result

    return Lazy(x.meta.like(shape), lambda index: x.at(source(index)), [x])


lowers(ops.reshape)(lambda self, node, x, shape: reshaped(x, shape))


def _matching_groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Cuts both shapes wherever the dimensions before the cut hold equally many elements."""
    cuts = {expr.product(new[:stop]): stop for stop in range(1, len(new))}
    stops = [(stop, cuts.pop(size)) for stop in range(1, len(old)) if (size := expr.product(old[:stop])) in cuts]
    edges = [(0, 0), *stops, (len(old), len(new))]
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in itertools.pairwise(edges)]


@lowers(ops.pin)
def pin(self: Lowering, node: Node, x: Lazy, strides: Sequence[Size]) -> Lazy:
    plain = Lazy(x.meta, x.at, [x])
    repeated = [dim for dim, step in enumerate(strides) if step == 0 and x.meta.shape[dim] != 1]
    if not repeated or 0 in x.meta.shape or plain.in_memory():
        return Pinned(self.strided(plain, strides))
    # Eager's tensor is an expanded one, so one copy of its values will do.
    shape = tuple(1 if dim in repeated else size for dim, size in enumerate(x.meta.shape))
    buffer, meta = self.strided(Lazy(x.meta.like(shape), x.at, [x]), strides)
    steps = tuple(0 if dim in repeated else step for dim, step in enumerate(meta.strides))
    return Pinned(Strided(buffer, meta._replace(shape=x.meta.shape, strides=steps)))


@lowers(ops.fresh)
def fresh(self: Lowering, node: Node, x: Lazy) -> Lazy:
    buffer, meta = self.strided(x)
    is_whole = meta.offset == 0 and meta.numel == buffer.meta.numel
    if not is_whole or buffer.kind in ("input", "constant") or buffer in self.program.shared:
        buffer, meta = self.copy(x, layout.dense_counterpart(meta.shape, meta.strides))
    self.program.shared.add(buffer)
    return Pinned(Strided(buffer, meta))


@lowers(ops.as_strided)
def as_strided(self: Lowering, node: Node, x: Pinned, shape: Any, strides: Any, offset: Size) -> Lazy:
    return Pinned(Strided(x.view.buffer, node.meta._replace(offset=x.view.meta.offset + offset)))


@lowers(ops.cat)
def cat(self: Lowering, node: Node, pieces: Sequence[Lazy], dim: int) -> Lazy:
    largest = max(pieces, key=lambda piece: expr.hint(piece.meta.numel))
    buffer = Buffer(node.meta.like(node.meta.shape, order=self.wanted.get(node) or natural_order(largest)))
    start: Size = 0
    for piece in pieces:
        self.program.write(piece, buffer, lambda i, start=start: ops.replaced(i, dim, i[dim] + start))  # type: ignore[misc]
        start = start + piece.meta.shape[dim]
    return Lazy.of(buffer)


def padded(x: Lazy, margins: Sequence[tuple[Size, Size]], value: Any) -> Lazy:
    fill = scalars.constant(value, x.meta.dtype)

    def element(index: Index) -> Op:
        inside, nearest = scalars.constant(True, torch.bool), []
        for position, size, (before, after) in zip(index, x.meta.shape, margins, strict=True):
            position = position - before
            for margin, low, high in ((before, 0, position), (after, position, size - 1)):
                if margin != 0:
                    holds = scalars.apply("le", torch.bool, scalars.index(low), scalars.index(high))
                    inside = scalars.apply("bitwise_and", torch.bool, inside, holds)
            position = expr.maximum(position, 0) if before != 0 else position
            nearest.append(expr.minimum(position, size - 1) if after != 0 else position)
        return scalars.apply("where", x.meta.dtype, inside, x.at(nearest), fill)

    return Lazy(ops.pad.infer(x.meta, margins, value), element, [x], cost=1)


lowers(ops.pad)(lambda self, node, *args: padded(*args))


@lowers(ops.take)
def take(self: Lowering, node: Node, x: Lazy, shape: Any, picks: Sequence[Lazy | int]) -> Lazy:
    x = self.for_rereading(node) if expr.hint(node.meta.numel) > expr.hint(x.meta.numel) else x

    parts = [x, *[pick for pick in picks if isinstance(pick, Lazy)]]
    return Lazy(node.meta, lambda index: x.at(_picked(picks, index, x.meta.shape)), parts)


def _picked(picks: Sequence[Lazy | int], index: Index, shape: Sequence[Size]) -> Index:
    return [
        index[pick] if isinstance(pick, int) else scalars.as_position(pick.at(index), size)
        for pick, size in zip(picks, shape, strict=True)
    ]


@lowers(ops.put)
def put(self: Lowering, node: Node, x: Lazy, picks: Sequence[Lazy | int], values: Lazy, accumulate: bool) -> Lazy:
    """Threads and lanes divide only an axis that is also one of the target's, so no two can meet at an element."""
    if accumulate and x.meta.dtype.itemsize < 4 and self.target.uses_triton(x.meta.device):  # for want of atomics
        wide = torch.float32 if x.meta.dtype.is_floating_point else torch.int32
        return converted(put(self, node, converted(x, wide), picks, converted(values, wide), True), x.meta.dtype)
    (loops, index), order = new_axes(values.meta.shape, "j"), self.wanted.get(node)
    fastest = [axis for axis in natural_order(values) if index[axis] != 0][-1:]
    if fastest and fastest[0] in [pick for pick in picks if isinstance(pick, int)]:  # it can run in lanes
        loops.sort(key=lambda loop: loop.expr == index[fastest[0]])
        order = order or sorted(range(x.meta.ndim), key=lambda dim: picks[dim] == fastest[0])
    buffer = self.program.store(x, layouts.dense(x.meta.shape, order))
    address = buffer.address(_picked(picks, index, x.meta.shape))
    apart = [loop for loop in loops if loop.expr in [index[pick] for pick in picks if isinstance(pick, int)]]
    in_lanes = bool(apart) and apart[-1] is loops[-1] and stride_along(address, loops[-1]) == 1
    store = Store(buffer, address, values.at(index), accumulates=accumulate)
    nest = Nest(tuple(loops), 0, (store,), len(loops) - 1 if in_lanes else None, tuple(values.origins))
    self.program.steps.append(Kernel(None, (nest,), apart[0] if apart else None))
    return Lazy.of(buffer)


@lowers("scan")
def scan(self: Lowering, node: Node, x: Lazy, dim: int) -> Lazy:
    """Each element is combined with the result before it. As in eager, floats are accumulated in float64."""
    if self.target.uses_triton(x.meta.device):
        operand = Pinned(self.in_order(x, range(x.meta.ndim)))
        return self.call(node.target.meaning, (operand, dim), {}, node.meta, may_keep=False)
    wide = converted(x, torch.float64 if x.meta.dtype.is_floating_point else torch.int64)
    buffer = Buffer(wide.meta.like(ops.replaced(x.meta.shape, dim, x.meta.shape[dim] + 1)))  # the first is never used
    loops, index = new_axes(x.meta.shape, "j")
    dtype, before, place = wide.meta.dtype, Lazy.of(buffer).at(index), ops.replaced(index, dim, index[dim] + 1)
    is_first = scalars.apply("le", torch.bool, scalars.index(index[dim]), scalars.index(0))
    combined = scalars.apply(COMBINE[node.target.name.removeprefix("cum")], dtype, before, wide.at(index))
    store = Store(buffer, buffer.address(place), scalars.apply("where", dtype, is_first, wide.at(index), combined))
    apart = [loop for loop in loops if loop.expr != index[dim]]
    vector = len(loops) - 1 if apart and apart[-1] is loops[-1] else None
    nest = Nest(tuple(loops), 0, (store,), vector, tuple(x.origins))
    self.program.steps.append(Kernel(None, (nest,), apart[0] if apart else None))
    return converted(viewed(Lazy.of(buffer), ops.narrow, dim, 1, x.meta.shape[dim], 1), x.meta.dtype)


@lowers("reduction")
def reduction(self: Lowering, node: Node, x: Lazy, dims: Sequence[int]) -> Lazy:
    return reduce(self, node, node.target.name, x, dims)


def reduce(self: Lowering, node: Node, name: str, x: Lazy, dims: Sequence[int]) -> Lazy:
    kept, sizes = [dim for dim in range(x.meta.ndim) if dim not in dims], [x.meta.shape[dim] for dim in dims]
    meta, count = x.meta.like(x.meta.shape[dim] for dim in kept), expr.product(sizes)

    def source(index: Index, inner: Index) -> Op:
        position = dict(zip((*kept, *dims), (*index, *inner), strict=True))
        return x.at([position[dim] for dim in range(x.meta.ndim)])

    if 0 in x.meta.shape:
        return Lazy(meta, lambda index: scalars.constant(int(name == "prod"), meta.dtype))
    if isinstance(count, int) and count <= LARGEST_UNROLLED and count * x.length <= LONGEST_RECIPE:
        combine = functools.partial(scalars.apply, COMBINE[name], meta.dtype)
        inners = [digits(flat, sizes) for flat in range(count)]
        return Lazy(
            meta, lambda index: functools.reduce(combine, [source(index, i) for i in inners]), [x] * count, count
        )
    (outer, index), (inner_loops, inner) = new_axes(meta.shape, "i"), new_axes(sizes, "k")
    value = source(index, inner)
    buffer = Buffer(meta.like(meta.shape, order=self.wanted.get(node) or layout.order_of_reads(value, index)))
    store = Store(buffer, buffer.address(index), value, name if inner_loops else None)
    origins = tuple(x.origins | ({node.origin: None} if node.origin else {}))
    self.program.steps.append(Nest((*outer, *inner_loops), len(inner_loops), (store,), origins=origins))
    return Lazy.of(buffer)
