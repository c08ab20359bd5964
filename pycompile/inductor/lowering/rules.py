"""The loops of each primitive, products apart."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from pycompile.graph import Node, nodes_in
from pycompile.graph.gradients import drop_gradients
from pycompile.graph.operators import Kind
from pycompile.inductor.ir import layout, simplify
from pycompile.inductor.ir.buffers import Buffer, BufferKind, Index
from pycompile.inductor.ir.expressions import Constant, IndexValue, Op, walk
from pycompile.inductor.ir.lazy import Lazy, natural_order
from pycompile.inductor.ir.loops import Nest, Store, Strided, digits, new_axes
from pycompile.inductor.ir.simplify import Scalar
from pycompile.inductor.lowering.context import Lowering, Pinned, lowers
from pycompile.prims import ops
from pycompile.prims.arguments import prim_of
from pycompile.prims.core import Prim
from pycompile.runtime.extension import _C
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size
from pycompile.symbolic.scope import current_scope

MAX_UNROLLED = 9
COMPLEX_COST = 4  # times that of the same primitive on real numbers


@lowers(Kind.ELEMENTWISE)
def elementwise(ctx: Lowering, node: Node, *args: Lazy | Size | torch.dtype) -> Lazy:
    prim = prim_of(node)
    meta = node.tensor

    def element(index: Index) -> Op:
        return simplify.apply(prim, meta.dtype, *[arg.at(index) if isinstance(arg, Lazy) else arg for arg in args])

    parts = dict.fromkeys(arg for arg in args if isinstance(arg, Lazy))
    value = Lazy(meta, element, list(parts), prim.cost * (COMPLEX_COST if meta.dtype.is_complex else 1))
    if _is_plain_index(value):  # stored, it would turn the loads that it addresses into gathers
        value.cost, value.length = 0, 1
    return value


def _is_plain_index(value: Lazy) -> bool:
    """Whether it is arithmetic on positions, which divides only by constants."""
    if value.meta.dtype not in simplify.INDEX_BITS or 0 in value.meta.shape:
        return False
    size = simplify.as_size(value.any_element())
    atoms = [x for x in expr.atoms_in(size or 0) if isinstance(x, expr.Apply)]
    return size is not None and all(x.function in ("min", "max") or isinstance(x.right, int) for x in atoms)


@lowers(ops.evaluate)
def evaluate(ctx: Lowering, node: Node, x: Lazy) -> None:
    if not isinstance(x.any_element(), (IndexValue, Constant)):  # which have passed their checks
        buffer = ctx.program.store(x, x.meta.like(x.meta.shape, order=natural_order(x)).strides)
        buffer.kind = BufferKind.FRESH  # a temporary that nothing reads would be dropped


@lowers(drop_gradients)
def drop(ctx: Lowering, node: Node, *args: Sequence[Lazy]) -> None:
    ctx.call(drop_gradients, args, {}, None, may_keep=False)


@lowers(ops.full)
def full(ctx: Lowering, node: Node, shape: Index, value: Scalar, dtype: torch.dtype, device: torch.device) -> Lazy:
    element = simplify.constant(value, dtype)
    return Lazy(node.tensor, lambda index: element)


@lowers(ops.iota)
def iota(ctx: Lowering, node: Node, length: Size, dtype: torch.dtype, device: torch.device) -> Lazy:
    return Lazy(node.tensor, lambda index: simplify.index(index[0], dtype))


@lowers(ops.constant)
def constant(ctx: Lowering, node: Node, tensor: torch.Tensor) -> Lazy:
    return Lazy.of(Buffer(node.tensor, BufferKind.CONSTANT, tensor))


@lowers(ops.seed)
def seed(ctx: Lowering, node: Node, device: torch.device) -> Lazy:
    return ctx.call_for_tensor(ops.seed.impl, (device,), node.tensor)


def viewed(x: Lazy, prim: Prim, *args: object) -> Lazy:
    assert prim.index_map
    shape, source = prim.index_map(x.meta.shape, *args)
    return Lazy(x.meta.like(shape), lambda index: x.at(source(index)), [x])


def matrix_transpose(x: Lazy) -> Lazy:
    rank = x.meta.ndim
    return viewed(x, ops.permute, (*range(rank - 2), rank - 1, rank - 2))


def applied(prim: Prim, dtype: torch.dtype, *operands: Lazy) -> Lazy:
    """An elementwise primitive that costs next to nothing, with a result of that dtype."""
    meta = operands[0].meta._replace(dtype=dtype)
    return Lazy(meta, lambda index: simplify.apply(prim, dtype, *[x.at(index) for x in operands]), operands)


def converted(x: Lazy, dtype: torch.dtype) -> Lazy:
    return applied(ops.convert, dtype, x)


def _readings(node: Node) -> float:
    """How often the node reads each element of its first operand, on average."""
    return expr.hint(node.tensor.numel) / max(expr.hint(node.operand(0).tensor.numel), 1)


@lowers(Kind.VIEW)
def view(ctx: Lowering, node: Node, x: Lazy, *args: object) -> Lazy:
    repeats = 0 not in node.tensor.shape and expr.hint(node.tensor.numel) >= 2 * expr.hint(x.meta.numel)
    x = ctx.for_rereading(node, readings=_readings(node)) if repeats else x
    result = viewed(x, prim_of(node), *args)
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


lowers(ops.reshape)(lambda ctx, node, x, shape: reshaped(x, shape))


def _matching_groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Cuts both shapes wherever the dimensions before the cut hold equally many elements."""
    cuts = {expr.product(new[:stop]): stop for stop in range(1, len(new))}
    stops = [(stop, cuts.pop(size)) for stop in range(1, len(old)) if (size := expr.product(old[:stop])) in cuts]
    edges = [(0, 0), *stops, (len(old), len(new))]
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in itertools.pairwise(edges)]


@lowers(ops.require_strides)
def require_strides(ctx: Lowering, node: Node, x: Lazy, strides: Sequence[Size]) -> Lazy:
    plain = x.unpinned()
    repeated = [dim for dim, step in enumerate(strides) if step == 0 and x.meta.shape[dim] != 1]
    if not repeated or 0 in x.meta.shape or plain.in_memory():
        return Pinned(ctx.strided(plain, strides))
    # Eager's tensor is an expanded one, so one copy of its values will do.
    shape = tuple(1 if dim in repeated else size for dim, size in enumerate(x.meta.shape))
    buffer, meta = ctx.strided(Lazy(x.meta.like(shape), x.at, [x]), strides)
    steps = tuple(0 if dim in repeated else step for dim, step in enumerate(meta.strides))
    return Pinned(Strided(buffer, meta._replace(shape=x.meta.shape, strides=steps)))


@lowers(ops.unalias)
def unalias(ctx: Lowering, node: Node, x: Lazy) -> Lazy:
    buffer, meta = ctx.strided(x)
    is_whole = meta.offset == 0 and meta.numel == buffer.meta.numel
    if not is_whole or buffer.kind in (BufferKind.INPUT, BufferKind.CONSTANT) or buffer in ctx.program.shared:
        buffer, meta = ctx.copy(x, layout.dense_counterpart(meta.shape, meta.strides))
    ctx.program.shared.add(buffer)
    return Pinned(Strided(buffer, meta))


@lowers(ops.as_strided)
def as_strided(ctx: Lowering, node: Node, x: Pinned, shape: Index, strides: Index, offset: Size) -> Lazy:
    return Pinned(Strided(x.view.buffer, node.tensor._replace(offset=x.view.meta.offset + offset)))


def _shifted(dim: int, start: Size, index: Index) -> Index:
    return ops.replaced(index, dim, index[dim] + start)


@lowers(ops.cat)
def cat(ctx: Lowering, node: Node, pieces: Sequence[Lazy], dim: int) -> Lazy:
    largest = max(pieces, key=lambda piece: expr.hint(piece.meta.numel))
    buffer = Buffer(node.tensor.like(node.tensor.shape, order=ctx.wanted.get(node) or natural_order(largest)))
    write_pieces(ctx, pieces, buffer, dim, 0)
    return Lazy.of(buffer)


@lowers(ops.append)
def append(ctx: Lowering, node: Node, pieces: Sequence[Lazy], dim: int) -> Lazy:
    """The extension gives the result its memory, with the first piece in it. Kernels write the others."""
    old = ctx.strided(pieces[0]).buffer
    shape = node.tensor.shape
    capacity = current_scope().new_data_symbol(expr.hint(shape[dim]), low=1)
    has_gaps = expr.product(shape[:dim]) != 1
    meta = node.tensor._replace(strides=layouts.dense(ops.replaced(shape, dim, capacity) if has_gaps else shape))
    ctx.call(_C.extended, (Pinned(Strided(old, old.meta)), dim, shape[dim]), {}, (meta, capacity))
    call = ctx.program.steps.pop()
    ctx.program.steps.insert(0, call)  # where it ends no parallel region
    [buffer] = call.writes()
    write_pieces(ctx, pieces[1:], buffer, dim, old.meta.shape[dim])
    return Pinned(Strided(buffer, meta))


def write_pieces(ctx: Lowering, pieces: Sequence[Lazy], buffer: Buffer, dim: int, start: Size) -> None:
    for piece in pieces:
        ctx.program.write(piece, buffer, functools.partial(_shifted, dim, start))
        start = start + piece.meta.shape[dim]


def padded(x: Lazy, margins: Sequence[tuple[Size, Size]], value: Scalar, wraps: bool = False) -> Lazy:
    """A margin reads the nearest element, and drops it. With `wraps`, those of the last dimension read around."""
    fill = simplify.constant(value, x.meta.dtype)

    def element(index: Index) -> Op:
        inside = simplify.constant(True, torch.bool)
        nearest = []
        for position, size, (before, after) in zip(index, x.meta.shape, margins, strict=True):
            position = position - before
            for margin, low, high in ((before, 0, position), (after, position, size - 1)):
                if margin != 0:
                    holds = simplify.apply(ops.le, torch.bool, simplify.index(low), simplify.index(high))
                    inside = simplify.apply(ops.bitwise_and, torch.bool, inside, holds)
            position = expr.maximum(position, 0) if before != 0 else position
            nearest.append(expr.minimum(position, size - 1) if after != 0 else position)
        if wraps:
            nearest[-1] = (index[-1] + -margins[-1][0] % x.meta.shape[-1]) % x.meta.shape[-1]
        return simplify.apply(ops.where, x.meta.dtype, inside, x.at(nearest), fill)

    return Lazy(ops.pad.infer(x.meta, margins, value), element, [x], cost=1)


lowers(ops.pad)(lambda ctx, node, *args: padded(*args))


@lowers(ops.take)
def take(ctx: Lowering, node: Node, x: Lazy, shape: Index, picks: Sequence[Lazy | int]) -> Lazy:
    result = taken(ctx.for_rereading(node, readings=_readings(node)) if _readings(node) > 1 else x, shape, picks)
    _keep_checks(ctx, node, result)
    return result


def _keep_checks(ctx: Lowering, node: Node, result: Lazy) -> None:
    """Checks the indices that no element depends on, as along a dimension of a `take`'s source that is broadcast."""
    index = new_axes(result.meta.shape, "i")[1]
    for pick in nodes_in(node.args[2]):
        check = pick
        while check.kind is Kind.VIEW:
            check = check.operand(0)
        if check.target is ops.bounds_check and ctx.tensor(pick).at(index) not in walk([result.at(index)]):
            evaluate(ctx, check, ctx.tensor(check if check in ctx.values else pick))  # a write may have dropped it


def taken(x: Lazy, shape: Index, picks: Sequence[Lazy | int]) -> Lazy:
    parts = [x, *[pick for pick in picks if isinstance(pick, Lazy)]]
    return Lazy(x.meta.like(shape), lambda index: x.at(picked(picks, index, x.meta.shape)), parts)


def picked(picks: Sequence[Lazy | int], index: Index, shape: Sequence[Size]) -> Index:
    return [
        index[pick] if isinstance(pick, int) else simplify.as_position(pick.at(index), size)
        for pick, size in zip(picks, shape, strict=True)
    ]


@lowers(Kind.REDUCTION)
def reduction(ctx: Lowering, node: Node, x: Lazy, dims: Sequence[int]) -> Lazy:
    return reduce(ctx, node, prim_of(node), x, dims)


def reduce(ctx: Lowering, node: Node, prim: Prim, x: Lazy, dims: Sequence[int]) -> Lazy:
    """A reduction of `x`, on behalf of `node`. A short one is unrolled, and so fuses like an elementwise operator."""
    if x.meta.dtype.is_complex:
        parts = [applied(part, x.meta.dtype.to_real(), x) for part in (ops.real, ops.imag)]
        return applied(ops.complex, x.meta.dtype, *[reduce(ctx, node, prim, part, dims) for part in parts])
    kept = [dim for dim in range(x.meta.ndim) if dim not in dims]
    sizes = [x.meta.shape[dim] for dim in dims]
    meta = x.meta.like(x.meta.shape[dim] for dim in kept)
    count = expr.product(sizes)

    def source(index: Index, inner: Index) -> Op:
        position = dict(zip((*kept, *dims), (*index, *inner), strict=True))
        return x.at([position[dim] for dim in range(x.meta.ndim)])

    if 0 in x.meta.shape:
        return Lazy(meta, lambda index: simplify.constant(ops.identity_of(prim, meta.dtype), meta.dtype))
    if isinstance(count, int) and count <= MAX_UNROLLED and ctx.target_for(meta).storage.unrolls(x, count):
        combine = functools.partial(simplify.apply, prim.combiner, meta.dtype)
        inners = [digits(flat, sizes) for flat in range(count)]

        def unrolled(index: Index) -> Op:
            return functools.reduce(combine, [source(index, inner) for inner in inners])

        return Lazy(meta, unrolled, parts=[x] * count, cost=count)
    outer_loops, index = new_axes(meta.shape, "i")
    inner_loops, inner = new_axes(sizes, "k")
    value = source(index, inner)
    buffer = Buffer(meta.like(meta.shape, order=ctx.wanted.get(node) or layout.order_of_reads(value, index)))
    store = Store(buffer, buffer.address(index), value, prim if inner_loops else None)
    origins = tuple(x.origins | ({node.origin: None} if node.origin else {}))
    ctx.program.steps.append(Nest((*outer_loops, *inner_loops), len(inner_loops), (store,), origins=origins))
    return Lazy.of(buffer)
