"""Blocks that a tensor decides to run or skip, and that need no graph break, like an expert's in a mixture of experts.

Such a block leaves no trace but rows that it scatters into older tensors, and it is skipped only if there are no rows.
So the graph always runs it, and checks that it had none where eager would have skipped it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import torch

from pycompile.capture.bytecode.decode import TRUTH, Program, live_slots
from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.steps import Apply, Jump, JumpIf, LeaveIfExhausted, Push, Return, Send, Unknown, Yield
from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS
from pycompile.capture.interpreter.subgraphs import ambient_state, free_nodes, is_in_reach, restrides_older
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.proxies import TruePositions
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported
from pycompile.graph import Node, TensorMeta, leaves_of, nodes_in
from pycompile.graph.gradients import gradients
from pycompile.symbolic.expr import Size, exact_quotient, product
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import StandIn

RunFrame = Callable[[Frame], object]  # interprets a frame, and gives what it returns

TESTS = (operator.truth, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
DECIDERS = frozenset({next, *TESTS})  # the functions of the steps that may decide about a block
# The methods that write nothing if their index is empty, with its place among the arguments.
SCATTERS = {"index_add_": 2, "index_copy_": 2, "scatter_add_": 2, "index_put_": 1, "__setitem__": 1}
MOVES = frozenset("__getitem__ chunk split unbind to type_as float contiguous".split())  # which compute nothing
MAX_CANDIDATES = 512  # trips of a loop over the positions where a mask is true
JOINED = object()
REMEDY = "Use torch.where, or move the branch out of the compiled code."


@handler(TruePositions.__next__)
def next_position(t: Trace, positions: object) -> None:
    raise Unsupported("a tensor whose length depends on data is iterated over, and not by a `for` statement")


def true_positions(t: Trace, tensor: StandIn) -> TruePositions | None:
    """The iterator over a tensor, if that is `mask.nonzero()` or a view of it such as `torch.where(mask)[0]`."""
    finders = (torch.nonzero, torch.Tensor.nonzero, torch.where, torch.argwhere)
    for node in reversed(t.recorder.graph.nodes):
        if node.target in finders and len(node.operands) == 1 and _gives(t, node, tensor):
            mask = t.recorder.stand_ins[node.operands[0]]
            length = mask._meta.numel
            is_whole = tensor._meta.shape[0] == tensor._meta.numel == tensor._memory.layout.numel
            is_vector = mask.ndim == 1 and isinstance(length, int) and length <= MAX_CANDIDATES and mask.is_cpu
            if is_vector and is_whole and tensor.ndim <= 2 and not (mask._memory.writes or tensor._memory.writes):
                return TruePositions(t.recorder.call(torch.ne, (mask, 0), {}), tensor.ndim == 2)
    return None


def _gives(t: Trace, node: Node, tensor: StandIn) -> bool:
    parts = [node, *[x for x in t.recorder.graph.nodes if x.target is operator.getitem and x.args[0] is node]]
    return any(part in t.recorder.stand_ins and t.recorder.stand_ins[part]._memory is tensor._memory for part in parts)


def as_condition(t: Trace, frame: Frame, function: object, operands: Sequence[object]) -> Sequence[object]:
    """The operands of a test that may skip a block, with a size that depends on data as a tensor."""
    if function not in TESTS or not any(type(x) is torch.SymInt and depends_on_data(from_torch(x)) for x in operands):
        return operands
    if not all(t.type_of(x) is int for x in operands) or not _branch_ahead(frame):
        return operands
    return [t.recorder.call(torch.scalar_tensor, (x,), {"dtype": torch.int64}) for x in operands]


def run_optional(t: Trace, frame: Frame, function: object, operands: Sequence[object], run: RunFrame) -> bool:
    """Interprets the optional blocks that a step decides about, if any. The frame then stands behind them."""
    if function is next and type(positions := operands[0]) is TruePositions:
        _run_trips(t, frame, positions, run)
        return True
    if function is not operator.truth or not isinstance(t.heap.real(operands[0]), torch.Tensor):
        return False
    condition = t.realize(operands[0])
    if type(condition) is not StandIn or known_value(condition) is not None or condition._meta.numel != 1:
        return False
    if not (found := _branch_ahead(frame)):
        return False
    start, join, truth = found
    flag = t.recorder.call(
        torch.ne if truth else torch.eq, (t.recorder.call(torch.reshape, (condition, ()), {}), 0), {}
    )
    _run_block(t, frame, flag, start, join, [], run)
    frame.index = join
    return True


def _run_trips(t: Trace, frame: Frame, positions: TruePositions, run: RunFrame) -> None:
    leave = frame.instruction.steps[-1]
    if type(leave) is not LeaveIfExhausted or not _is_block(frame.program, frame.index + 1, frame.index):
        raise Unsupported("a loop whose number of trips depends on a tensor's values", REMEDY)
    for position in range(positions.mask.shape[0]):
        item = t.recorder.call(torch.tensor, ([position] if positions.is_of_rows else position,), {})
        flag = t.recorder.call(torch.select, (positions.mask, 0, position), {})
        _run_block(t, frame, flag, frame.index + 1, frame.index, [item], run)
    frame.stack.pop()
    frame.index = leave.target


# Finding a block in the bytecode.


def _after_jumps(program: Program, index: int) -> int:
    for _ in program.instructions:  # an endless loop may consist of nothing else
        steps = program.instructions[index].steps
        if steps and not (len(steps) == 1 and type(steps[0]) is Jump):
            break
        index = steps[0].target if steps and type(steps[0]) is Jump else index + 1
    return index


def _branch_ahead(frame: Frame) -> tuple[int, int, bool] | None:
    """If the step decides whether a block runs: its start, where both ways join, and the truth that runs it."""
    program = frame.program
    ahead = (
        (at, step) for at in range(frame.index, len(program.instructions)) for step in program.instructions[at].steps
    )
    rest = itertools.islice(ahead, frame.step + 1, None)
    index, branch = next((at, step) for at, step in rest if step is not TRUTH)
    if type(branch) is not JumpIf or program.instructions[index].steps[-1] is not branch:
        return None
    taken, otherwise = (_after_jumps(program, start) for start in (branch.target, index + 1))
    ways = ((otherwise, taken, not branch.truth), (taken, otherwise, branch.truth))
    return next((way for way in ways if _is_block(program, way[0], way[1], index)), None)


def _is_block(program: Program, start: int, join: int, branch: int = -1) -> bool:
    """Whether all paths from the start come to the join, unless they raise, and some of them scatter."""
    seen = {join}
    pending = [start]
    scatters = False
    while pending:
        if (index := pending.pop()) in seen:
            continue
        if index == branch or index >= len(program.instructions):
            return False
        seen.add(index)
        steps = program.instructions[index].steps
        for step in steps:
            if isinstance(step, (Return, Yield, Send, Unknown)):
                return False
            if isinstance(step, (Jump, JumpIf, LeaveIfExhausted)):
                pending.append(step.target)
            scatters |= type(step) is Push and type(step.value) is str and step.value in SCATTERS
            scatters |= type(step) is Apply and step.function is operator.setitem
        if not any(type(step) is Jump for step in steps):
            pending.append(index + 1)
    return scatters


# Running one.


def _run_block(
    t: Trace, frame: Frame, flag: StandIn, start: int, join: int, pushed: list[object], run: RunFrame
) -> None:
    """Interprets the block in a copy of the frame, which returns at the join. `flag` says whether eager runs it."""
    recorder = t.recorder
    refusal = Unsupported("a branch on a tensor's value", REMEDY)
    is_plain = not (t.optional_blocks.is_in_block or t.heap.local_writes or recorder.transforms.are_active)
    if not (is_plain and t.scope.trusts_data) or recorder.adapter:
        raise refusal
    instructions = list(frame.program.instructions)
    instructions[join] = instructions[join]._replace(steps=(Push(JOINED), Return()))
    program = frame.program._replace(instructions=instructions)
    copy = Frame(frame.function, program, list(frame.slots), [*frame.stack, *pushed], start)
    t.heap.effects.append(NOT_IN_SUBGRAPHS)  # the checks come at the end of the graph
    first, ambient, writes = len(recorder.graph.nodes), ambient_state(t), Counter(recorder.writes)
    had_custom_operators, recorder.has_custom_operators = recorder.has_custom_operators, False
    t.heap.local_writes.append([])
    t.optional_blocks.is_in_block = True
    try:
        has_joined = run(copy) is JOINED
    except (Unsupported, Raised):
        raise refusal from None
    finally:
        t.optional_blocks.is_in_block = False
        written = t.heap.local_writes.pop()
    keeps_locals = all(copy.slots[slot] is frame.slots[slot] for slot in live_slots(frame.program, join))
    if not (has_joined and keeps_locals) or recorder.has_custom_operators or ambient_state(t) != ambient:
        raise refusal
    recorder.has_custom_operators = had_custom_operators
    nodes = recorder.graph.nodes[first:]
    older = [recorder.stand_ins[node] for node in free_nodes(nodes, []) if node in recorder.stand_ins]
    memories = {tensor._memory for tensor in older}
    scatters = [x for x in nodes if _name(x) in SCATTERS and recorder.stand_ins[x.operand(0)]._memory in memories]
    changed = Counter({x: count for x, count in (Counter(recorder.writes) - writes).items() if x in memories})
    if changed != Counter(recorder.stand_ins[x.operand(0)]._memory for x in scatters) or restrides_older(t, first):
        raise refusal
    if is_in_reach(t, written) or any(x.target is gradients for x in nodes):
        raise refusal
    indices = [index for node in scatters if (index := _row_index(t, node)) is not None]
    if len(indices) < len(scatters):
        raise refusal
    t.optional_blocks.checks += [recorder.call(torch.ge, (flag, _has_rows(t, index)), {}) for index in indices]
    if torch.is_grad_enabled():
        tensors = [tensor for tensor in older if tensor.requires_grad]
        at_risk = _at_risk(t, [x for x in nodes if x not in scatters], _zero_sizes(t, indices))
        t.optional_blocks.note_gradients(tensors, flag, nodes, at_risk)


def _at_risk(t: Trace, nodes: Sequence[Node], zero_sizes: Sequence[Size]) -> set[Node]:
    """What may get NaN for a gradient from a block without rows, as zeros go back through `w / count` as 0 / 0."""
    stand_ins = t.recorder.stand_ins
    found: set[Node] = set()
    for node in reversed(nodes):
        operands = [stand_ins[x] for x in node.operands if x in stand_ins]
        sizes = [t.scope.simplify(x.numel) for x in leaves_of(TensorMeta, node.meta)]
        is_empty = any(exact_quotient(size, zero) is not None for size in sizes for zero in zero_sizes)
        is_view = node in stand_ins and any(x._memory is stand_ins[node]._memory for x in operands)
        is_harmless = is_view or _name(node) in MOVES or is_empty
        if node in found or (not is_harmless and any(x.requires_grad for x in operands)):
            found.update(node.operands)
    return found


def _name(node: Node) -> str:
    is_method = getattr(node.target, "__objclass__", None) is torch._C.TensorBase
    return getattr(node.target, "__name__", "") if is_method else ""


def _row_index(t: Trace, scatter: Node) -> StandIn | None:
    """The index whose data decide how much the call writes."""
    for node in nodes_in(scatter.args[SCATTERS[_name(scatter)] :][:1]):
        index = t.recorder.stand_ins[node]
        if not index._memory.writes if index.dtype == torch.bool else depends_on_data(index._meta.numel):
            return index
    return None


def _has_rows(t: Trace, index: StandIn) -> StandIn:
    call = functools.partial(t.recorder.call, kwargs={})
    if index.dtype == torch.bool:
        return cast(StandIn, call(torch.any, (index,)))
    count = call(torch.scalar_tensor, (to_torch(index._meta.numel),), kwargs={"dtype": torch.int64})
    return cast(StandIn, call(torch.gt, (count, 0)))


def _zero_sizes(t: Trace, indices: Sequence[StandIn]) -> list[Size]:
    """Sizes that are 0 where none of these has rows. That of a mask is known only if it has selected something."""
    positions = [x._found[1] if x._found else None for x in indices if x.dtype == torch.bool]
    metas = [x._meta for x in (*indices, *positions) if x is not None and x.dtype != torch.bool]
    return [t.scope.simplify(product(filter(depends_on_data, x.shape))) for x in metas if depends_on_data(x.numel)]
