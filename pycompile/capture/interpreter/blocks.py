"""Branches and loops that a size which depends on data decides, as in the code that picks a detector's boxes.

A branch becomes a `Fork` whose two bodies run to the end of the function. A loop becomes a `ForEach`. Inside either, a
branch on a tensor's value is a fork too.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, cast

import torch

from pycompile.capture.bytecode.decode import live_slots
from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.bytecode.steps import Collect, Jump, LeaveIfExhausted, Load, Return, Step
from pycompile.capture.interpreter.block_bodies import BlockBuilder, Body, require, symbols_of
from pycompile.capture.interpreter.counted import COUNTABLE, Trips, trips_of
from pycompile.capture.interpreter.frame_state import FrameState, is_same, seen
from pycompile.capture.interpreter.numbers import fits_64_bits
from pycompile.capture.interpreter.optional_blocks import TESTS, RunFrame
from pycompile.capture.interpreter.rolled import Site, Stacked
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import INTROSPECTION
from pycompile.errors import Unsupported
from pycompile.graph import Node
from pycompile.graph.assumptions import add_checks
from pycompile.graph.blocks import ForEach, Fork
from pycompile.symbolic.expr import DataSymbol, Size, substitute, symbols
from pycompile.symbolic.node import BoolNode, from_torch
from pycompile.symbolic.scope import Condition, depends_on_data
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import StandIn

REMEDY = "Use torch.where, or move it out of the compiled code."
BRANCH = "a branch on a size that depends on a tensor's values"
LOOP = "a loop whose number of trips depends on a tensor's values"
BEATS = {id(max): operator.gt, id(min): operator.lt}


class _Unlike(Unsupported):
    """The two ways of a branch give results of different kinds."""


def _site(t: Trace, frame: Frame) -> Site | None:
    """That of the present step, if a block may stand there."""
    code = frame.function.__code__
    is_plain = not code.co_flags & inspect.CO_GENERATOR and INTROSPECTION.isdisjoint(code.co_names)
    is_possible = t.may_roll and t.loops.dynamism.has_library and not t.optional_blocks.is_in_block
    site = Site(t.loops.dynamism, frame, t.stack.break_step)
    return site if is_plain and is_possible and site.may_nest and not t.wrappers.are_in_use else None


@contextlib.contextmanager
def _building(t: Trace, site: Site, what: str) -> Iterator[BlockBuilder]:
    builder = BlockBuilder(t)
    try:
        yield builder
    except Unsupported as refusal:
        site.give_up(refusal.cause)
        raise Unsupported(what, REMEDY) from None
    site.hidden.update(node for body in builder.bodies for node in body.nodes)
    t.loops.sites.append(site)


def _with_steps(frame: Frame, at: int, steps: Sequence[Step], pushed: object, start: int) -> Frame:
    """A copy of the frame, with other steps for an instruction, which may be one past the last."""
    instructions = list(frame.program.instructions)
    instructions[at : at + 1] = [frame.instruction._replace(steps=tuple(steps))]
    program = frame.program._replace(instructions=instructions)
    return Frame(frame.function, program, list(frame.slots), [*frame.stack, pushed], start)


def _guess(t: Trace, condition: Condition) -> None:
    t.loops.dynamism.has_guessed = True
    t.scope.assume(condition)
    add_checks(t.recorder.graph)


# Branches.


def test_in(t: Trace, function: object, operands: Sequence[object]) -> Condition | StandIn | None:
    """What a step tests, if a fork may decide it: sizes that depend on data, or in a block a tensor."""
    if function is operator.truth and id(operands[0]) in t.heap.sealed:
        operands = [t.call(len, operands[0])]
    if function is operator.truth and t.block_depth and _is_unknown_scalar(t, operands[0]):
        return cast(StandIn, t.realize(operands[0]))
    if function not in TESTS or not any(type(x) is torch.SymInt and depends_on_data(from_torch(x)) for x in operands):
        return None
    if not all(t.type_of(x) is int for x in operands):
        return None
    values = [t.realize(x) for x in operands]
    if not all(type(x) in (int, torch.SymInt) and fits_64_bits(x) for x in values):
        return None
    truth = values[0] != 0 if function is operator.truth else cast("Callable[..., object]", function)(*values)
    node = getattr(truth, "node", None)
    condition = node.on_data if isinstance(node, BoolNode) else None
    learnt = [x for x in symbols(condition.size) if isinstance(x, DataSymbol)] if condition else []
    return condition if t.block_depth or all(x.bounds[0] >= 0 for x in learnt) else None


def second_is_extreme(t: Trace, function: object, args: Sequence[object]) -> StandIn | None:
    """For Python's `max` or `min` of a tensor and one other value: the test of whether it gives the second."""
    beats = BEATS.get(id(t.heap.real(function)))
    if beats is None or len(args) != 2 or not any(_is_unknown_scalar(t, x) for x in args):
        return None
    t.heap.guard_identity(t.realize(function))
    test = t.call(beats, args[1], args[0])
    return test if _is_unknown_scalar(t, test) else None


def _is_unknown_scalar(t: Trace, value: object) -> bool:
    tensor = t.realize(value) if isinstance(t.heap.real(value), torch.Tensor) else None
    return type(tensor) is StandIn and tensor._meta.numel == 1 and known_value(tensor) is None


def _unless_empty(condition: Condition) -> bool | None:
    """The condition's truth, if only sizes of zero can change it."""
    sizes = (x for x in symbols(condition.size) if isinstance(x, DataSymbol) and x.bounds[0] == 0)
    usual = condition._replace(size=substitute(condition.size, {x: x.expr + 1 for x in sizes}))
    return True if usual.is_known() else False if usual.negated().is_known() else None


def settled_truth(t: Trace, frame: Frame, test: Condition | StandIn) -> bool | None:
    """The truth of a test, if no fork is needed: it is known in this place, or the graph is to check a guess."""
    if not isinstance(test, Condition):
        return None
    if test in t.scope.assumptions or test.negated() in t.scope.assumptions:
        return test in t.scope.assumptions
    if not Site(t.loops.dynamism, frame, t.stack.break_step).is_guessed or (truth := _unless_empty(test)) is None:
        return None
    _guess(t, test if truth else test.negated())
    return truth


def fork(t: Trace, frame: Frame, test: Condition | StandIn, values: Sequence[object], run: RunFrame) -> object:
    """What the frame returns, given the values of the present step for a test that holds and one that fails."""
    if not (site := _site(t, frame)):
        raise Unsupported(BRANCH, REMEDY)
    end = len(frame.program.instructions)
    steps = [*frame.instruction.steps[frame.step + 1 :], Jump(frame.index + 1)]
    facts = [[test], [test.negated()]] if isinstance(test, Condition) else [[], []]
    decider, relation = test if isinstance(test, Condition) else (t.recorder.call(torch.Tensor.bool, [test], {}), "!=")
    with _building(t, site, BRANCH) as builder:
        for value, known in zip(values, facts, strict=True):
            way = builder.trace(functools.partial(run, _with_steps(frame, end, steps, value, end)), known)
            builder.require_unchanged(way.changed)
        try:
            return _join(builder, functools.partial(Fork, relation=relation), decider)
        except _Unlike as unlike:
            # A program that gives something else for no elements takes that for the exception.
            if t.loops.dynamism.may_guess and isinstance(test, Condition) and _unless_empty(test) is not None:
                site.guess(unlike.cause)
            raise


def _join(builder: BlockBuilder, kind: Callable[..., Fork], decider: StandIn | Size) -> object:
    """Records the fork, and gives the value of either way with the fork's results for tensors."""
    pairs: list[tuple[StandIn, StandIn]] = []

    def merged(a: object, b: object, tensor_for: Callable[[StandIn, StandIn], object]) -> object:
        if is_same(a, b):
            return a
        a, b = seen(a), seen(b)
        if type(a) is StandIn and type(b) is StandIn:
            return tensor_for(a, b)
        if type(a) is not type(b) or type(a) not in (tuple, list, dict):
            raise _Unlike("its ways give different values")
        if type(a) is not tuple:
            require(not any(map(builder.t.heap.is_external, (a, b))), "it gives an older container")
            builder.require_unchanged([a, b])
        first, second = (builder.t.heap.contents(x) for x in (a, b))
        if isinstance(a, dict):
            require(len(first) == len(second) and all(map(is_same, first, second)), "its ways give different keys")
            return {key: merged(first[key], second[key], tensor_for) for key in first}
        require(len(first) == len(second), "its ways give different lengths")
        return type(first)([merged(x, y, tensor_for) for x, y in zip(first, second, strict=True)])

    one, other = builder.bodies
    merged(one.value, other.value, lambda a, b: pairs.append((a, b)))
    if any(
        (a.ndim, a.dtype, a.device, a.requires_grad) != (b.ndim, b.dtype, b.device, b.requires_grad) for a, b in pairs
    ):
        raise _Unlike("its ways give different kinds of tensors")
    if builder.t.loops.dynamism.may_break and not builder.t.block_depth:
        builder.require_small()
    results = []
    for a, b in pairs:
        result, twin = builder.result_like(a, one), builder.result_like(b, other)
        shape = tuple(x if x == y else None for x, y in zip(result.shape, twin.shape, strict=True))
        results.append(result._replace(shape=shape))
    outputs = [[pair[side] for pair in pairs] for side in (0, 1)]
    found = iter(builder.record(kind, [(decider, Node(None, (), {}, None))], outputs, results))
    return merged(one.value, other.value, lambda a, b: next(found))


# Loops.


def run_loop(t: Trace, frame: Frame, iterator: object, run: RunFrame) -> bool:
    """At the head of a loop, interprets all of it if its count depends on data. The frame then stands behind it."""
    leave = frame.instruction.steps[-1]
    if not t.scope.data_symbols or type(iterator) not in COUNTABLE or type(leave) is not LeaveIfExhausted:
        return False
    trips = trips_of(t.recorder, cast("Iterator[object]", iterator))
    if not trips or not depends_on_data(trips.left):
        return False
    if not (site := _site(t, frame)):
        raise Unsupported(LOOP, REMEDY)
    with _building(t, site, LOOP) as builder:
        _record_loop(builder, frame, site, trips, run)
    trips.skip(trips.left)
    t.heap.note_local_write(frame.stack.pop())
    frame.index = leave.target
    return True


def _record_loop(builder: BlockBuilder, frame: Frame, site: Site, trips: Trips, run: RunFrame) -> None:
    t = builder.t
    live = sorted(live_slots(frame.program, frame.index))
    state = (frame.stack[-1], *[frame.slots[slot] for slot in live])
    give_state: list[Step] = [*map(Load, live), Collect(tuple, len(state)), Return()]
    position = t.scope.new_data_symbol(guess=0, low=0)
    rows: list[Node] = []
    unknown = t.scope.new_data_symbol(guess=0, low=0)  # the length of a list

    def run_trip() -> object:
        first = len(t.recorder.graph.nodes)
        item = trips.item(position)
        rows.extend(node for node in t.recorder.graph.nodes[first:] if node.target is torch.select)
        return run(_with_steps(frame, frame.index, give_state, item, frame.index + 1))

    def refuse() -> NoReturn:
        site.unroll("a list that it appends to is looked at")

    # A trip may append to an empty list, and must not look at what earlier trips have put there.
    lists = [x for x in FrameState(t, frame, live).lists.values() if not x]
    for items in lists:
        items.append(Stacked(unknown, refuse))
        t.heap.seal(items, refuse)
    trip = builder.trace(run_trip, [Condition(trips.left - position - 1, ">=")])
    after = trip.value if type(trip.value) is tuple else ()
    require(len(after) == len(state) and all(map(is_same, after, state)), "it ends early, or carries a variable")
    used = symbols_of([(node.args, node.kwargs) for node in trip.nodes])
    require(used.isdisjoint(symbols(unknown)), "it reads the length of a list that it may append to")
    grown = [x for x in lists if len(x) > 1]
    for items in (x for x in lists if len(x) == 1):
        items.clear()
        del t.heap.sealed[id(items)]
    builder.require_unchanged([x for x in trip.changed if not any(x is items for items in grown)])
    require(all(len(x) == 2 and type(x[1]) is StandIn for x in grown), "it appends other than one tensor to a list")
    pieces = [cast(StandIn, items.pop()) for items in grown]
    stacks = _record_trips(builder, trip, trips.left, position, rows, pieces)
    for items, piece, stack in zip(grown, pieces, stacks, strict=True):
        items[0] = Stacked(trips.left, refuse, stack, piece._meta)


def _record_trips(
    builder: BlockBuilder, trip: Body, count: Size, position: Size, rows: Sequence[Node], pieces: Sequence[StandIn]
) -> list[StandIn]:
    t = builder.t
    results = [builder.result_like(piece, trip) for piece in pieces]
    require(all(None not in x.shape for x in results), "the size of what it appends depends on the trip")
    require(not trip.tracked, "it carries a history")
    if any(x.requires_grad for x in results):  # without trips, eager gives no gradient
        require(t.loops.dynamism.may_guess, "it may have no trips")
        _guess(t, Condition(count - 1, ">="))
    scanned = [(t.recorder.stand_ins[node.operand(0)], node) for node in rows]
    leading = [(count, Node(None, (), {}, position)), *scanned]
    stacked = [x._replace(shape=(count, *x.shape)) for x in results]
    return builder.record(functools.partial(ForEach, scanned=len(rows)), leading, [pieces], stacked)
