"""Lowers the primitives that store at computed positions: `put` into a copy, and `write` into an input itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from pycompile.graph import Node, map_nodes
from pycompile.inductor.ir import simplify
from pycompile.inductor.ir.buffers import Buffer, BufferKind, Index
from pycompile.inductor.ir.expressions import Load, Op, loads_in, lookups_in
from pycompile.inductor.ir.lazy import Lazy, UndoRecord, natural_order
from pycompile.inductor.ir.loops import Kernel, Nest, Store, Strided, extent, new_axes, points, stride_along
from pycompile.inductor.lowering.context import Lowering, Pinned, lowers
from pycompile.inductor.lowering.rules import picked, require_strides
from pycompile.prims import ops
from pycompile.prims.arguments import sizes_at
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, Symbol
from pycompile.symbolic.scope import depends_on_data

Picks = Sequence[Lazy | int]


class Scatter(NamedTuple):
    """The loops over the values of a scatter, and where each value goes."""

    loops: list[Symbol]
    apart: list[Symbol]  # those that are also axes of the target, so that no two of their steps meet at an element
    address: Size

    def kernel(self, store: Store, values: Lazy) -> Kernel:
        """The kernel that runs the store over these loops. Threads and lanes divide only those that are apart."""
        last = len(self.loops) - 1
        is_last_apart = bool(self.apart) and self.apart[-1] == self.loops[last]
        in_lanes = is_last_apart and all(stride_along(x, self.loops[last]) == 1 for x in (self.address, store.address))
        nest = Nest(tuple(self.loops), 0, (store,), last if in_lanes else None, tuple(values.origins))
        return Kernel(None, (nest,), self.apart[0] if self.apart else None)


def _loops_apart(loops: Sequence[Symbol], index: Index, picks: Picks) -> list[Symbol]:
    return [loop for loop in loops if loop.expr in [index[pick] for pick in picks if isinstance(pick, int)]]


@lowers(ops.put)
def put(ctx: Lowering, node: Node, x: Lazy, picks: Picks, values: Lazy, accumulate: bool) -> Lazy:
    """Stores a copy of the operand, and scatters into it."""
    loops, index = new_axes(values.meta.shape, "j")
    order = ctx.wanted.get(node)
    fastest = [axis for axis in natural_order(values) if index[axis] != 0][-1:]
    position = picked(picks, index, x.meta.shape)
    along = {x for axis in fastest for x in expr.symbols(index[axis])}
    moved = [pick for pick, at in zip(picks, position, strict=True) if along & expr.symbols(at)]
    if fastest and moved == fastest:  # it moves along one axis of the target alone, and so can run in lanes
        loops.sort(key=lambda loop: loop.expr == index[fastest[0]])
        order = order or sorted(range(x.meta.ndim), key=lambda dim: picks[dim] == fastest[0])
    buffer = ctx.program.store(x, layouts.dense(x.meta.shape, order))
    scatter = Scatter(loops, _loops_apart(loops, index, picks), buffer.address(position))
    store = Store(buffer, scatter.address, values.at(index), accumulates=accumulate)
    ctx.program.steps.append(scatter.kernel(store, values))
    return Lazy.of(buffer)


@lowers(ops.write)
def write(
    ctx: Lowering,
    node: Node,
    x: Lazy,
    shape: Index,
    strides: Index,
    offset: Size,
    picks: Picks,
    values: Lazy,
    accumulate: bool,
) -> Lazy:
    """Stores into the buffer of an input, which holds all its versions in turn."""
    buffer = ctx.written_in_place[node]
    _settle_old_values(ctx, node, buffer)
    ctx.copies.clear()
    picks = cast(Picks, map_nodes(ctx.tensor, node.args[4]))  # settling may have replaced them
    values = ctx.tensor(node.operand(5))
    if 0 in values.meta.shape:
        return Lazy.of(buffer)

    loops, index = new_axes(values.meta.shape, "j")
    position = picked(picks, index, shape)
    address = expr.recombine(offset + expr.total(i * step for i, step in zip(position, strides, strict=True)))
    steps = {index[pick]: step for pick, step in zip(picks, strides, strict=True) if isinstance(pick, int)}
    loops.sort(key=lambda loop: -expr.hint(steps[loop.expr]) if loop.expr in steps else -torch.inf)
    scatter = Scatter(loops, _loops_apart(loops, index, picks), address)
    _log_old_values(ctx, buffer, scatter, values)

    if accumulate and not ctx.target_for(x.meta).accumulates(x.meta.dtype):
        view = Pinned(Strided(buffer, buffer.meta._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)))
        ctx.call(ops.put_in_place, (view, picks, values, True), {}, None, may_keep=False, writes=[buffer])
    else:
        store = Store(buffer, address, values.at(index), accumulates=accumulate)
        ctx.program.steps.append(scatter.kernel(store, values))
    return Lazy.of(buffer)


def _settle_old_values(ctx: Lowering, write: Node, buffer: Buffer) -> None:
    """Stores whatever is yet to be computed from the version that `write` replaces, and is needed from here on."""
    now = ctx.positions[write]
    old = write.operand(0)
    found = {old}
    pending = [old]
    while pending:
        for user in ctx.usage.users[pending.pop()]:
            if ctx.positions[user] < now and user not in found:
                found.add(user)
                pending.append(user)
    for node in sorted(found, key=ctx.positions.__getitem__):
        value = ctx.values.get(node)
        if not isinstance(value, Lazy):
            continue
        is_operand = node in write.operands[1:]
        if not (
            is_operand or node in ctx.usage.outputs or any(ctx.positions[user] > now for user in ctx.usage.users[node])
        ):
            del ctx.values[node]  # so that no rule can reach for a stale value
        elif _reads(value, buffer):
            stored = _stored_copy(ctx, value)
            if node.target is ops.require_strides:
                stored = require_strides(ctx, node, stored, sizes_at(node, 1))
            ctx.values[node] = stored


def _reads(value: Lazy, buffer: Buffer) -> bool:
    if 0 in value.meta.shape:
        return False
    return any(load.buffer is buffer for load in loads_in([value.any_element()]))


def _stored_copy(ctx: Lowering, value: Lazy) -> Lazy:
    """A copy of the tensor in memory. Along a dimension where it only repeats itself, one element is stored."""
    index = new_axes(value.meta.shape, "i")[1]
    symbols = value.at(index).symbols
    varies = [not symbols.isdisjoint(expr.symbols(i)) for i in index]
    shape = [size if is_kept else 1 for size, is_kept in zip(value.meta.shape, varies, strict=True)]
    distinct = Lazy(value.meta.like(shape), value.at, [value])
    stored = Lazy.of(ctx.program.store(distinct, layouts.dense(shape, natural_order(distinct))))

    def element(index: Index) -> Op:
        return stored.at([i if is_kept else 0 for i, is_kept in zip(index, varies, strict=True)])

    return Lazy(value.meta, element, [stored])


def _fixed_stride(address: Size, loop: Symbol) -> Size | None:
    """How far a step of the loop moves the address, if the graph's size inputs alone decide that."""
    step = stride_along(address, loop)
    if step is None or lookups_in(step) or depends_on_data(step):
        return None
    return None if any(symbol.limit is not None for symbol in expr.symbols(step)) else step


def _log_old_values(ctx: Lowering, buffer: Buffer, scatter: Scatter, values: Lazy) -> None:
    """Saves what the scatter will overwrite, and then where: the starts also tell a rollback that it is saved."""
    steps = {loop: step for loop in scatter.loops if (step := _fixed_stride(scatter.address, loop)) is not None}
    blocks = [loop for loop in scatter.loops if loop not in steps]
    dimensions = [*blocks, *steps]
    order = [dimensions.index(loop) for loop in scatter.loops]
    old_values = Buffer(buffer.meta.like(map(extent, dimensions), order=order), BufferKind.INPUT)
    old = Load.of(buffer, scatter.address)
    store = Store(old_values, old_values.address([loop.expr for loop in dimensions]), old)
    ctx.program.steps.append(scatter.kernel(store, values))

    starts, first = ctx.program.undo_log.reserve_starts(buffer.meta.device, points(blocks))
    place = first + expr.total(loop.expr * points(blocks[at + 1 :]) for at, loop in enumerate(blocks))
    start = simplify.index(expr.substitute(scatter.address, dict.fromkeys(steps, 0)))
    ctx.program.steps.append(Scatter(blocks, blocks, place).kernel(Store(starts, place, start), values))
    ctx.program.undo_log.records.append(UndoRecord(buffer, old_values, starts, first, tuple(steps.values())))
