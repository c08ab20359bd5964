"""Lowers the launch of a user's Triton kernel. It writes where the old values lie, if nothing else needs them."""

from __future__ import annotations

from collections.abc import Sequence

from pycompile.graph import Node, TensorMeta
from pycompile.graph.operators import Kind
from pycompile.graph.triton_launch import FunctionalLaunch, Placement
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.expressions import loads_in
from pycompile.inductor.ir.lazy import Lazy
from pycompile.inductor.ir.loops import Call, Strided
from pycompile.inductor.lowering.context import Lowering, Operand, Pinned, lowers
from pycompile.prims import ops


def _reads(value: object, buffer: Buffer) -> bool:
    if not isinstance(value, Lazy) or 0 in value.meta.shape:
        return False
    return any(load.buffer is buffer for load in loads_in([value.any_element()]))


def _is_last_reader(ctx: Lowering, operand: Node, buffer: Buffer) -> bool:
    """Whether the values that lead from the buffer to the operand serve nothing else."""
    pending = [operand]
    while pending:
        node = pending.pop()
        if len(ctx.usage.users[node]) > 1 or node in ctx.usage.outputs:
            return False
        pending += [x for x in set(node.operands) if _reads(ctx.values.get(x), buffer)]
    return True


def _as_it_lies(value: Lazy, meta: TensorMeta) -> Strided | None:
    """The tensor in memory, if it is there with these strides."""
    view = value.in_memory()
    if view is None or not layout.agree(meta.shape, view.meta.strides, meta.strides):
        return None
    return Strided(view.buffer, meta._replace(offset=view.meta.offset))


def _stored(ctx: Lowering, value: Lazy, meta: TensorMeta) -> Strided:
    """A copy with exactly these strides. Along a stride of 0 there is one element to store."""
    shape = tuple(1 if step == 0 and size != 0 else size for size, step in zip(meta.shape, meta.strides, strict=True))
    distinct = Lazy(meta.like(shape), value.at, [value]) if shape != meta.shape else value
    return Strided(ctx.copy(distinct, meta.strides).buffer, meta)


def _may_overwrite(ctx: Lowering, launch: FunctionalLaunch, number: int, operand: Node, view: Strided) -> bool:
    buffer = view.buffer
    if buffer.kind is BufferKind.INPUT:
        return number in launch.in_place and _is_last_reader(ctx, operand, buffer)
    is_whole = view.meta.offset == 0 and view.meta.numel == buffer.meta.numel
    is_ours = buffer.kind is not BufferKind.CONSTANT and buffer not in ctx.program.shared
    return is_whole and is_ours and _is_last_reader(ctx, operand, buffer)


@lowers(Kind.LAUNCH)
def launch(
    ctx: Lowering,
    node: Node,
    memories: Sequence[Lazy | None],
    layouts: Sequence[Placement],
    views: Sequence[Placement],
    handle: object,
    grids: object,
    *arguments: object,
) -> list[Lazy]:
    call = node.target
    operands = node.args[0]
    assert isinstance(call, FunctionalLaunch) and isinstance(operands, list)
    bases: dict[int, Strided] = {}
    for number in sorted(range(len(memories)), key=call.written.__contains__):
        shape, strides, _ = layouts[number]
        meta = TensorMeta(tuple(shape), call.dtypes[number], call.launch.device, tuple(strides))
        operand = operands[number]
        if not isinstance(operand, Node):
            bases[number] = Strided(Buffer(meta), meta)
            continue
        assert operand.target is ops.require_strides
        value = ctx.tensor(operand)
        view = _as_it_lies(value, meta)
        if view and number in call.written:
            is_taken = any(base.buffer is view.buffer for base in bases.values())
            view = None if is_taken or not _may_overwrite(ctx, call, number, operand, view) else view
            value = ctx.tensor(operand.operand(0))  # so that nothing is stored only to be copied
        bases[number] = view or _stored(ctx, value, meta)

    values = list(arguments)
    for (position, number), (shape, strides, offset) in zip(call.pointers, views, strict=True):
        buffer, base = bases[number]
        meta = base._replace(shape=tuple(shape), strides=tuple(strides), offset=base.offset + offset)
        values[position] = Operand(Strided(buffer, meta))
    read = tuple(view.buffer for number, view in bases.items() if operands[number] is not None)
    written = tuple(bases[number].buffer for number in call.written)
    ctx.program.steps.append(Call(call.launch, (handle, grids, *values), {}, None, read, written))
    # The new value of an input is an output, even where it had to go into a copy.
    ctx.program.shared.update(bases[number].buffer for number in call.in_place)
    return [Pinned(bases[number]) for number in call.written]
